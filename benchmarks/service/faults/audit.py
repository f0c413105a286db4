"""Checks a fleet's store. Triggers record each ending and each deleted row, so that no later change can hide one."""

from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any

from benchmarks.service.faults.clients import KEPT_TRIALS, Accepted
from benchmarks.service.faults.fleet import Fleet

Rows = set[tuple[Any, ...]]

_COUNT_ENDINGS = """
CREATE TABLE {table}_endings (id text);
CREATE FUNCTION note_{table}_ending() RETURNS trigger LANGUAGE plpgsql AS $$
BEGIN INSERT INTO {table}_endings VALUES (NEW.id); RETURN NEW; END $$;
CREATE TRIGGER note_ending AFTER UPDATE ON {table} FOR EACH ROW
WHEN (NEW.finished_at IS DISTINCT FROM OLD.finished_at) EXECUTE FUNCTION note_{table}_ending();
"""
_KEEP_DELETED = """
CREATE TABLE dropped_{table} (LIKE {table});
CREATE FUNCTION note_dropped_{table}() RETURNS trigger LANGUAGE plpgsql AS $$
BEGIN INSERT INTO dropped_{table} SELECT OLD.*; RETURN OLD; END $$;
CREATE TRIGGER note_dropped AFTER DELETE ON {table} FOR EACH ROW EXECUTE FUNCTION note_dropped_{table}();
CREATE VIEW {table}_ever AS SELECT * FROM {table} UNION ALL SELECT * FROM dropped_{table};
"""
_ENDING = ("jobs", "models", "studies")
_PRUNED = ("jobs", "trials", "models", "model_jobs", "study_trials")

_WRONG = {
    "jobs were pruned while open, or without a row for the totals": """
        SELECT id FROM dropped_jobs WHERE finished_at IS NULL OR id NOT IN (SELECT id FROM pruned_jobs)""",
    "jobs succeeded, and their workloads have no winner with a library": """
        SELECT id FROM jobs_ever WHERE status = 'succeeded' AND workload_pk NOT IN
        (SELECT workload_pk FROM schedules JOIN libraries ON schedule_pk = pk WHERE standing = 'current')""",
    "workloads were tuned, and have no trial left as a seed": """
        SELECT workload_pk FROM jobs_ever WHERE status = 'succeeded' AND trials > 0
        EXCEPT SELECT workload_pk FROM jobs JOIN trials ON job_pk = pk""",
    "ranges began before their points had succeeded": """
        SELECT id FROM jobs_ever j JOIN models_ever m USING (id)
        WHERE attempts > 0 AND NOT (m.status = 'succeeded' AND m.finished_at <= j.started_at)""",
    "studies kept too few trials or too many": f"""
        SELECT id FROM studies
        WHERE least(trials, {KEPT_TRIALS}) != (SELECT count(number) FROM study_trials WHERE study_pk = pk)""",
}
"""Each query finds what should not be there."""


@dataclass
class Report:
    faults: Counter[str] = field(default_factory=Counter)
    requests: Counter[str] = field(default_factory=Counter)
    statuses: Counter[str] = field(default_factory=Counter)
    pruned: Counter[str] = field(default_factory=Counter)
    resumed: int = 0
    trials: int = 0
    violations: list[str] = field(default_factory=list)


def install(fleet: Fleet) -> None:
    statements = [_COUNT_ENDINGS.format(table=table) for table in _ENDING]
    fleet.query("".join((*statements, *(_KEEP_DELETED.format(table=table) for table in _PRUNED))))


def trials_ever(fleet: Fleet) -> Rows:
    """Every trial that has been stored, with those that were pruned."""
    return set(fleet.query("SELECT job_pk, number, config, status, elapsed_s FROM trials_ever"))


def check(fleet: Fleet, accepted: Sequence[Accepted], seen_trials: Rows, report: Report) -> None:
    """Fill in the report. `seen_trials` were read while the fleet ran."""
    stored = trials_ever(fleet)
    if lost := seen_trials - stored:
        report.violations.append(f"{len(lost)} trials were stored, and later lost or changed")
    for table in _ENDING:
        endings = Counter(each for (each,) in fleet.query(f"SELECT id FROM {table}_endings"))
        every = fleet.query(f"SELECT id FROM {table}{'_ever' * (table in _PRUNED)}")
        report.violations += [
            f"{each} of {table} ended {endings[each]} times" for (each,) in every if endings[each] != 1
        ]
    for problem, query in _WRONG.items():
        if found := fleet.query(query):
            report.violations.append(f"{len(found)} {problem}, such as {found[0][0]}")
    report.violations += [*_wrong_jobs(fleet, accepted), *_wrong_studies(fleet, accepted)]
    report.requests.update(each.kind for each in accepted)
    report.statuses.update(status for (status,) in fleet.query("SELECT status FROM jobs_ever"))
    report.pruned.update({table: len(fleet.query(f"SELECT 1 FROM dropped_{table}")) for table in _PRUNED})
    report.resumed, report.trials = len(fleet.query("SELECT 1 FROM jobs_ever WHERE attempts > 1")), len(stored)


def _wrong_jobs(fleet: Fleet, accepted: Sequence[Accepted]) -> Iterator[str]:
    kinds = {each.id: each.kind for each in accepted if each.kind != "study"}
    range_of = dict(fleet.query("SELECT job_pk, id FROM model_jobs_ever JOIN models_ever ON model_pk = pk"))
    jobs = fleet.query("SELECT id, pk, status, trials, max_trials, error FROM jobs_ever")
    if sorted(kinds) != sorted(job_id for job_id, pk, *_ in jobs if pk not in range_of):
        yield f"{len(kinds)} jobs were accepted, but the store has {len(jobs) - len(range_of)}, or others"
    measured = defaultdict(list)
    for job_pk, config in fleet.query("SELECT job_pk, config FROM trials_ever ORDER BY job_pk, number"):
        measured[job_pk].append(config)
    for job_id, pk, status, count, max_trials, error in jobs:
        kind, is_point = kinds.get(range_of.get(pk, job_id), ""), pk in range_of
        due = 0 if kind.endswith("range") and not is_point else max_trials
        expected = [f'{{"family":"stand_in","knobs":{{"number":{number}}}}}' for number in range(count)]
        if measured[pk] != expected or (status == "succeeded" and count != due):
            yield f"job {job_id} lacks a trial, or has one twice"
        # A point may have a single trial, which a fault can take. It is then searched again.
        is_excused = "workers died" in (error or "") or (is_point and "(1 crash)" in (error or ""))
        if not (status == "succeeded" or is_excused or (status == "cancelled" and kind.startswith("cancelled"))):
            yield f"job {job_id} is {status}: {error}"


def _wrong_studies(fleet: Fleet, accepted: Sequence[Accepted]) -> Iterator[str]:
    told = {each.id: sorted(each.told) for each in accepted if each.kind == "study"}
    stored = defaultdict(list)
    for study_pk, config in fleet.query("SELECT study_pk, config FROM study_trials_ever WHERE number IS NOT NULL"):
        stored[study_pk].append(config["tile"])
    studies = fleet.query("SELECT id, pk, status, trials FROM studies")
    if sorted(told) != sorted(study_id for study_id, *_ in studies):
        yield f"{len(told)} studies were opened, but the store has {len(studies)}, or others"
    for study_id, pk, status, count in studies:
        if (status, count, sorted(stored[pk])) != ("succeeded", len(stored[pk]), told.get(study_id)):
            yield f"study {study_id} is {status}, lacks a trial, or has one twice"
