"""The program that runs under compute-sanitizer: ``DEADLINE TOOL DEVICE CLAIMS NAME...``.

The processes of a tool share its samples. Whichever first creates a sample's file in the folder
``CLAIMS`` runs it. Inputs arrive by plain copies, so every kernel here is the library's.
"""

import contextlib
import signal
import sys
import time
from pathlib import Path

import torch

from support.bad_values import bad_values
from support.reports import reported
from support.sanitizer_log import FINISHED, STARTED
from support.tensors import moved
from support.variants import variant


def unguarded(call, device):
    """Give each tensor an allocation that ends where it does, and leave the outputs unwritten."""
    outputs = {
        name: torch.empty_strided(tensor.shape, tensor.stride(), dtype=tensor.dtype, device=device)
        for name, tensor in call.tensors.items()
        if name in call.outputs
    }
    return call.replace(**dict.fromkeys(outputs)).map(lambda t: moved(t, device)).replace(**outputs)


def _run(call, label, device):
    print(STARTED, label, flush=True)
    call.run()
    if device == "cuda":
        torch.cuda.synchronize()


def _is_refused(call):
    try:
        call.run()
    except ValueError:
        return True
    return False


def main(tool, device, claims, *names):
    for name in names:
        try:
            Path(claims, name).touch(exist_ok=False)
        except FileExistsError:
            continue
        print(STARTED, name, "(its inputs)", flush=True)
        began, built = time.monotonic(), variant(name)
        call = unguarded(built, device)
        _run(call, name, device)
        for case in bad_values(name, built) if tool == "memcheck" else ():
            bad = call.replace(**{case.argument: moved(case.values, device)})
            # A sample may never look at the elements that are bad, such as most of a page table.
            is_bad = _is_refused(built.replace(**{case.argument: case.values}))
            with reported(device, "expected") if is_bad else contextlib.nullcontext():
                _run(bad, f"{name} with {case.label}", device)
        print(FINISHED, name, f"{time.monotonic() - began:.1f}", flush=True)


if __name__ == "__main__":
    # Ending by itself, even in a hung kernel, lets the sanitizer write out what it has found.
    signal.setitimer(signal.ITIMER_REAL, max(float(sys.argv[1]) - time.time(), 1e-3))
    main(*sys.argv[2:])
