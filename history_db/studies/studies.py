"""Stores studies, and finds them again."""

import hashlib
import json
from collections.abc import Sequence
from datetime import datetime
from typing import Any, Literal

import sqlalchemy as sa
from pydantic import BaseModel, Field

from history_db import pages
from history_db.database import Now, Row, insert, new_id
from history_db.studies.fields import Settings, StudyBest, StudySeed
from history_db.tables import studies, study_knobs
from tuner.records import StrategyName
from tuner.studies.knobs import MAX_CONFIGS, Knobs, value_key
from tuner.studies.space import Subject

StudyStatus = Literal["running", "succeeded", "failed"]
StudyStopReason = Literal["converged", "exhausted", "max_trials"]
_MOST_COMPARED = 5000

_IS_COUNTED = sa.and_(studies.c.status == "succeeded", studies.c.size <= MAX_CONFIGS)
"""Nobody would time every config of a larger space, so skipping them is not counted as a saving."""
_SAVED_S = sa.case((_IS_COUNTED, (studies.c.size - studies.c.trials) * studies.c.seconds / studies.c.trials))
_STUDIES = sa.select(studies, _SAVED_S.label("saved_s"))


class Study(BaseModel):
    id: str
    kernel: str
    version: str
    device: str
    shape: Settings
    size: float = Field(description="The number of configs in its space.")
    strategy: StrategyName
    history: bool
    max_trials: int
    status: StudyStatus = Field(description="A study has `failed` if it ended without a config that works.")
    stop_reason: StudyStopReason | None
    trials: int
    seeds: list[StudySeed]
    best: StudyBest | None
    seconds: float | None = Field(description="The sum of its trials' `seconds`, if all of them have one.")
    saved_s: float | None = Field(description="The configs that it did not try, times the mean seconds of a trial.")
    imported: bool
    created_at: datetime
    finished_at: datetime | None


class StudySavings(BaseModel):
    """What the studies that succeeded have saved against timing every config, by their callers' own figures."""

    studies: int
    trials: int
    configs: int
    saved_s: float | None


def digest(kernel: str, subject: Subject, knobs: Knobs) -> str:
    """Return a text that is equal for studies of the same question, however its numbers were spelled."""
    shape = {name: value_key(value) for name, value in subject.shape.items()}
    text = json.dumps([kernel, subject.version, subject.device, shape, knobs.digest], sort_keys=True)
    return hashlib.sha256(text.encode()).hexdigest()


def subject_of(study: Row) -> Subject:
    return Subject(study.version, study.device, study.shape)


def knobs_of(connection: sa.Connection, study: Row) -> Knobs:
    query = sa.select(study_knobs.c.knobs).where(study_knobs.c.pk == study.knobs_pk)
    return Knobs(**connection.execute(query).scalar_one())


def add(connection: sa.Connection, kernel: str, subject: Subject, knobs: Knobs, **columns: Any) -> str:
    """Store a study, and return its id. Unless the columns say otherwise, it is new and running."""
    stored = {"digest": knobs.digest, "knobs": {"values": knobs.values, "rows": knobs.rows}}
    connection.execute(insert(connection, study_knobs).on_conflict_do_nothing(), stored)
    row = {"id": new_id(), "status": "running", "created_at": Now(), "active_at": Now(), **columns}
    row["knobs_pk"] = connection.scalar(sa.select(study_knobs.c.pk).where(study_knobs.c.digest == knobs.digest))
    row |= {"digest": digest(kernel, subject, knobs), "kernel": kernel, "size": float(knobs.size), **vars(subject)}
    return str(connection.scalar(studies.insert().values(row).returning(studies.c.id)))


def find(connection: sa.Connection, study_id: str, *, locked: bool = False) -> Row | None:
    query = _STUDIES.where(studies.c.id == study_id)
    return connection.execute(query.with_for_update() if locked else query).first()


def serving(
    connection: sa.Connection, question: str, strategy: StrategyName, history: bool, max_trials: int
) -> Row | None:
    """Return the finished study that answers a request with this digest, or else the equal one that is running."""
    c = studies.c
    equal = sa.and_(c.status == "running", c.strategy == strategy, c.history == history, c.max_trials == max_trials)
    finished = sa.and_(c.status == "succeeded", sa.or_(c.stop_reason != "max_trials", c.trials >= max_trials))
    query = _STUDIES.where(c.digest == question, sa.or_(equal, finished) if history else equal)
    return connection.execute(query.order_by(c.status == "running", c.pk.desc()).limit(1)).first()


def change(connection: sa.Connection, study: Row, **columns: Any) -> bool:
    """Change the study, unless it has changed since it was read. Return whether it was still as it was read."""
    query = studies.update().where(studies.c.pk == study.pk, studies.c.revision == study.revision)
    return bool(connection.execute(query.values(revision=study.revision + 1, active_at=Now(), **columns)).rowcount)


def count_active(connection: sa.Connection, token_pk: int, within_s: float) -> int:
    """Return how many of the token's studies are running and were used lately."""
    c = studies.c
    query = sa.select(sa.func.count()).where(c.token_pk == token_pk, c.active_at > Now() - within_s)
    return connection.execute(query.where(c.status == "running")).scalar_one()


def nearest(connection: sa.Connection, kernel: str, subject: Subject, limit: int) -> Sequence[Row]:
    """Return the kernel's studies that have a working config, the nearest first and then the newest."""
    query = sa.select(*studies.c["pk", "id", "version", "device", "shape"])
    query = query.where(studies.c.kernel == kernel, studies.c.best.is_not(None))
    found = connection.execute(query.order_by(studies.c.pk.desc()).limit(_MOST_COMPARED))
    return sorted(found, key=lambda study: subject.distance(subject_of(study)))[:limit]


def page(
    connection: sa.Connection,
    limit: int = 100,
    cursor: str | None = None,
    kernel: str | None = None,
    status: StudyStatus | None = None,
) -> pages.Page[Study]:
    query = pages.matching(_STUDIES, (studies.c.kernel, kernel), (studies.c.status, status))
    rows, following = pages.fetch(connection, query, studies.c.pk, limit, cursor)
    return pages.Page(items=[Study(**row._asdict()) for row in rows], next=following)


def savings(connection: sa.Connection, kernel: str | None = None) -> StudySavings:
    trials, configs = (sa.func.coalesce(sa.func.sum(column), 0) for column in studies.c["trials", "size"])
    query = sa.select(sa.func.count(), trials, configs, sa.func.sum(_SAVED_S)).where(_IS_COUNTED)
    totals = connection.execute(pages.matching(query, (studies.c.kernel, kernel))).one()
    return StudySavings(**dict(zip(StudySavings.model_fields, totals, strict=True)))
