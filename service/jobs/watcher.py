"""One thread that reads the store for all the event streams of a process, so that an idle stream costs nothing."""

import asyncio
import contextlib
import threading
import time
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from datetime import datetime

import sqlalchemy as sa

from history_db import tokens
from history_db.database import UNAVAILABLE, Row
from history_db.jobs import jobs, requesters, trials
from history_db.jobs.jobs import Job
from history_db.jobs.trials import StoredTrial
from history_db.tokens import Token
from service.context import Service
from service.logs import log

MIN_PAUSE_S = 0.1
MAX_PAUSE_S = 1.0
PAUSE_PER_CPU_SECOND = 100
"""Between those bounds, the pause grows with the cost of a read, which keeps the thread near 1% of a core."""


@dataclass(frozen=True)
class Update:
    """A job as it was last read, with the trials that it gained since the read before."""

    job: Job
    new_trials: Sequence[StoredTrial] = ()
    requesters: Mapping[str, datetime | None] = field(default_factory=dict)
    """When each requester of a shared job withdrew, if it has."""
    stamp: Row | None = None


@dataclass(eq=False)
class Subscription:
    """One stream's view of one job. A stream that falls behind sees only the latest update."""

    job_id: str
    token: Token | None
    update: Update | None = None
    closed: bool = False
    _loop: asyncio.AbstractEventLoop = field(default_factory=asyncio.get_running_loop)
    _changed: asyncio.Event = field(default_factory=asyncio.Event)

    async def next(self) -> Update | None:
        """Wait for the next update. None means that the caller has lost access, or that the service is stopping."""
        await self._changed.wait()
        self._changed.clear()
        return None if self.closed else self.update

    def deliver(self, update: Update | None) -> None:
        """Wake the stream from another thread, unless it has this update already. None closes it."""
        if update is None or update is not self.update:
            self.update, self.closed = update, self.closed or update is None
            with contextlib.suppress(RuntimeError):  # The stream's event loop may have ended.
                self._loop.call_soon_threadsafe(self._changed.set)


class JobWatcher:
    """Polls the jobs that have subscribers. Its thread runs only while there are any."""

    def __init__(self, service: Service) -> None:
        self._service = service
        self._lock = threading.Lock()
        self._subscriptions: set[Subscription] = set()
        self._running = False
        self._updates: dict[str, Update] = {}

    @contextlib.contextmanager
    def subscribe(self, job_id: str, token: Token | None) -> Iterator[Subscription]:
        subscription = Subscription(job_id, token)
        with self._lock:
            self._subscriptions.add(subscription)
            if not self._running:
                self._running = True
                threading.Thread(target=self._run, name="job-watcher", daemon=True).start()
        try:
            yield subscription
        finally:
            with self._lock:
                self._subscriptions.remove(subscription)

    def _run(self) -> None:
        while subscriptions := self._current_subscriptions():
            began = time.thread_time()
            try:
                with self._service.database.read() as connection:
                    self._poll(connection, subscriptions)
            except UNAVAILABLE:
                time.sleep(MAX_PAUSE_S)
            except Exception:
                log.exception("cannot read the jobs that are being streamed")
                _close(subscriptions)
            if self._service.stopping.is_set():
                _close(subscriptions)
            time.sleep(min(max(PAUSE_PER_CPU_SECOND * (time.thread_time() - began), MIN_PAUSE_S), MAX_PAUSE_S))

    def _current_subscriptions(self) -> list[Subscription]:
        with self._lock:
            self._running = bool(self._subscriptions)
            return list(self._subscriptions)

    def _poll(self, connection: sa.Connection, subscriptions: Sequence[Subscription]) -> None:
        self._refresh(connection, {subscription.job_id for subscription in subscriptions})
        token_pks = {subscription.token.pk for subscription in subscriptions if subscription.token}
        revoked, required = tokens.revoked_among(connection, token_pks), tokens.required(connection)
        for subscription in subscriptions:
            refused = subscription.token.pk in revoked if subscription.token else required
            subscription.deliver(None if refused else self._updates.get(subscription.job_id))

    def _refresh(self, connection: sa.Connection, job_ids: set[str]) -> None:
        """Read again the jobs whose stamps have changed, and forget those that nobody watches."""
        stamps = jobs.stamps(connection, job_ids)
        known = {job_id: update for job_id, update in self._updates.items() if job_id in stamps}
        changed = [job_id for job_id, stamp in stamps.items() if job_id not in known or known[job_id].stamp != stamp]
        shared = requesters.of_several(connection, changed) if changed else {}
        for job in jobs.several(connection, changed) if changed else ():
            before = known[job.id].job.trials if job.id in known else job.trials
            new_trials = trials.page(connection, job.id, cursor=str(before)).items if job.trials > before else []
            known[job.id] = Update(job, new_trials, shared.get(job.id, {}), stamps[job.id])
        self._updates = known


def _close(subscriptions: Sequence[Subscription]) -> None:
    for subscription in subscriptions:
        subscription.deliver(None)
