"""Start LightLLM's server, with onepass's stages in its model workers.

LightLLM loads no plugins, so this command takes the place of its own, with the same arguments.
"""

import argparse
import sys
from pathlib import Path

from onepass.engines.lightllm.launcher import serve
from onepass.engines.lightllm.planning import PLUGIN


def add_arguments(parser: argparse.ArgumentParser) -> None:
    """Leave every argument to LightLLM, ``--help`` included."""
    parser.prefix_chars = ""
    parser.add_argument("arguments", nargs=argparse.REMAINDER)


def run(args: argparse.Namespace) -> int:
    """Serve until a signal ends the process."""
    sys.path.insert(0, str(Path.cwd()))  # As with `python -m`, the present folder may hold it.
    try:
        PLUGIN.choose_stages()
    except ValueError as error:
        print(f"onepass lightllm: {error}", file=sys.stderr)
        return 2
    if PLUGIN.release() is None:
        print("onepass lightllm: install LightLLM, or run this in its checkout", file=sys.stderr)
        return 1
    serve(args.arguments)
    return 0
