"""TVM's modules, imported when they are first used.

Importing TVM takes seconds and hundreds of megabytes. Through these names, a process can list the families and plan
their configs without it, so only the processes that write a kernel pay.
"""

import importlib
from typing import Any

from warmtune._runtime.libraries import load_runtime


class LazyModule:
    def __init__(self, name: str) -> None:
        self._name = name

    def __getattr__(self, attribute: str) -> Any:
        if attribute.startswith("__"):
            raise AttributeError(attribute)
        load_runtime()
        value = getattr(importlib.import_module(self._name), attribute)
        setattr(self, attribute, value)
        return value


tvm = LazyModule("tvm")
tirx = LazyModule("tvm.tirx")
