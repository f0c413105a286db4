"""Signals for long-running commands. SIGTERM drains the workers; Ctrl-C, or a second SIGTERM, stops them now."""

import signal
import time
from collections.abc import Callable

from service.logs import log
from service.worker.supervisor import Supervisor


def run_until_signalled(supervisor: Supervisor, ready: Callable[[], None]) -> None:
    received: list[int] = []
    for number in (signal.SIGINT, signal.SIGTERM):
        signal.signal(number, lambda number, _: received.append(number))
    ready()
    while not received:
        time.sleep(0.05)
    if received == [signal.SIGTERM]:
        supervisor.drain()
        while supervisor.running and len(received) == 1:
            time.sleep(0.05)
    log.info("stopping; unfinished jobs stay queued, and go on from their stored trials")
