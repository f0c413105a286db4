"""Compiles and checks the libraries of the schedules that lack one."""

import functools
import random
import time
from collections.abc import Callable

from history_db.winners import rebuilds, schedules
from service.logs import log
from service.worker.job import WorkerContext
from service.worker.retries import retry_transaction
from tuner.ranges.records import config_from_json
from tuner.search.final_selection import AbandonedError

POLL_S = 0.5
RESCAN_S = 60.0
"""How often to scan even if no schedule seems new, because PostgreSQL's rows can commit out of key order."""


def keep_rebuilding(context: WorkerContext, idle: Callable[[], bool]) -> None:
    """Rebuild libraries whenever `idle()` is true, for as long as the worker lives.

    Each worker that starts tries the failed ones once more, since the cause may have been another worker's host.
    """
    read, first = context.service.database.read, True
    while True:
        seen, rescan_at = retry_transaction(read, rebuilds.latest), time.monotonic() + RESCAN_S
        with_urgency = retry_transaction(read, lambda c: rebuilds.pending(c, context.device_pk, failed_too=first))  # noqa: B023
        # Each worker takes them in a random order, so that workers with the same device share the work.
        for schedule_id in sorted(with_urgency, key=lambda each: (not with_urgency[each], random.random())):
            while not idle():
                time.sleep(POLL_S)
            rebuild(context, schedule_id, idle)
        first = False
        while time.monotonic() < rescan_at and retry_transaction(read, rebuilds.latest) == seen:
            time.sleep(POLL_S)


def keep_restoring(context: WorkerContext) -> None:
    """Rebuild the pruned libraries that are asked for. Somebody is waiting, so this goes on beside the jobs."""
    service, first = context.service, True
    while not service.stopping.is_set():
        asked_for = functools.partial(rebuilds.asked_for, device_pk=context.device_pk, failed_too=first)
        for schedule_id in retry_transaction(service.database.read, asked_for):
            rebuild(context, schedule_id, lambda: not service.stopping.is_set())
        first = False
        time.sleep(2 * POLL_S)


def rebuild(context: WorkerContext, schedule_id: str, idle: Callable[[], bool]) -> None:
    database = context.service.database
    schedule = retry_transaction(database.read, lambda connection: schedules.get(connection, schedule_id))
    if schedule is None or schedule.has_library:
        return
    try:
        winner = context.tuner().rebuild(schedule.workload, config_from_json(schedule.config), lambda: not idle())
    except AbandonedError:
        return
    except Exception as error:
        if not idle():  # A shutdown or a new job may have caused the error, so leave it for a later scan.
            return
        cause = str(error) or type(error).__name__
        log.warning("cannot rebuild %s: %s", schedule.label, cause, extra={"worker": context.worker_id})
        retry_transaction(database.write, lambda connection: rebuilds.fail(connection, schedule_id, cause))
    else:
        log.info("rebuilt %s", schedule.label, extra={"worker": context.worker_id})
        retry_transaction(database.write, lambda connection: rebuilds.succeed(connection, schedule_id, winner))
