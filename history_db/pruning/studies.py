"""Drops the trials of old studies, except those that still serve as seeds. A study's own row and totals stay."""

from collections.abc import Iterator

import sqlalchemy as sa

from history_db.database import Database, lock
from history_db.pruning.keeping import fastest_and_sample
from history_db.studies import studies as study_store
from history_db.tables import studies, study_trials

_BATCH = 500


def old_studies(database: Database, cutoff: float, keep_trials: int, after: int) -> Iterator[tuple[int, str]]:
    """Yield the key and id of each ended study after this key that has been left alone, and has too many trials."""
    stored = sa.select(sa.func.count()).where(study_trials.c.study_pk == studies.c.pk).scalar_subquery()
    last_use = sa.case((studies.c.imported, studies.c.finished_at), else_=studies.c.active_at)
    query = sa.select(*studies.c["pk", "id"]).where(studies.c.status != "running", last_use <= cutoff)
    query = query.where(stored > keep_trials).order_by(studies.c.pk).limit(_BATCH)
    while True:
        with database.read() as connection:
            batch = connection.execute(query.where(studies.c.pk > sa.literal(after, sa.BigInteger))).all()
        if not batch:
            return
        yield from ((study.pk, study.id) for study in batch)
        after = batch[-1].pk


def prune_study(database: Database, study_id: str, keep_trials: int, *, dry_run: bool) -> int:
    """Drop the study's spare trials and its offers that nobody answered, and return the number of trials."""
    with database.read() if dry_run else database.write() as connection:
        if not dry_run:
            lock(connection, "import")
        study = study_store.find(connection, study_id, locked=not dry_run)
        assert study is not None, "studies are never deleted"
        own = study_trials.c.study_pk == study.pk
        told = sa.select(study_trials.c.digest).where(own, study_trials.c.number.is_not(None))
        ranked = connection.scalars(told.order_by(study_trials.c.latency_us.nulls_last(), study_trials.c.number)).all()
        kept = fastest_and_sample(ranked, keep_trials)
        if not dry_run:
            connection.execute(study_trials.delete().where(own, study_trials.c.digest.not_in(kept)))
        return len(ranked) - len(kept)
