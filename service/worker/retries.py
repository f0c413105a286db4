"""Outlasting a database that is down, locked or full."""

import itertools
import time
from collections.abc import Callable
from contextlib import AbstractContextManager

import sqlalchemy as sa

from history_db.database import UNAVAILABLE, Answer, cause
from service.logs import log


def retry_transaction(
    transaction: Callable[[], AbstractContextManager[sa.Connection]], action: Callable[[sa.Connection], Answer]
) -> Answer:
    """Run the action in a transaction, as often as it takes. A lost reply can repeat an action that had committed."""

    def attempt() -> Answer:
        with transaction() as connection:
            return action(connection)

    return retry_db(attempt)


def retry_db(attempt: Callable[[], Answer]) -> Answer:
    """Try until the database answers."""
    for failures in itertools.count():
        try:
            return attempt()
        except UNAVAILABLE as error:
            if not failures:
                log.warning("waiting for the database: %s", cause(error))
            time.sleep(min(0.1 * (failures + 1), 2.0))
    raise AssertionError
