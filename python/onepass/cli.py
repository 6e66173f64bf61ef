"""The ``onepass`` command."""

import argparse
import os
import signal
import sys
from collections.abc import Sequence

from onepass import bench, demo, info
from onepass._native import __version__
from onepass.engines import lightllm

_COMMANDS = {"demo": demo, "bench": bench, "info": info, "lightllm": lightllm}


def make_parser() -> argparse.ArgumentParser:
    """Declare the commands. Flags cannot be abbreviated, or adding one could break a script."""
    parser = argparse.ArgumentParser(
        prog="onepass", description="Fused kernels for LLM inference.", allow_abbrev=False
    )
    parser.add_argument("--version", action="version", version=f"onepass {__version__}")
    commands = parser.add_subparsers(dest="command", required=True)
    for name, module in _COMMANDS.items():
        summary = (module.__doc__ or "").partition("\n")[0]
        command = commands.add_parser(name, help=summary, description=summary, allow_abbrev=False)
        module.add_arguments(command)
    return parser


def main(argv: Sequence[str] | None = None) -> int:
    """Run a command and return its exit status."""
    args = make_parser().parse_args(argv)
    try:
        status: int = _COMMANDS[args.command].run(args)
        sys.stdout.flush()
    except BrokenPipeError:  # A reader such as `head` has seen enough.
        # Python flushes again as it exits, and would complain.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return 128 + signal.SIGPIPE
    return status
