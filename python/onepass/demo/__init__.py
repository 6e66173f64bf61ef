"""Run models with and without onepass, and show their agreement and time."""

import argparse
import importlib.util
import sys

import torch

from onepass._native import cuda_problem
from onepass.info import describe_backend

DEFAULT_MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
DEFAULT_PROMPT = "Explain why moving data costs a computer more time than arithmetic does."


def add_arguments(parser: argparse.ArgumentParser) -> None:
    """Add the options of ``onepass demo``."""
    parser.add_argument(
        "model", nargs="?", help=f"a name on huggingface.co or a folder (default: {DEFAULT_MODEL})"
    )
    parser.add_argument("--prompt", type=_text, default=DEFAULT_PROMPT, help="what to ask it")


def run(args: argparse.Namespace) -> int:
    """Run the three parts. Return 1 if any disagrees, or if a model given by name did not run."""
    if importlib.util.find_spec("transformers") is None:
        print("The demo needs transformers: pip install 'onepass[transformers]'", file=sys.stderr)
        return 1
    import transformers

    from onepass.demo import checkpoint, glm_slice, ops
    from onepass.demo.measure import say

    transformers.logging.set_verbosity_error()
    torch.manual_seed(0)
    device = torch.device("cpu" if cuda_problem() else "cuda")
    print(f"Backend: {describe_backend()}")
    if device.type == "cpu":
        print("The CPU backend is each op's plain definition: expect agreement, not speed.")

    name = args.model or DEFAULT_MODEL
    comparisons = []
    with torch.no_grad():
        print(f"\n[1/3] {name}: a real checkpoint", flush=True)
        try:
            comparisons += checkpoint.compare(name, args.prompt, device)
        except checkpoint.UnavailableError as error:
            say(f"Skipped: {error}")
        skipped = not comparisons
        print("\n[2/3] A slice of GLM-5.3 Flash, with RANDOM WEIGHTS", flush=True)
        comparisons += glm_slice.compare(device)
        print("\n[3/3] Three ops that those models do not use", flush=True)
        comparisons += ops.compare(device)

    if failures := [comparison.name for comparison in comparisons if not comparison.agrees]:
        print(f"\nFAILED: onepass disagrees with stock on {', '.join(failures)}.")
        return 1
    note = f", but {name} was skipped" if skipped else ""
    print(f"\nAll {len(comparisons)} comparisons agree{note}.")
    return int(skipped and args.model is not None)


def _text(value: str) -> str:
    if not value:
        raise argparse.ArgumentTypeError("expected some text")
    return value
