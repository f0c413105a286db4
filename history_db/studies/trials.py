"""A study's trials, and the configs that it has offered and not yet been told of."""

import hashlib
import json
from collections import defaultdict
from collections.abc import Collection, Mapping, Sequence
from typing import Any

import sqlalchemy as sa
from pydantic import Field

from history_db import pages
from history_db.database import Now, Row, insert, storable
from history_db.studies import studies
from history_db.studies.fields import MAX_MESSAGE, Outcome
from history_db.tables import study_trials
from tuner.records import Origin
from tuner.studies.knobs import Settings

_TOLD = study_trials.c.number.is_not(None)
_OUTCOME = ("number", "status", "latency_us", "seconds", "message")


class StudyTrial(Outcome):
    number: int = Field(ge=1, lt=2**31)
    origin: Origin


def digest(config: Settings) -> str:
    return hashlib.sha256(json.dumps(config, sort_keys=True).encode()).hexdigest()[:32]


def of_study(connection: sa.Connection, study: Row) -> tuple[list[Row], list[Row]]:
    """Return the trials in the order in which they were told, and the pending offers, oldest first."""
    query = sa.select(study_trials, (Now() - study_trials.c.offered_at).label("age_s"))
    query = query.where(study_trials.c.study_pk == study.pk).order_by(*study_trials.c["number", "offered_at"])
    rows = connection.execute(query).all()
    return [row for row in rows if row.number], [row for row in rows if not row.number]


def offer(connection: sa.Connection, study: Row, offers: Sequence[tuple[Settings, Origin]]) -> None:
    """Record that these configs are on offer from now."""
    rows = [{**_key(study, config), "config": config, "origin": origin} for config, origin in offers]
    _upsert(connection, insert(connection, study_trials).values(offered_at=Now()), rows, ["offered_at"])


def record(connection: sa.Connection, study: Row, outcomes: Sequence[Outcome]) -> None:
    """Store the outcomes, and bring the totals of the study, which must be locked, up to date.

    A config's first outcome stands, except that a config which anybody finds `wrong` is wrong from then on.
    """
    known = {row.digest: row._asdict() for row in of_study(connection, study)[0]}
    changed: dict[str, dict[str, Any]] = {}
    added: list[Outcome] = []  # The totals are added to, since pruning may have dropped some of the trials.
    for outcome in outcomes:
        row = {
            **_key(study, outcome.config),
            **dict(outcome),
            "origin": "random",
            "number": study.trials + len(added) + 1,
        }
        row["message"] = storable(outcome.message, MAX_MESSAGE)
        if earlier := known.get(row["digest"]):
            if outcome.status != "wrong" or earlier["status"] != "ok":
                continue
            row |= {"number": earlier["number"], "seconds": earlier["seconds"]}
        else:
            added.append(outcome)
        known[row["digest"]] = changed[row["digest"]] = row
    if changed:
        _upsert(connection, insert(connection, study_trials), list(changed.values()), _OUTCOME)
        studies.change(connection, study, **_totals(study, known.values(), added))


def timings(connection: sa.Connection, study_pks: Collection[int], limit: int) -> dict[int, list[tuple[Settings, Any]]]:
    """Return the config and latency of each study's fastest trials, up to `limit` of them."""
    c = study_trials.c
    rank = sa.func.row_number().over(partition_by=c.study_pk, order_by=(c.latency_us.nulls_last(), c.number))
    query = sa.select(c.study_pk, c.config, c.latency_us, rank.label("rank")).where(c.study_pk.in_(study_pks), _TOLD)
    ranked, found = query.subquery(), defaultdict(list)
    for row in connection.execute(sa.select(ranked).where(ranked.c.rank <= limit).order_by(ranked.c.rank)):
        found[row.study_pk].append((row.config, row.latency_us))
    return found


def page(connection: sa.Connection, study: Row, limit: int, cursor: str | None = None) -> pages.Page[StudyTrial]:
    query = sa.select(*study_trials.c[tuple(StudyTrial.model_fields)]).where(study_trials.c.study_pk == study.pk, _TOLD)
    rows, following = pages.fetch(connection, query, study_trials.c.number, limit, cursor, newest_first=False)
    return pages.Page(items=[StudyTrial(**row._asdict()) for row in rows], next=following)


def _key(study: Row, config: Settings) -> dict[str, Any]:
    return {"study_pk": study.pk, "digest": digest(config)}


def _upsert(connection: sa.Connection, statement: Any, rows: Sequence[Mapping[str, Any]], names: Sequence[str]) -> None:
    updates = {name: statement.excluded[name] for name in names}
    connection.execute(statement.on_conflict_do_update(index_elements=["study_pk", "digest"], set_=updates), rows)


def _totals(study: Row, trials: Collection[Mapping[str, Any]], added: Sequence[Outcome]) -> dict[str, Any]:
    best = min((trial for trial in trials if trial["latency_us"]), key=lambda trial: trial["latency_us"], default=None)
    seconds = [study.seconds if study.trials else 0.0, *(outcome.seconds for outcome in added)]
    return {
        "trials": study.trials + len(added),
        "seconds": None if None in seconds else sum(seconds),
        "best": best and {"config": best["config"], "latency_us": best["latency_us"]},
        "status": "running" if study.status == "running" else "succeeded" if best else "failed",
    }
