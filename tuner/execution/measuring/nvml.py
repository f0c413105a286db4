"""Asks NVML whether the GPU is throttled or shared.

Where NVML is absent or silent, the timer's canary is the only sign.
"""

import contextlib
import time
from typing import Any, NamedTuple

_ASK_EVERY_S = 0.5
_SLOWDOWNS = 0x08 | 0x20 | 0x40 | 0x80
"""NVML's flags for heat and power brakes.

The ordinary power cap is left out, since any large product meets it in service too.
"""
_OUR_PROCESSES = 2
"""The measuring process and its spare. Processes are counted, not named, since NVML's ids are not a container's."""


class State(NamedTuple):
    throttled: bool = False
    company: bool = False
    """Whether other processes hold the GPU, though they may be idle."""


class Watch:
    def __init__(self, bus_id: str) -> None:
        self._handle: Any = None
        self._asked_s = 0.0
        self._state = State()
        with contextlib.suppress(Exception):
            import pynvml

            pynvml.nvmlInit()
            self._nvml, self._handle = pynvml, pynvml.nvmlDeviceGetHandleByPciBusId(bus_id)

    def state(self) -> State:
        if self._handle is not None and time.monotonic() - self._asked_s > _ASK_EVERY_S:
            self._asked_s = time.monotonic()
            reasons, processes = 0, []
            # A MIG instance or a virtual GPU may answer one question and refuse the other.
            with contextlib.suppress(self._nvml.NVMLError):
                reasons = self._nvml.nvmlDeviceGetCurrentClocksThrottleReasons(self._handle)
            with contextlib.suppress(self._nvml.NVMLError):
                processes = self._nvml.nvmlDeviceGetComputeRunningProcesses(self._handle)
            self._state = State(bool(reasons & _SLOWDOWNS), len(processes) > _OUR_PROCESSES)
        return self._state
