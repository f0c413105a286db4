"""What the GPU's management library says about its state. Where it is absent or silent, the canary stands alone."""

import contextlib
import time
from typing import Any

_ASK_EVERY_S = 0.5
_SLOWDOWNS = 0x08 | 0x20 | 0x40 | 0x80
"""Heat and power brakes. The ordinary power cap is left out: any large product meets it, in service too."""


class Watch:
    def __init__(self, bus_id: str) -> None:
        self._handle: Any = None
        self._asked_s = 0.0
        self._throttled = False
        with contextlib.suppress(Exception):
            import pynvml

            pynvml.nvmlInit()
            self._nvml, self._handle = pynvml, pynvml.nvmlDeviceGetHandleByPciBusId(bus_id)

    def throttled(self) -> bool:
        if self._handle is not None and time.monotonic() - self._asked_s > _ASK_EVERY_S:
            self._asked_s = time.monotonic()
            with contextlib.suppress(self._nvml.NVMLError):
                self._throttled = bool(self._nvml.nvmlDeviceGetCurrentClocksThrottleReasons(self._handle) & _SLOWDOWNS)
        return self._throttled
