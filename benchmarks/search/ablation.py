"""The replayed searches that are compared: the product's, and the same with one part taken away."""

import contextlib
import dataclasses
import random
from collections.abc import Callable, Iterator, Sequence
from typing import Any
from unittest import mock

from benchmarks.search.replayed import History, misleading, run_job
from benchmarks.search.scoring import Run
from benchmarks.search.variants import Blind, Persistent
from tuner.execution.replay import Conditions, TableSpace
from tuner.learning.starter import Starter
from tuner.records import StrategyName
from tuner.search import guided, loop, seeds
from tuner.search.loop import Search


@dataclasses.dataclass(frozen=True)
class Arm:
    name: str
    history: History | Callable[[TableSpace], History]
    kind: type[Search] = Persistent
    patch: Any = dataclasses.field(default_factory=contextlib.nullcontext)

    def run(self, spaces: Sequence[TableSpace], draws: range, conditions: Conditions) -> dict[str, list[Run]]:
        """A run of each workload for each random seed in `draws`."""
        strategy: StrategyName = "genetic" if "genetic" in self.name else "xgboost"
        runs: dict[str, list[Run]] = {}
        for space in spaces:
            history = self.history(space) if callable(self.history) else self.history
            with self.patch:
                runs[space.workload.label] = [
                    run_job(space, history, strategy, seed, conditions, self.kind) for seed in draws
                ]
        return runs


class _AnyWorkloads(Starter):
    """Ignores the distance: the neighbours are drawn at random."""

    def nearest(self, *arguments: Any, **options: Any) -> Any:
        drawn = random.sample(list(self.records), len(self.records))
        return [
            dataclasses.replace(record, distance=near.distance)
            for record, near in zip(drawn, super().nearest(*arguments, **options), strict=False)
        ]


def arms(history: History, starter: History) -> Iterator[Arm]:
    def with_another(field: str) -> Callable[[TableSpace], History]:
        """The cache stays whole, so the arm to compare with is `cache only`."""
        return lambda space: History.of(
            [r for r in history.records.records if getattr(r.workload, field) != getattr(space.workload, field)],
            history.binaries,
        )

    def misled(space: TableSpace) -> History:
        return misleading(history, space, space.table.as_neighbour().trials[0].config)

    nothing, records = History.of([]), history._replace(binaries=frozenset())
    no_descent = mock.patch.object(guided, "DESCENT", 0)
    alike = mock.patch.multiple(seeds, _DISTANCE_PER_RANK=0.0, _PER_BUILD=seeds.COUNT)
    for strategy in ("xgboost", "genetic"):
        yield Arm(f"{strategy}, control", nothing)
        yield Arm(f"{strategy}, history", history)
        yield Arm(f"{strategy}, records only", records)
        yield Arm(f"{strategy}, cache only", nothing._replace(binaries=history.binaries))
    yield Arm("xgboost, starter history", starter)
    yield Arm("xgboost, replaced by random search", nothing, Blind)
    yield Arm("xgboost, history without seeds", history, patch=mock.patch.object(loop, "choose_seeds", lambda *_: {}))
    yield Arm("xgboost, history without diverse seeds", history, patch=alike)
    yield Arm(
        "xgboost, history without the cost model",
        history._replace(cost_model=mock.Mock(informed_by=lambda _: None, at_hand=lambda _: None)),
    )
    yield Arm("xgboost, history without the distance", history._replace(records=_AnyWorkloads(history.records.records)))
    yield Arm("xgboost, history without descent", history, patch=no_descent)
    yield Arm("xgboost, records of the other operator", with_another("op"))
    yield Arm("xgboost, records of the other type", with_another("dtype"))
    for strategy in ("xgboost", "genetic"):
        yield Arm(f"whole search, {strategy}, control", nothing, Search)
        yield Arm(f"whole search, {strategy}, history", history, Search)
        yield Arm(f"whole search, {strategy}, misleading", misled, Search)
    yield Arm("whole search, xgboost, control without descent", nothing, Search, no_descent)
    yield Arm("whole search, xgboost, starter history", starter, Search)
    never_agreed = mock.patch.object(loop, "seeds_agree", lambda _: False)
    yield Arm("whole search, xgboost, history without agreement", history, Search, never_agreed)
    endless = mock.patch.object(Search, "has_converged", lambda *_: False)
    yield Arm("whole search, xgboost, history without stopping", history, Search, endless)
