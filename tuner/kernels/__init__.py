"""Kernel families. Each module under `cuda` or `cpu` that defines `FAMILY` is one."""

import functools
import importlib
import pkgutil

from tuner.kernels.family import Family
from warmtune._runtime.libraries import load_runtime

load_runtime()  # before the modules of this package import TVM


@functools.cache
def families(kind: str) -> dict[str, Family]:
    """The families for `cuda` or `cpu`, by name."""
    package = importlib.import_module(f"{__name__}.{kind}")
    found = pkgutil.walk_packages(package.__path__, f"{package.__name__}.")
    modules = map(importlib.import_module, sorted((m.name for m in found), key=lambda name: name.rpartition(".")[2]))
    return {module.FAMILY.name: module.FAMILY for module in modules if hasattr(module, "FAMILY")}
