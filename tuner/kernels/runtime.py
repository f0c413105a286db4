"""Makes TVM's CUDA runtime loadable where CUDA came from Python packages rather than a toolkit."""

import contextlib


def load_runtime() -> None:
    """Load libcudart, if there is one. TVM looks for it once, on import, and only on the loader's path."""
    with contextlib.suppress(ImportError, RuntimeError):
        from cuda.pathfinder import load_nvidia_dynamic_lib

        load_nvidia_dynamic_lib("cudart")
