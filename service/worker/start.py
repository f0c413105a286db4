"""The start of a worker process. It opens its tuner first, and loads the service while the tuner's processes start."""

import contextlib
import json
import os
import sys
from collections.abc import Callable
from typing import TYPE_CHECKING, Any, NoReturn

from service.logs import configure_logs
from service.problems import ProblemError
from service.settings import Settings, load_settings
from warmtune._runtime.detect import LocalDevice
from warmtune._runtime.device import Device

if TYPE_CHECKING:
    from service.worker.job import Tuning

OpenTuner = Callable[[LocalDevice, Settings], "Tuning"]


def main(open_tuner: OpenTuner) -> NoReturn:
    """Serve the device that the first line of standard input describes, under the id that the second line gives."""
    assignment = _read_line()
    local = LocalDevice(Device(**assignment["device"]), assignment["ordinal"])

    def start_tuner() -> "Tuning":
        tuner = open_tuner(local, settings)
        tuner.__enter__()
        return tuner

    try:
        settings, started = load_settings(), None
        configure_logs(settings)
        with contextlib.suppress(OSError):  # The worker tries again, and reports the cause.
            started = start_tuner() if assignment["warm"] else None

        from service.context import open_service
        from service.worker.process import Worker

        worker_id = _read_line()["id"]  # By now the store has been migrated.
        worker = Worker(open_service(settings), worker_id, local, start_tuner, started)
    except ProblemError as problem:
        sys.exit(f"warmtune: {problem.detail}")
    worker.run(warm=assignment["warm"])


def _read_line() -> Any:
    return json.loads(sys.stdin.readline() or os._exit(0))
