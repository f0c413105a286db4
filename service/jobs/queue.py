"""The durable queue, and the only module that uses DBOS. Each model of device has a queue, named by its id.

An entry only says that there may be work. The handler reads the job from its row, so an entry that is delivered twice,
or late, is harmless.
"""

import logging
from collections.abc import Callable, Collection, Mapping
from datetime import UTC, datetime, timedelta

import sqlalchemy as sa
from dbos import DBOS, DBOSClient, DBOSPortableJSONSerializer

from history_db import notifications
from history_db.database import Database
from service.jobs.requests import MAX_PRIORITY

APPLICATION = "warmtune"
VERSION = "1"
"""This never changes, because DBOS gives an entry only to a worker of the version that it was queued under."""
KEPT = timedelta(days=1)

Handler = Callable[[str], None]


class Queue:
    def __init__(self, database: Database) -> None:
        self._database = database
        self._url = database.explicit_url().render_as_string(hide_password=False)
        DBOS.migrate(self._url)
        self._client = DBOSClient(
            system_database_engine=database.engine,
            serializer=DBOSPortableJSONSerializer(),
            application_name=APPLICATION,
            retry_connection_errors=False,
        )

    def enqueue(
        self,
        connection: sa.Connection,
        device_id: str,
        handler: str,
        subject: str,
        priority: int = 0,
        *,
        resumed: bool = False,
    ) -> None:
        """Add an entry, so that a worker with the device calls `handler` on `subject` once the transaction commits.

        Higher priorities go first. Within one priority, work that is being resumed goes first.
        """
        self._client.enqueue_in_transaction(
            connection,
            {
                "workflow_name": "work",
                "queue_name": device_id,
                "app_version": VERSION,
                "priority": 2 * (MAX_PRIORITY + 1 - priority) - resumed,
            },
            handler,
            subject,
        )
        notifications.announce_job(connection, device_id)

    def listen(self, device_id: str, worker_id: str, slots: int, handlers: Mapping[str, Handler]) -> None:
        """Start taking entries, `slots` at a time, each on a thread. A process may call this only once."""

        @DBOS.step(name="handle")
        def handle(handler: str, subject: str) -> None:
            handlers[handler](subject)

        # DBOS would silently drop an entry after too many recoveries. `transitions` fails the job with the reason.
        @DBOS.workflow(name="work", max_recovery_attempts=None)
        def work(handler: str, subject: str) -> None:
            handle(handler, subject)

        self._client.register_queue(device_id, worker_concurrency=slots, on_conflict="always_update")
        DBOS(
            config={
                "name": APPLICATION,
                "application_version": VERSION,
                "executor_id": worker_id,
                "system_database_url": self._url,
                "system_database_engine": self._database.engine,
                "serializer": DBOSPortableJSONSerializer(),
                "run_migrations": False,
                "log_level": logging.getLevelName(logging.getLogger("dbos").getEffectiveLevel()),
            }
        )
        DBOS.listen_queues([device_id])
        DBOS.launch()

    def wake(self, device_id: str) -> None:
        """Look for entries now, rather than at the next poll."""
        DBOS.wake_queue(device_id)

    def drain(self, timeout_s: int) -> None:
        """Take no more entries, and wait for those that are being handled."""
        DBOS.destroy(workflow_completion_timeout_sec=timeout_s)

    def holders(self, device_id: str) -> set[str]:
        """Return the workers that have taken one of this device's entries and not finished it."""
        taken = self._client.list_workflows(status="PENDING", queue_name=device_id, load_input=False, load_output=False)
        return {entry.executor_id for entry in taken if entry.executor_id}

    def take_back(self, worker_ids: Collection[str]) -> None:
        """Queue again the entries that these workers hold."""
        DBOS.recover_workflows(list(worker_ids))

    def prune(self) -> None:
        """Delete some of the entries that were finished long ago."""
        old = self._client.list_workflows(
            status=["SUCCESS", "ERROR"],
            end_time=(datetime.now(UTC) - KEPT).isoformat(),
            limit=1000,
            load_input=False,
            load_output=False,
        )
        if old:
            self._client.delete_workflows([entry.workflow_id for entry in old])
