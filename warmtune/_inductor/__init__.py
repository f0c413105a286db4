"""The backend of `torch.compile`. It gives a graph's products and attention to tuned kernels, and the rest to Inductor.

This module and `report` load no PyTorch, so that `import warmtune` does not. The others are in the order of their use:

    compiling            takes a graph through the steps below, and then hands it to Inductor
    finding              lists the parts of the graph that a workload can replace, each as a `swap.Swap`, with the
                         help of `products`, `low_precision`, `convolutions`, `attention` and `epilogues`
    sizes                turns symbolic sizes into ranges
    supply               gets the kernels from the cache, the service or the local store
    race                 checks each kernel against PyTorch's own, and times both
    rewriting            puts the `operators` that call a kernel into the graph
"""

import sys
from collections.abc import Mapping, Sequence
from typing import Any

from warmtune._errors import WarmtuneError
from warmtune._inductor.report import CompileReport, ReportRow, compile_report

__all__ = ["CompileReport", "ReportRow", "compile_report", "torch_backend"]


class TorchBackend:
    """What `torch.compile` calls with each graph. An installed warmtune offers it under the name `warmtune`."""

    __name__ = "warmtune"

    def __call__(
        self, graph: Any, inputs: Sequence[Any], *, mode: str | None = None, options: Mapping[str, Any] | None = None
    ) -> Any:
        if (version := sys.modules["torch"].__version__) < "2.11.0a0":  # PyTorch compares these as versions.
            raise WarmtuneError(f"warmtune's backend needs PyTorch 2.11 or later, and this is {version}")
        from warmtune._inductor.compiling import compile_graph

        return compile_graph(graph, inputs, mode, options or {})

    def reset(self) -> None:
        """Forget the report, the warnings and the CUDA graphs. `torch.compiler.reset` calls this."""
        if compiling := sys.modules.get("warmtune._inductor.compiling"):
            compiling.reset()


torch_backend = TorchBackend()
