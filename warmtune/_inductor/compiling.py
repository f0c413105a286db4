"""Compiles a graph with Inductor, after swapping in the kernels that are faster than PyTorch's own.

The swaps are made just before Inductor looks a graph up in its cache, and not in a pass of Inductor's, which a hit
would skip. So the cache's key names the kernels, each kernel is loaded before its code runs, and a graph that was
compiled while the service was down is not served once it is up. AOTAutograd's cache comes before that point, and so
cannot be used.
"""

import sys
import warnings
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch._functorch import config as autograd_config
from torch._inductor import config as inductor_config
from torch._inductor.compile_fx import compile_fx, compile_fx_inner
from torch._inductor.graph import GraphLowering

from warmtune._errors import WarmtuneError
from warmtune._inductor import report
from warmtune._inductor.finding import Unserved, describe, find_layers
from warmtune._inductor.nodes import value_of
from warmtune._inductor.race import Race, Times
from warmtune._inductor.report import ReportRow
from warmtune._inductor.rewriting import Rewriter
from warmtune._inductor.sizes import Ranges
from warmtune._inductor.supply import supply_for
from warmtune._inductor.swap import Swap, UnservedError
from warmtune._kernel import Kernel
from warmtune._workload import Workload

_PREFIX = "warmtune."
_SLOWER = "PyTorch is as fast"

_warned: set[str] = set()
"""The reasons that a warning has been given for. A model with graph breaks would otherwise repeat it for each graph."""


@dataclass(frozen=True)
class Options:
    """The entries of `torch.compile`'s `options` whose names begin with `warmtune.`."""

    max_seconds: float = 10.0
    max_trials: int = 512
    always_swap: bool = False

    @classmethod
    def among(cls, options: Mapping[str, Any]) -> "Options":
        given = {name.removeprefix(_PREFIX): value for name, value in options.items() if name.startswith(_PREFIX)}
        for name, value in given.items():
            if name not in cls.__dataclass_fields__:
                known = ", ".join(_PREFIX + each for each in cls.__dataclass_fields__)
                raise ValueError(f"{_PREFIX}{name} is not an option; warmtune has {known}")
            if name == "always_swap" and not isinstance(value, bool):
                raise ValueError(f"{_PREFIX}{name} should be True or False, not {value!r}")
            if name != "always_swap" and (type(value) not in (int, type(getattr(cls, name))) or not value > 0):
                raise ValueError(
                    f"{_PREFIX}{name} should be a positive {type(getattr(cls, name)).__name__}, not {value!r}"
                )
        return cls(**given)


def compile_graph(module: Any, inputs: Sequence[Any], mode: str | None, options: Mapping[str, Any]) -> Any:
    """Compile one of Dynamo's graphs. `mode`, and the options that are not warmtune's, go to Inductor."""
    others = {name: value for name, value in options.items() if not name.startswith(_PREFIX)}
    patches = torch._TorchCompileInductorWrapper(mode, others, None).config
    compiler = Compiler(Options.among(options))
    with autograd_config.patch(enable_autograd_cache=False, enable_remote_autograd_cache=False):
        return compile_fx(module, inputs, inner_compile=compiler.compile, config_patches=patches)


def reset() -> None:
    report.ROWS.clear()
    _warned.clear()
    if trees := sys.modules.get("torch._inductor.cudagraph_trees"):
        trees.reset_cudagraph_trees()


class Compiler:
    """Compiles the ATen graphs that come of one of Dynamo's: one for inference, or a forward and a backward one."""

    def __init__(self, options: Options) -> None:
        self._options = options
        self._ranges = Ranges()
        self._has_warned = False

    def compile(self, module: Any, inputs: Sequence[Any], **settings: Any) -> Any:
        """Take the place of Inductor's `compile_fx_inner`."""
        is_inference = settings.get("is_inference", False)
        kind = "inference" if is_inference else "backward" if settings.get("is_backward") else "forward"
        # Inductor chooses its layouts by the convolutions that it sees, so it must choose before they are swapped.
        if settings.get("layout_opt") is None:
            settings["layout_opt"] = GraphLowering.decide_layout_opt(module, is_inference=is_inference)
        try:
            rows, kept = self._choose_swaps(module.graph, kind, settings["layout_opt"])
        except Exception as error:  # The graph is still as it came, and a model that Inductor can compile must run.
            reason = str(error) if isinstance(error, UnservedError) else f"the graph could not be read: {error!r}"
            rows, kept = [_left(Unserved("the whole graph", reason))], []
        if kept:
            rewriter = Rewriter(module, inputs)
            for swap, kernel in kept:
                rewriter.apply(swap, kernel._caller)
            rewriter.finish()
        self._record(rows, f"{settings.get('graph_id')} {kind}")
        return compile_fx_inner(module, inputs, **settings)

    def _choose_swaps(
        self, graph: Any, kind: str, channels_last: bool
    ) -> tuple[list[ReportRow], list[tuple[Swap, Kernel]]]:
        """Give a row for each layer, and the swaps to make."""
        if inductor_config.cpp_wrapper:
            raise UnservedError("cpp_wrapper cannot call the kernels")
        prefers_channels_last = channels_last or (kind == "inference" and inductor_config.layout_optimization)
        layers = [
            layer if isinstance(layer, Unserved) else self._with_workload(layer, may_guard=kind != "backward")
            for layer in find_layers(graph, prefers_channels_last=prefers_channels_last)
        ]
        self._ranges.add_guards()
        kernels = self._fetch([layer for layer in layers if not isinstance(layer, Unserved)])

        rows, kept = [], []
        for layer in layers:
            if isinstance(layer, Unserved):
                rows.append(_left(layer))
                continue
            swap, workload = layer
            if isinstance(kernel := kernels[_device_of(swap), workload.key], str):
                rows.append(_left(Unserved(workload.label, kernel), workload))
                continue
            rows.append(self._judge(swap, workload, kernel, channels_last))
            if rows[-1].swapped:
                kept.append((swap, kernel))
        return rows, kept

    def _with_workload(self, swap: Swap, *, may_guard: bool) -> tuple[Swap, Workload] | Unserved:
        try:
            device_kind = value_of(swap.result).device.type
            return swap, Workload(self._ranges.fields(swap.workload, device_kind, may_guard=may_guard))
        except UnservedError as error:
            return Unserved(describe(swap.rivals[-1]), str(error))

    def _fetch(self, layers: Sequence[tuple[Swap, Workload]]) -> dict[tuple[str, str], Kernel | str]:
        """Give a kernel, or the reason why there is none, for each device and workload's key."""
        budget = {"max_seconds": self._options.max_seconds, "max_trials": self._options.max_trials}
        kernels: dict[tuple[str, str], Kernel | str] = {}
        for device in {_device_of(swap) for swap, _ in layers}:
            workloads = {workload.key: workload for swap, workload in layers if _device_of(swap) == device}
            try:
                found = supply_for(device).kernels(list(workloads.values()), budget)
            except (WarmtuneError, ValueError) as error:  # This host cannot run kernels there, or a setting is wrong.
                found = dict.fromkeys(workloads, str(error))
            kernels |= {(device, key): kernel for key, kernel in found.items()}
        return kernels

    def _judge(self, swap: Swap, workload: Workload, kernel: Kernel, channels_last: bool) -> ReportRow:
        """Decide whether to keep a swap. The times are kept, so every process makes the same graph."""
        race, cache = Race(swap, kernel._caller, channels_last=channels_last), supply_for(_device_of(swap)).cache
        question = f"race {kernel.schedule.device} {race.terms}"
        try:
            times = Times(*known) if (known := cache.answer(question)) else race.run()
        except UnservedError as error:
            return _left(Unserved(workload.label, str(error)), workload)
        except RuntimeError as error:  # such as too little memory for the inputs
            return _left(Unserved(workload.label, f"it could not be timed: {error}".splitlines()[0]), workload)
        if not known:
            cache.keep(question, times)
        is_faster = times.warmtune_us < times.pytorch_us
        reason = "it is faster" if is_faster else "always_swap is set" if self._options.always_swap else _SLOWER
        return ReportRow(
            graph="",
            label=workload.label,
            workload=workload.fields,
            swapped=reason != _SLOWER,
            reason=reason,
            warmtune_us=times.warmtune_us,
            pytorch_us=times.pytorch_us,
        )

    def _record(self, rows: Sequence[ReportRow], graph: str) -> None:
        """Add a graph's rows to the report, and warn of the layers that could not be served."""
        merged: dict[str, ReportRow] = {}
        for row in rows:
            earlier = merged.get(repr(row))
            merged[repr(row)] = replace(row, graph=graph, count=earlier.count + 1 if earlier else 1)
        report.ROWS.extend(merged.values())

        unserved = [row for row in rows if not row.swapped and row.reason != _SLOWER]
        new = [row for row in unserved if row.reason not in _warned]
        if new and not self._has_warned:
            self._has_warned = True
            _warned.update(row.reason for row in new)
            warnings.warn(
                f"warmtune leaves {len(unserved)} of a graph's {len(rows)} layers to Inductor, such as {new[0].label}: "
                f"{new[0].reason}. warmtune.compile_report() lists them all.",
                stacklevel=2,
            )


def _left(layer: Unserved, workload: Workload | None = None) -> ReportRow:
    fields = None if workload is None else workload.fields
    return ReportRow(graph="", label=layer.label, workload=fields, swapped=False, reason=layer.reason)


def _device_of(swap: Swap) -> str:
    return str(value_of(swap.result).device)
