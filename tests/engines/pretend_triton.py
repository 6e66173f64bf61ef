"""Triton on the pretend GPU. Its interpreter runs some kernels, and the others do nothing."""

from functools import partial
from types import SimpleNamespace

from triton.backends.compiler import GPUTarget
from triton.runtime import Autotuner, JITFunction, driver, interpreter

from engines import pretend_gpu
from engines.pretend_gpu import returning

_INTERPRETED = set()


def interpret(*kernels):
    """Make the kernels of these names run."""
    _INTERPRETED.update(kernels)


def install():
    """Change Triton for the rest of this process, and for the processes that it forks."""
    patch_tensor = interpreter._patch_lang_tensor

    def patch_tensor_for_numpy(tensor, scope):
        # The interpreter calls int() on arrays of one element, which NumPy 2.4 refuses.
        patch_tensor(tensor, scope)
        scope.set_attr(tensor, "__index__", lambda scalar: scalar.handle.data.item())

    def run(kernel, /, *args, **kwargs):
        if kernel.__name__ in _INTERPRETED:
            interpreted = interpreter.InterpretedFunction(kernel.fn)
            pretend_gpu.launch(partial(interpreted.run, *args, **kwargs))

    def run_first_config(tuner, /, *args, **kwargs):
        if tuner.base_fn.__name__ in _INTERPRETED:
            tuner.fn.run(*args, **kwargs | tuner.configs[0].all_kwargs())

    def call(function, /, *args, **kwargs):
        return interpreter.InterpretedFunction(function.fn)(*args, **kwargs)

    interpreter._patch_lang_tensor = patch_tensor_for_numpy
    JITFunction.run, JITFunction.__call__ = run, call
    Autotuner.run = run_first_config
    driver.set_active(SimpleNamespace(get_current_target=returning(GPUTarget("cuda", 90, 32))))
