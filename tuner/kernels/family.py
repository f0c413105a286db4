"""What a kernel family is: knobs, a plan for each setting that fits, and a function that writes the plan as TIR."""

import itertools
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, NamedTuple

from tuner.workload import Workload
from warmtune._runtime.device import Device

if TYPE_CHECKING:
    from tuner.kernels.program import Program

Knobs = Mapping[str, int]


class Footprint(NamedTuple):
    """What a kernel asks of the hardware, by arithmetic alone. The cost model's features derive from it."""

    blocks: int
    """Independent pieces of work: thread blocks or tiles on a GPU, parallel tasks on a CPU."""
    threads: int
    """In a block; 1 on a CPU."""
    registers: int
    """An estimate, for one thread."""
    shared_bytes: int
    """Of a block; on a CPU, what a task keeps in cache."""
    steps: int
    """Turns of a block's main loop."""
    flops: float
    """Executed, with the waste in ragged tiles."""
    loaded_bytes: float
    """Requested from L2 (on a CPU, from beyond L1), with every repeated load."""
    peak_share: float = 1.0
    """The share of `Device.peak_tflops` that the instructions used can reach."""
    duplication: float = 1.0
    """How many times a tile loads each input element that it needs."""
    launches: int = 1


class Plan(NamedTuple):
    """One config, fitted to one workload."""

    static_params: Any
    """A NamedTuple of plain values: all that is compiled in. Plans with equal forms share a generic binary."""
    runtime_params: Mapping[str, int]
    """All else that the code needs: constants in an exact build, arguments after `workspace` in a generic one."""
    footprint: Footprint
    workspace_bytes: int = 64
    packed_bytes: int = 0
    """Set by a family that writes its own `prepare`. With 0, constant weights are packed by a plain copy."""


@dataclass(frozen=True)
class Family:
    name: str
    version: int
    """Raise it when a change to the code makes past timings stale."""
    knobs: Mapping[str, tuple[int, ...]]
    """Each knob's values, ascending. Families use one name for one idea, so that what is learnt carries over."""
    planner: Callable[[Workload, Device], Callable[[Knobs], Plan | None] | None]
    """Gives None for a workload that the family does not serve, or else a function that gives each setting's plan:
    None if it does not fit or is a pointless twin of another. It runs for every setting, so it has to be cheap."""
    emit: Callable[["Program", Any, Any], None]
    """Writes the TIR, given the form and the sizes (as attributes). It never sees the workload."""
    generic: bool = True
    """Whether candidates are timed with their sizes as arguments, so that one binary serves many shapes."""

    def settings(self) -> Iterator[dict[str, int]]:
        for values in itertools.product(*self.knobs.values()):
            yield dict(zip(self.knobs, values, strict=True))


def ceil_div(a: int, b: int) -> int:
    return (a + b - 1) // b


def round_up(a: int, multiple: int) -> int:
    return ceil_div(a, multiple) * multiple


def oversized(tile: int, extent: int, choices: tuple[int, ...]) -> bool:
    """Whether a smaller choice of tile already covers the whole extent."""
    return any(extent <= smaller < tile for smaller in choices)


def splits_evenly(steps: int, parts: int) -> bool:
    """Whether every part gets work when each takes an equal number of steps, rounded up."""
    return ceil_div(steps, parts) * (parts - 1) < steps
