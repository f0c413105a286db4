"""Kernel families. Each module under `cuda` or `cpu` that defines `FAMILY` is one."""

import functools
import importlib
import pkgutil

from tuner.kernels.family import Family
from tuner.kernels.runtime import load_runtime

load_runtime()  # before the modules of this package import TVM


@functools.cache
def families(kind: str) -> dict[str, Family]:
    """The families for `cuda` or `cpu`, by name."""
    package = importlib.import_module(f"{__name__}.{kind}")
    modules = (importlib.import_module(f"{package.__name__}.{m.name}") for m in pkgutil.iter_modules(package.__path__))
    return {module.FAMILY.name: module.FAMILY for module in modules if hasattr(module, "FAMILY")}
