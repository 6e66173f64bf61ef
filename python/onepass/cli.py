"""The ``onepass`` command."""

import argparse
from collections.abc import Sequence

from onepass import bench, demo, info
from onepass._native import __version__

_COMMANDS = {"demo": demo, "bench": bench, "info": info}


def main(argv: Sequence[str] | None = None) -> int:
    """Run a command and return its exit status."""
    parser = argparse.ArgumentParser(prog="onepass", description="Fused kernels for LLM inference.")
    parser.add_argument("--version", action="version", version=f"onepass {__version__}")
    commands = parser.add_subparsers(dest="command", required=True)
    for name, module in _COMMANDS.items():
        summary = (module.__doc__ or "").partition("\n")[0]
        module.add_arguments(commands.add_parser(name, help=summary, description=summary))
    args = parser.parse_args(argv)
    status: int = _COMMANDS[args.command].run(args)
    return status
