"""Captures kernel launches once, and then replays them with one call."""

import weakref
from collections.abc import Callable
from typing import Any

import tvm_ffi
from cuda.bindings import driver

from warmtune._runtime.buffers import synchronize


class CudaGraph:
    """The kernels that `launch` queues, as a CUDA graph. It must have run before, so that its kernels are loaded."""

    def __init__(self, launch: Callable[[], object], device: Any) -> None:
        self._launch, self._device = launch, device
        synchronize(device)  # the driver's calls below need the context that this makes current
        stream = _call(driver.cuStreamCreate, int(driver.CUstream_flags.CU_STREAM_NON_BLOCKING))
        try:
            _call(driver.cuStreamBeginCapture, stream, driver.CUstreamCaptureMode.CU_STREAM_CAPTURE_MODE_RELAXED)
            try:
                self._launch_on(int(stream))
            finally:
                graph = _call(driver.cuStreamEndCapture, stream)
        finally:
            driver.cuStreamDestroy(stream)
        self._executable = _call(driver.cuGraphInstantiate, graph, 0)
        driver.cuGraphDestroy(graph)
        weakref.finalize(self, driver.cuGraphExecDestroy, self._executable)

    def __call__(self, stream: int = 0) -> None:
        # A graph cannot be launched into another that is being captured, but its kernels can.
        active = driver.CUstreamCaptureStatus.CU_STREAM_CAPTURE_STATUS_ACTIVE
        if stream and _call(driver.cuStreamIsCapturing, driver.CUstream(stream)) == active:
            self._launch_on(stream)
        else:
            _call(driver.cuGraphLaunch, self._executable, driver.CUstream(stream))

    def _launch_on(self, stream: int) -> None:
        with tvm_ffi.use_raw_stream(self._device, stream):
            self._launch()


def _call(function: Any, *arguments: Any) -> Any:
    status, *values = function(*arguments)
    if status != driver.CUresult.CUDA_SUCCESS:
        raise RuntimeError(f"{function.__name__} failed with {status.name}")
    return values[0] if values else None
