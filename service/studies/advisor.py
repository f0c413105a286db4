"""Joins stored studies to the search. It keeps recent cost models, and can rebuild all that it keeps from the store."""

import functools
from collections.abc import Hashable, Sequence
from typing import Any

import xgboost

from history_db.database import Database, Row
from history_db.studies import studies, trials
from service.studies.requests import StudyRequest
from tuner.learning.cost_model import CostModel
from tuner.search.progress import Candidate
from tuner.studies.knobs import Knobs
from tuner.studies.search import PastStudy, StudySearch, new_cost_model, opening, recall, timed
from tuner.studies.space import KnobSpace

NEIGHBOURS = 128
_TRIALS_PER_NEIGHBOUR = 128
_KEPT_KERNELS = 16
_KEPT_STUDIES = 32


class Advisor:
    """Chooses the seeds of one store's studies, and rebuilds their searches."""

    def __init__(self, database: Database) -> None:
        self._database = database
        self._cost_model = functools.lru_cache(_KEPT_KERNELS)(self._new_cost_model)
        self._context = functools.lru_cache(_KEPT_STUDIES)(self._load_context)

    def seeding(self, request: StudyRequest) -> dict[str, Any]:
        """Return the `seed_configs` of a new study, and as `seeds` the earlier studies that gave them."""
        space = KnobSpace(request.knobs, request.subject)
        neighbours, prior = self._history(request.kernel, space) if request.history else ([], None)
        chosen = opening(space, neighbours, prior, request.strategy)
        givers = sorted({past.key: past for past in chosen.values() if past}.values(), key=lambda past: past.distance)
        return {
            "seed_configs": [space.knobs.settings(config) for config in chosen],
            "seeds": [{"study": past.key, "distance": past.distance, **vars(past.space.subject)} for past in givers],
        }

    def search(self, study: Row, told: Sequence[Row], pending: Sequence[Row]) -> tuple[StudySearch, Knobs]:
        space, prior = self._context(study.id)
        knobs = space.knobs
        seeds = [knobs.closest(settings)[0] for settings in study.seed_configs]
        done = [timed(knobs.closest(row.config)[0], row.latency_us, row.origin) for row in told]
        offered = [Candidate(knobs.closest(row.config)[0], row.origin) for row in pending]
        return StudySearch(space, study.strategy, study.max_trials, seeds, prior, done, offered), knobs

    def _load_context(self, study_id: str) -> tuple[KnobSpace, xgboost.Booster | None]:
        with self._database.read() as connection:
            study = studies.find(connection, study_id)
            assert study is not None
            space = KnobSpace(studies.knobs_of(connection, study), studies.subject_of(study))
        return space, self._history(study.kernel, space, study_id)[1] if study.seeds else None

    def _history(
        self, kernel: str, space: KnobSpace, own_id: str | None = None
    ) -> tuple[list[PastStudy], xgboost.Booster | None]:
        """Return the kernel's nearest other studies, and its cost model once it has learnt from them."""
        with self._database.read() as connection:
            found = [row for row in studies.nearest(connection, kernel, space.subject, NEIGHBOURS) if row.id != own_id]
            timings = trials.timings(connection, [row.pk for row in found], _TRIALS_PER_NEIGHBOUR)
        neighbours = [recall(space, row.id, studies.subject_of(row), timings[row.pk]) for row in found]
        return neighbours, self._cost_model(kernel, space.columns).informed_by(neighbours)

    def _new_cost_model(self, kernel: str, columns: Hashable) -> CostModel[PastStudy]:
        """The arguments say which studies share the model: those of one kernel whose features mean the same."""
        return new_cost_model()


@functools.lru_cache(maxsize=1)
def advisor_for(database: Database) -> Advisor:
    return Advisor(database)
