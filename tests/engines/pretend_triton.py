"""Triton on the pretend GPU. Its interpreter runs some kernels, and the others do nothing."""

from fnmatch import fnmatchcase
from functools import cache, partial
from types import SimpleNamespace

import torch
from triton.backends.compiler import GPUTarget
from triton.runtime import Autotuner, JITFunction, driver, interpreter

from engines import pretend_gpu
from engines.pretend_gpu import returning

_NAMES, _MODULES = set(), set()

_FLOATS = {
    "bf16": torch.bfloat16,
    "fp16": torch.float16,
    "fp32": torch.float32,
    "fp8e4nv": torch.float8_e4m3fn,
}


def interpret(*kernels):
    """Make the kernels of these names run."""
    _NAMES.update(kernels)


def interpret_modules(*patterns):
    """Make all kernels run whose modules have such names."""
    _MODULES.update(patterns)


def install():
    """Change Triton for the rest of this process, and for the processes that it forks."""
    patch_language, patch_tensor = interpreter._patch_lang, interpreter._patch_lang_tensor
    interpreted = cache(interpreter.InterpretedFunction)

    @cache
    def patch_language_for_good(function):
        # The interpreter would do and undo this at each call, but nothing is compiled here.
        patch_language(function)
        return interpreter._LangPatchScope()

    def patch_tensor_for_numpy(tensor, scope):
        # The interpreter calls int() on arrays of one element, which NumPy 2.4 refuses.
        patch_tensor(tensor, scope)
        scope.set_attr(tensor, "__index__", lambda scalar: scalar.handle.data.item())

    def run(kernel, /, *args, **kwargs):
        if _runs(kernel.fn):
            pretend_gpu.launch(partial(interpreted(kernel.fn).run, *args, **kwargs))

    def run_first_config(tuner, /, *args, **kwargs):
        if _runs(tuner.base_fn):
            tuner.fn.run(*args, **kwargs | tuner.configs[0].all_kwargs())

    def call(function, /, *args, **kwargs):
        return interpreted(function.fn)(*args, **kwargs)

    # The interpreter would do each integer operation again in 64 bits, for a check that is off.
    object.__setattr__(interpreter.interpreter_builder.options, "sanitize_overflow", False)
    interpreter._convert_float = _round_as_a_gpu
    interpreter._patch_lang = patch_language_for_good
    interpreter._patch_lang_tensor = patch_tensor_for_numpy
    JITFunction.run, JITFunction.__call__ = run, call
    Autotuner.run = run_first_config
    driver.set_active(SimpleNamespace(get_current_target=returning(GPUTarget("cuda", 90, 32))))


def _round_as_a_gpu(bits, source, target, _rounding):
    """The interpreter would truncate to bfloat16, and can lose the carry when it rounds to FP8."""
    values = torch.frombuffer(bytearray(bits.tobytes()), dtype=_FLOATS[source.name])
    rounded = values.to(_FLOATS[target.name]).view(torch.uint8).numpy()
    return rounded.view(f"uint{target.primitive_bitwidth}").reshape(bits.shape)


def _runs(kernel):
    return kernel.__name__ in _NAMES or any(fnmatchcase(kernel.__module__, x) for x in _MODULES)
