"""Opens what the API, a worker and a command each need: the settings, the store, its queue and its index."""

import logging
import threading
from dataclasses import dataclass, field

import sqlalchemy as sa

from history_db.database import Database, StoreError, cause
from history_db.migrate import migrate
from history_db.search.nearest import NearestIndex
from service.jobs.misses import MissCounter
from service.jobs.queue import Queue
from service.problems import ProblemError
from service.settings import Settings, prepare_home


@dataclass(frozen=True)
class Service:
    """One process's handles on the store."""

    settings: Settings
    database: Database
    queue: Queue
    misses: MissCounter
    index: NearestIndex = field(default_factory=NearestIndex)
    stopping: threading.Event = field(default_factory=threading.Event)
    """It is set when the process is shutting down. Event streams then end cleanly, and no new search begins."""


def store_url(settings: Settings) -> str | sa.URL:
    return settings.database_url or sa.URL.create("sqlite", database=str(settings.home / "history.sqlite"))


def open_service(settings: Settings) -> Service:
    """Open the store and bring it up to date. A failure is raised as a one-line `ProblemError`."""
    if settings.database_url is None:
        prepare_home(settings)
    if not logging.getLogger("dbos").level:
        logging.getLogger("dbos").setLevel(logging.ERROR)
    try:
        database = Database(store_url(settings))
        try:
            migrate(database)
            return Service(settings, database, Queue(database), MissCounter(database))
        except sa.exc.DBAPIError as error:
            raise StoreError(f"cannot use the database {database.name}: {cause(error)}") from None
    except StoreError as error:
        raise ProblemError(503, str(error)) from None
