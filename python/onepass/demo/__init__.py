"""Run models with and without onepass, and show their agreement and time."""

import argparse
import sys

import torch

from onepass._native import cuda_problem
from onepass.demo import ops
from onepass.demo.measure import Comparison, SelfCheckError, say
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
    torch.manual_seed(0)
    device = torch.device("cpu" if cuda_problem() else "cuda")
    print(f"Backend: {describe_backend()}")
    if device.type == "cpu":
        print("The CPU backend is each op's plain definition: expect agreement, not speed.")

    with torch.no_grad():
        try:
            comparisons, skipped = _compare_models(args.model or DEFAULT_MODEL, args.prompt, device)
        except SelfCheckError as error:
            print(f"\nFAILED: {error}.")
            return 1
        print("\n[3/3] Three ops that those models do not use", flush=True)
        comparisons += ops.compare(device)

    if failures := [comparison.name for comparison in comparisons if not comparison.agrees]:
        print(f"\nFAILED: onepass disagrees with stock on {', '.join(failures)}.")
        return 1
    note = f", but {skipped}" if skipped else ""
    print(f"\nAll {len(comparisons)} comparisons agree{note}.")
    return int(skipped is not None and args.model is not None)


def _compare_models(
    name: str, prompt: str, device: torch.device
) -> tuple[list[Comparison], str | None]:
    """Run the two parts that need transformers. Return their comparisons, and what was skipped."""
    # transformers takes these packages' kernels as it imports a model. They cannot run on the CPU,
    # and on a GPU FLA spends minutes on compiling and tuning.
    for package in ("fla", "causal_conv1d"):
        sys.modules.setdefault(package, None)  # type: ignore[arg-type]
    try:
        import transformers

        from onepass.demo import checkpoint, glm_slice
    except ImportError as error:  # It is missing, or too old to have GLM-5.3 Flash.
        print(f"\n[1/3] {name} and [2/3] a slice of GLM-5.3 Flash")
        say(f"Skipped: {error}")
        return [], "the models need transformers: pip install 'transformers>=5.17'"

    transformers.logging.set_verbosity_error()
    print("Stock is transformers' own PyTorch code. With FLA, its delta layers would be faster.")
    print(f"\n[1/3] {name}: a real checkpoint", flush=True)
    try:
        comparisons, skipped = checkpoint.compare(name, prompt, device), None
    except checkpoint.UnavailableError as error:
        say(f"Skipped: {error}")
        comparisons, skipped = [], f"{name} was skipped"
    print("\n[2/3] A slice of GLM-5.3 Flash, with RANDOM WEIGHTS", flush=True)
    return comparisons + glm_slice.compare(device), skipped


def _text(value: str) -> str:
    if not value:
        raise argparse.ArgumentTypeError("expected some text")
    return value
