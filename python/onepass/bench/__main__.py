"""``python -m onepass.bench``, the same as ``onepass bench``."""

import argparse
import sys

from onepass.bench import add_arguments, run

if __name__ == "__main__":
    parser = argparse.ArgumentParser(prog="python -m onepass.bench")
    add_arguments(parser)
    sys.exit(run(parser.parse_args()))
