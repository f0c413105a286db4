"""Times a compiled model, as a whole and kernel by kernel."""

import functools
import statistics
import time
from collections import defaultdict
from collections.abc import Callable
from typing import NamedTuple

from warmtune._runtime.buffers import synchronize
from warmtune._runtime.model import LoadedProgram, Step, run_steps

_SAMPLES = 7
_REPEATS = 16
"""How often the work is repeated in one GPU sample, so that waiting for the host is a small part of the time."""


class Row(NamedTuple):
    """The total time of the layers that share one kernel."""

    label: str
    tuned: bool
    layers: int
    total_us: float


def latency_us(model: LoadedProgram) -> float:
    """Return the median time of the whole model, with its inputs already on the device."""
    return _median_us(model, model.launch, _REPEATS if model.on_gpu else 1)


def profile(model: LoadedProgram) -> list[Row]:
    """Time each kernel of the model. The rows are in the order in which the kernels first run."""
    groups: dict[tuple[str, bool], list[int]] = defaultdict(list)
    for place, step in enumerate(model.steps):
        groups[step.label, step.tuned].append(place)
    if model.on_gpu:
        totals = [_on_gpu(model, [model.steps[place] for place in places]) for places in groups.values()]
    else:
        runs = [[_elapsed_us(functools.partial(run_steps, [step])) for step in model.steps] for _ in range(_SAMPLES)]
        totals = [sum(statistics.median(run[place] for run in runs) for place in places) for places in groups.values()]
    return [Row(*key, len(places), us) for (key, places), us in zip(groups.items(), totals, strict=True)]


def _on_gpu(model: LoadedProgram, steps: list[Step]) -> float:
    """Time these steps as a CUDA graph of their own, because the model's graph has no clock between its kernels."""
    from warmtune._runtime.cuda_graph import CudaGraph

    return _median_us(model, CudaGraph(lambda: run_steps(steps * _REPEATS), model.device), 4) / _REPEATS


def _median_us(model: LoadedProgram, launch: Callable[[], None], repeats: int) -> float:
    def sample() -> None:
        for _ in range(repeats):
            launch()
        synchronize(model.device)

    sample()
    return statistics.median(_elapsed_us(sample) for _ in range(_SAMPLES)) / repeats


def _elapsed_us(work: Callable[[], None]) -> float:
    start = time.perf_counter()
    work()
    return (time.perf_counter() - start) * 1e6
