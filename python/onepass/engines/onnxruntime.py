"""The custom-op library for ONNX Runtime."""

from onepass._native import _library_folder


def onnxruntime_library() -> str:
    """Return the path to give ``SessionOptions.register_custom_ops_library``.

    The library takes over a model's ``GroupQueryAttention`` nodes on the CPU and CUDA providers,
    and passes what onepass does not implement to the provider's own kernel.

    Raises:
        FileNotFoundError: If onepass was built without ONNX Runtime's headers.
    """
    path = _library_folder() / "libonepass_onnxruntime.so"
    if not path.exists():
        raise FileNotFoundError(
            "onepass was built without the headers of ONNX Runtime 1.24 or later. Install "
            "conda-forge's onnxruntime-cpp, or unpack a release of ONNX Runtime, and build onepass "
            "again with ONNXRUNTIME_ROOT set to that folder. `make build` fetches the headers "
            "itself if micromamba, mamba or conda is on PATH."
        )
    return str(path)
