"""Follows a family's planner over many sizes at once.

A generic binary takes its runtime parameters from the planner, which is Python. A library has to work them out by
itself, so the planner is traced. One trace serves all the sizes at which the planner takes the same branches.
"""

from collections.abc import Hashable, Iterator, Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np

from tuner.arrays import Array
from tuner.kernels import families
from tuner.kernels.family import Plan
from tuner.kernels.kernel import PlannedKernel
from tuner.ops.lib import symbolic
from tuner.ops.lib.ranged import Ranged, Sizes
from tuner.ops.lib.symbolic import COMPARISONS, Operand, Step
from tuner.records import Config
from warmtune._runtime.device import Device

MOST_PATHS = 2**14
_MOST_TRACES = 2000
_FEW_TRACES, _FEW_SIZES = 32, 1024
"""After that many traces, it is quicker to plan this many sizes one by one."""
_ON_ARRAYS: dict[str, Any] = {**symbolic.ARITHMETIC, **COMPARISONS, "gcd": np.gcd}


class UntraceableError(Exception):
    """The planner cannot be followed over these sizes, and they are too many to plan one by one."""


@dataclass(frozen=True)
class Path:
    """One way through a config's planner, with the sizes that take it."""

    config: Config
    kernel: PlannedKernel
    """The plan for the first of the sizes."""
    first: Sizes
    last: Sizes
    most_workspace_bytes: int
    steps: Mapping[Step, str] | None
    """The trace, or None if the path is for the first size alone."""
    params: Mapping[str, Operand]
    workspace_bytes: Operand

    @property
    def binary(self) -> Hashable:
        """A value that is equal for the paths that can run the same code."""
        kernel = self.kernel
        params = tuple(self.params if kernel.family.generic else self.params.items())
        return self.config, kernel.plan.static_params, params, kernel.packed_bytes


class PathFinder:
    """Finds one config's paths. Sizes are arrays with a row for each range, and a column for each point."""

    def __init__(self, ranged: Ranged, device: Device, config: Config, *, exhaustive: bool) -> None:
        """`exhaustive` says that the sizes to be given are all that can occur, and no mere sample of them."""
        self._ranged, self._device, self._config, self._exhaustive = ranged, device, config, exhaustive
        self._family = families(device.kind)[config.family]

    def paths(self, sizes: Array) -> Iterator[tuple[Path, Array]]:
        """Yield the paths of the sizes that the config fits, each with the numbers of the columns that take it."""
        left = np.arange(sizes.shape[1])
        for count in range(_MOST_TRACES):
            few = _FEW_SIZES if self._exhaustive and count >= _FEW_TRACES else 0
            if left.size <= few or (traced := self._trace(_column(sizes, left[0]))) is None:
                break
            steps, plan, kernel = traced
            values, takes = _evaluate(steps, dict(zip(self._ranged.range_names, sizes[:, left], strict=True)))
            taken, left = left[takes], left[~takes]
            if plan is not None and kernel is not None:
                yield self._path(kernel, plan, steps, sizes[:, taken], _Values(values, takes)), taken
        if left.size and (not self._exhaustive or left.size > MOST_PATHS):
            raise UntraceableError
        for column in left.tolist():
            if alone := self._kernel(_column(sizes, column)):
                yield self._single(alone, _column(sizes, column)), np.array([column])

    def _plan(self, sizes: Sizes) -> Plan | None:
        planner = self._family.planner_for(self._ranged.at(sizes), self._device)
        return planner(self._config.knobs) if planner else None

    def _kernel(self, sizes: Sizes) -> PlannedKernel | None:
        plan = self._plan(sizes)
        return PlannedKernel(self._ranged.at(sizes), self._device, self._family, plan) if plan else None

    def _trace(self, sizes: Sizes) -> tuple[dict[Step, str], Plan | None, PlannedKernel | None] | None:
        """The steps, the traced plan and the ordinary one. It gives None if the two plans differ, or tracing fails."""
        kernel = self._kernel(sizes)
        try:
            with symbolic.tracing(self._ranged.named(sizes)) as (trace, traced_sizes):
                if plan := self._plan(tuple(traced_sizes.values())):
                    # Hashing guards all that is compiled in.
                    hash((plan.static_params, plan.packed_bytes))
                    hash(None if self._family.generic else tuple(plan.runtime_params.values()))
                steps = dict(trace.steps)
                agrees = _essence(plan) == _essence(kernel.plan if kernel else None)
        except (symbolic.TooLongError, TypeError, ValueError, AttributeError):
            return None
        return (steps, plan, kernel) if agrees else None

    def _single(self, kernel: PlannedKernel, sizes: Sizes) -> Path:
        workspace_bytes = kernel.plan.workspace_bytes
        return Path(self._config, kernel, sizes, sizes, workspace_bytes, None, kernel.runtime_params, workspace_bytes)

    def _path(self, kernel: PlannedKernel, plan: Plan, steps: dict[Step, str], sizes: Array, values: "_Values") -> Path:
        first, last = _column(sizes, 0), _column(sizes, -1)
        if self._exhaustive and first == last:
            return self._single(kernel, first)
        params: dict[str, Operand] = dict(kernel.runtime_params)
        for name, value in plan.runtime_params.items():
            if self._family.generic and (not self._exhaustive or np.ptp(values.of(value))):
                params[name] = symbolic.operand_of(value)
        workspace = plan.workspace_bytes
        most = int(values.of(workspace).max())
        return Path(self._config, kernel, first, last, most, steps, params, symbolic.operand_of(workspace))


@dataclass(frozen=True)
class _Values:
    """The results of a trace's steps, and the columns at which its guards hold."""

    by_name: Mapping[str, Array]
    takes: Array

    def of(self, number: Any) -> Array:
        name = symbolic.operand_of(number)
        return self.by_name[name][self.takes] if isinstance(name, str) else np.array([name])


def packing(config: Config, kernel: PlannedKernel) -> Hashable:
    """A value that is equal for the kernels of one range that can share their packed weights."""
    if not kernel.plan.packed_bytes:
        return None
    names = kernel.family.packing_knobs
    return config.family, kernel.packed_bytes, *(v for name, v in config.settings if names is None or name in names)


def _essence(plan: Plan | None) -> object:
    return plan and (plan.static_params, dict(plan.runtime_params), plan.workspace_bytes, plan.packed_bytes)


def _column(sizes: Array, column: int) -> Sizes:
    return tuple(map(int, sizes[:, column]))


def _evaluate(steps: Mapping[Step, str], sizes: dict[str, Array]) -> tuple[dict[str, Array], Array]:
    values, holds = dict(sizes), np.ones(len(next(iter(sizes.values()))), bool)
    with np.errstate(all="ignore"):  # Where a guard has failed, later steps may divide by zero.
        for (operation, *operands, _), name in steps.items():
            left, right = (values[each] if isinstance(each, str) else each for each in operands)
            if operation in COMPARISONS:
                holds &= _ON_ARRAYS[operation](left, right)
            elif operation in symbolic.ROUNDINGS:
                values[name] = getattr(np, operation)(left).astype(np.int64)
            else:
                values[name] = _ON_ARRAYS[operation](left, right)
    return values, holds
