"""Jobs replayed on the tables, alone or one after another to gather a history."""

import dataclasses
from collections.abc import Sequence
from typing import NamedTuple

from benchmarks.search.scoring import NEAR, Run
from tuner.execution.replay import Conditions, TableSpace, replay
from tuner.kernels.space import KernelSpace
from tuner.learning.cost_model import CostModel
from tuner.learning.starter import Starter, digest
from tuner.records import Config, StrategyName, Trial
from tuner.search.loop import Search
from tuner.task import Neighbour, Task


class History(NamedTuple):
    """What earlier jobs left behind."""

    records: Starter
    cost_model: CostModel[Neighbour]
    binaries: frozenset[str] = frozenset()
    seconds: float = 0.0

    @classmethod
    def of(cls, records: Sequence[Neighbour], binaries: frozenset[str] = frozenset(), seconds: float = 0) -> "History":
        cost_model = CostModel(KernelSpace.of)
        cost_model.informed_by(records)
        return cls(Starter(records), cost_model, binaries, seconds)


def gather(spaces: Sequence[TableSpace], conditions: Conditions, seed: int = 0) -> History:
    """Tune each workload in turn with default settings, from an empty store."""
    history = History.of([])
    for space in spaces:
        search = _start(space, history, "xgboost", seed, conditions, Search)
        trials = by_speed([trial for batch in search.run() for trial in batch])
        history = History(
            Starter([*history.records.records, Neighbour(space.workload, space.device, 0.0, trials)]),
            history.cost_model,
            history.binaries | {space.table.rows[trial.config].binary for trial in trials},
            history.seconds + search.scheduler.elapsed_s,
        )
    return history


def starter_history(spaces: Sequence[TableSpace]) -> History:
    """What a new install has."""
    return History.of([digest(space.table).as_neighbour() for space in spaces])


def misleading(history: History, space: KernelSpace, best: Config) -> History:
    """A history of the four least similar workloads.

    On a GPU, it seems to come from an older one that lacks the best config's family.
    """
    on_gpu = space.device.kind == "cuda"
    older, lacking = (dataclasses.replace(space.device, arch="sm_80"), best.family) if on_gpu else (space.device, "")
    records = [
        Neighbour(far.workload, older, 0.0, tuple(trial for trial in far.trials if trial.config.family != lacking))
        for far in history.records.nearest(space.workload, space.device, len(history.records.records))[-4:]
    ]
    return History.of(records)


def run_job(
    space: TableSpace, history: History, strategy: StrategyName, seed: int, conditions: Conditions, kind: type[Search]
) -> Run:
    """The product's own search runs until it stops; any other kind, until it arrives."""
    search, table = _start(space, history, strategy, seed, conditions, kind), space.table
    steps: list[tuple[float, float]] = []
    best_us, near_us = float("inf"), NEAR * table.best_us
    for batch in search.run():
        for trial in batch:
            if trial.latency_us and trial.latency_us < best_us:
                best_us = trial.latency_us
                steps.append((trial.elapsed_s, table.rows[trial.config].latency_us or best_us))
        if kind is not Search and any(latency_us <= near_us for _, latency_us in steps):
            break
    trials = search.progress.trials
    return Run(steps, search.scheduler.elapsed_s, len(trials), sum(trial.compile_s > 0 for trial in trials))


def _start(
    space: TableSpace, history: History, strategy: StrategyName, seed: int, conditions: Conditions, kind: type[Search]
) -> Search:
    neighbours = tuple(history.records.nearest(space.workload, space.device))
    history.cost_model.informed_by(neighbours)  # off the clock, as for a worker that has met these records before
    task = Task(space.workload, strategy, seed=seed, neighbours=neighbours)
    return replay(task, space, history.cost_model, conditions._replace(cached=history.binaries), kind)


def by_speed(trials: list[Trial]) -> tuple[Trial, ...]:
    return tuple(sorted(trials, key=lambda trial: trial.latency_us or float("inf")))
