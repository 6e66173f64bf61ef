"""The case that a name stands for, and how to repeat one that fails."""

import contextlib
import os

import torch

from specs import SPECS
from support.draw import Draw
from support.samples import spec_of


def case_names(count):
    """Return at least this many names such as "gqa-7". A higher count only adds to them."""
    rounds = -(-count // sum(spec.share for spec in SPECS.values()))
    return [
        f"{op}-{seed}"
        for done in range(rounds)
        for op, spec in SPECS.items()
        for seed in range(done * spec.share, (done + 1) * spec.share)
    ]


def seeded(name):
    """Seed PyTorch from a name, and return a source of other choices that is seeded from it too."""
    draw = Draw(name)
    torch.manual_seed(draw.getrandbits(32))
    return draw


def draw_case(name):
    return spec_of(name).generator(seeded(name))


def describe(call):
    """Return a line for each argument, with the values of short index tensors."""

    def described(arg):
        if not isinstance(arg, torch.Tensor):
            return repr(arg)
        values = "" if arg.is_floating_point() or arg.numel() > 50 else arg.tolist()
        return f"{arg.dtype} {list(arg.shape)}, strides {list(arg.stride())} {values}"

    return "\n".join(f"  {name}: {described(a)}" for name, a in call.args.items() if a is not None)


@contextlib.contextmanager
def explaining(call, request):
    try:
        yield
    except Exception as error:
        settings = "".join(f"{n}={v} " for n, v in os.environ.items() if n.startswith("ONEPASS_"))
        error.add_note(f"To repeat: {settings}pytest '{request.node.nodeid}'\n{describe(call)}")
        raise
