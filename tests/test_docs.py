"""The examples in the docs run, and their links lead somewhere."""

import inspect
import os
import re
import subprocess
import sys
from pathlib import Path

import pytest

import onepass

ROOT = Path(__file__).parents[1]


def pages(*patterns):
    return sorted(str(page.relative_to(ROOT)) for each in patterns for page in ROOT.glob(each))


PAGES = pages("README.md", "CHANGELOG.md", "docs/**/*.md")

# Each page's examples run from the given text on. The earlier ones download a model.
WITH_EXAMPLES = dict.fromkeys(pages("README.md", "docs/operations.md", "docs/ops/*.md"), "")
WITH_EXAMPLES["docs/transformers.md"] = "## Without a download"
WITH_EXAMPLES["docs/transformers/experts.md"] = "### Without a download"
WITH_EXAMPLES["docs/transformers/batching.md"] = ""

FENCE = re.compile(r"^```(\w*)\n(.*?)^```$", re.MULTILINE | re.DOTALL)
RELATIVE_LINK = re.compile(r"\]\((?!\w+:)([^)#]*)#?([^)]*)\)")
HEADING = re.compile(r"^#+ (.*)$", re.MULTILINE)


def python_of(name):
    """Join a page's Python blocks into one program, whose line numbers are the page's."""
    text = (ROOT / name).read_text(encoding="utf-8")
    program = ""
    for block in FENCE.finditer(text, text.index(WITH_EXAMPLES[name])):
        if block[1] == "python":
            program += "\n" * (text.count("\n", 0, block.start(2)) - program.count("\n")) + block[2]
    return program


def prose_of(page):
    return FENCE.sub("", page.read_text(encoding="utf-8"))


def anchors_of(page):
    headings = HEADING.findall(prose_of(page))
    return {re.sub(r"[^\w -]", "", heading).lower().replace(" ", "-") for heading in headings}


@pytest.mark.heavy
@pytest.mark.parametrize("name", WITH_EXAMPLES)
def test_the_examples_run(device, name):
    """They choose the default device themselves, so each page gets a process of its own."""
    program = python_of(name) + f"assert torch.get_default_device().type == {device!r}\n"
    environment = os.environ | ({"CUDA_VISIBLE_DEVICES": ""} if device == "cpu" else {})
    subprocess.run([sys.executable, "-"], input=program.encode(), env=environment, check=True)


def test_every_public_function_has_an_example():
    examples = "".join(python_of(name) for name in WITH_EXAMPLES)
    functions = {name for name in onepass.__all__ if inspect.isfunction(getattr(onepass, name))}
    # Its library is optional. tests/engines runs it as its page does.
    assert functions - set(re.findall(r"onepass\.(\w+)\(", examples)) == {"onnxruntime_library"}


@pytest.mark.parametrize("name", PAGES)
def test_relative_links_resolve(name):
    page = ROOT / name
    broken = []
    for path, anchor in RELATIVE_LINK.findall(prose_of(page)):
        target = page.parent / path if path else page
        if not target.exists():
            broken.append(path)
        elif anchor and anchor not in anchors_of(target):
            broken.append(f"{path}#{anchor}")
    assert not broken
