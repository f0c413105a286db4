"""Retries for a database that is down, locked or full. A worker waits for as long as the outage lasts."""

from collections.abc import Callable
from contextlib import AbstractContextManager

import sqlalchemy as sa
import tenacity

from history_db.database import UNAVAILABLE, Answer, cause
from service.logs import log


def retry_transaction(
    transaction: Callable[[], AbstractContextManager[sa.Connection]], action: Callable[[sa.Connection], Answer]
) -> Answer:
    """Run the action in a transaction until it succeeds.

    The action must be safe to repeat, because the reply to a commit can be lost.
    """

    def attempt() -> Answer:
        with transaction() as connection:
            return action(connection)

    return retry_db(attempt)


def _log_first_failure(state: tenacity.RetryCallState) -> None:
    if state.attempt_number == 1 and state.outcome and (error := state.outcome.exception()):
        log.warning("waiting for the database: %s", cause(error))


@tenacity.retry(
    retry=tenacity.retry_if_exception_type(UNAVAILABLE),
    wait=tenacity.wait_incrementing(start=0.1, increment=0.1, max=2.0),
    before_sleep=_log_first_failure,
)
def retry_db(attempt: Callable[[], Answer]) -> Answer:
    """Call `attempt` until the database answers it."""
    return attempt()
