"""A GPU as measuring hardware, through CUDA's driver API, in the primary context that TVM and PyTorch share.

Any callable that launches on `stream` can be timed by the tuner's own method:

    gpu = Gpu(local)
    launches = [partial(kernel, *fresh_tensors()) for _ in range(gpu.copies(workload))]
    gpu.latency_us(launches)
"""

import ctypes
import functools
import math
import statistics
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Any

import numpy as np
import tvm_ffi
from cuda.bindings import driver

from tuner.arrays import Array
from tuner.devices.roofline import floor_us
from tuner.execution.measuring.messages import Launch, Sampler
from tuner.execution.measuring.nvml import Watch
from tuner.execution.measuring.timing import Canary
from tuner.kernels.nvrtc import compile_cubin
from tuner.ops import Workload
from warmtune._runtime.detect import LocalDevice

_SAMPLE_US = 100.0
"""A graph holds enough launches to last this long at the roofline."""
_MOST_COPIES = 16
_THREADS = 256
_RESULT_BYTES = 2**22


class CudaError(RuntimeError):
    pass


class Gpu:
    """One GPU. Use it from the thread that made it, whose TVM kernels launch on `stream` from then on."""

    scatter = 1.2

    def __init__(self, local: LocalDevice) -> None:
        self.device, self.ordinal = local
        _call(driver.cuInit, 0)
        handle = _call(driver.cuDeviceGet, self.ordinal)
        _call(driver.cuCtxSetCurrent, _call(driver.cuDevicePrimaryCtxRetain, handle))
        bus_id = _call(driver.cuDeviceGetPCIBusId, 32, handle).split(b"\0")[0].decode()
        self.lock_name = f"cuda-{bus_id}".replace(":", "-")
        self._watch = Watch(bus_id)
        self._stream = _call(driver.cuStreamCreate, int(driver.CUstream_flags.CU_STREAM_NON_BLOCKING))
        self.stream = int(self._stream)
        tvm_ffi.use_raw_stream(tvm_ffi.device("cuda", self.ordinal), self.stream).__enter__()
        cubin, _ = compile_cubin(Path(__file__).with_name("checks.cu").read_text(), self.device.arch)
        module = _call(driver.cuModuleLoadData, np.frombuffer(cubin, np.uint8).ctypes.data)
        self._kernels = {
            name: _call(driver.cuModuleGetFunction, module, name.encode()) for name in ("gather", "scan", "flush")
        }
        self._results = self.allocate(_RESULT_BYTES)
        self._flush_bytes = 3 * self.device.cache_bytes
        self._zeros = self.allocate(self._flush_bytes)
        self._events: list[Any] = []
        self._canary = Canary()
        self._overhead_us: float | None = None

    def latency_us(self, launches: Sequence[Launch], samples: int = 21) -> float:
        """The median latency with a cold L2. Each launch has tensors of its own; none may synchronise."""
        if self._overhead_us is None:
            self.warm_up()
        _call(driver.cuCtxSynchronize)  # the tensors may have been made on another stream
        for launch in launches:
            launch()
        with self.sampler(launches) as sample:
            return statistics.median(sample(samples))

    def copies(self, workload: Workload) -> int:
        return min(math.ceil(_SAMPLE_US / max(floor_us(self.device, workload), 1.0)), _MOST_COPIES)

    @contextmanager
    def sampler(self, launches: Sequence[Launch]) -> Iterator[Sampler]:
        """A sample empties L2, then replays a graph of the launches, which must have run once before."""
        with self._graph(launches) as replay:
            overhead_us = self._overhead_us or 0.0
            yield lambda count: [max(us - overhead_us, us / 2) / len(launches) for us in self._time(replay, count)]

    def warm_up(self) -> None:
        """Raise the GPU's clocks, and measure what starting a graph adds, as the intercept of time against launches."""
        self.set(self._zeros, 0, self._flush_bytes)
        self._time(self._flush, 100)
        nothing = functools.partial(self._run, "flush", 1, self._zeros, 0)
        with ExitStack() as stack:
            graphs = [stack.enter_context(self._graph([nothing] * count)) for count in (2, 18)]
            few_us, many_us = (statistics.median(self._time(replay, 15)) for replay in graphs)
        self._overhead_us = max(few_us - (many_us - few_us) / 8, 0.0)

    def canary_us(self) -> float:
        """Time a fixed piece of work.

        With other processes on the GPU it runs for longer, to meet one of their time slices.
        """
        return statistics.fmean(self._time(self._flush, 6 if self._watch.state().company else 1))

    def contended(self) -> bool:
        return self._canary.is_slow(self.canary_us()) or self._watch.state().throttled

    def healthy(self) -> bool:
        """Whether the GPU can still be used. After a kernel's fault, every call in this process fails."""
        return bool(driver.cuCtxSynchronize()[0] == driver.CUresult.CUDA_SUCCESS)

    def allocate(self, nbytes: int) -> int:
        return int(_call(driver.cuMemAlloc, nbytes))

    def free(self, address: int) -> None:
        self._wait()
        _call(driver.cuMemFree, address)

    def set(self, address: int, byte: int, nbytes: int) -> None:
        _call(driver.cuMemsetD8Async, address, byte, nbytes, self._stream)

    def copy(self, target: int, source: int, nbytes: int) -> None:
        _call(driver.cuMemcpyDtoDAsync, target, source, nbytes, self._stream)

    def write(self, address: int, values: Array) -> None:
        _call(driver.cuMemcpyHtoDAsync, address, values.ctypes.data, values.nbytes, self._stream)
        self._wait()

    def read(self, address: int, nbytes: int) -> bytes:
        host = np.empty(nbytes, np.uint8)
        _call(driver.cuMemcpyDtoHAsync, host.ctypes.data, address, nbytes, self._stream)
        self._wait()
        return host.tobytes()

    def gather(self, address: int, item_bytes: int, indices: int, count: int) -> bytes:
        assert 8 * count <= _RESULT_BYTES
        self._run("gather", count, address, item_bytes, indices, count, self._results)
        return np.frombuffer(self.read(self._results, 8 * count), np.uint64).astype(f"u{item_bytes}").tobytes()

    def scan(self, address: int, item_bytes: int, count: int, mask: int, bits: int) -> tuple[int, int]:
        self.set(self._results, 0, 16)
        self._run("scan", count // 16, address, item_bytes, count, mask, bits, self._results)
        matches, checksum = np.frombuffer(self.read(self._results, 16), np.uint64)
        return int(matches), int(checksum)

    def _flush(self) -> None:
        self._run("flush", self._flush_bytes // 16, self._zeros, self._flush_bytes // 16)

    def _run(self, name: str, threads: int, *arguments: int) -> None:
        blocks = min(threads // _THREADS + 1, 8 * self.device.cores)
        parameters = (arguments, (ctypes.c_ulonglong,) * len(arguments))
        _call(driver.cuLaunchKernel, self._kernels[name], blocks, 1, 1, _THREADS, 1, 1, 0, self._stream, parameters, 0)

    def _wait(self) -> None:
        _call(driver.cuStreamSynchronize, self._stream)

    @contextmanager
    def _graph(self, launches: Sequence[Launch]) -> Iterator[Launch]:
        _call(driver.cuStreamBeginCapture, self._stream, driver.CUstreamCaptureMode.CU_STREAM_CAPTURE_MODE_RELAXED)
        try:
            for launch in launches:
                launch()
        except BaseException:
            if (ended := driver.cuStreamEndCapture(self._stream))[0] == driver.CUresult.CUDA_SUCCESS:
                driver.cuGraphDestroy(ended[1])
            raise
        graph = _call(driver.cuStreamEndCapture, self._stream)
        try:
            executable = _call(driver.cuGraphInstantiate, graph, 0)
        finally:
            driver.cuGraphDestroy(graph)
        try:
            _call(driver.cuGraphUpload, executable, self._stream)
            yield functools.partial(_call, driver.cuGraphLaunch, executable, self._stream)
        finally:
            driver.cuGraphExecDestroy(executable)

    def _time(self, launch: Launch, count: int) -> list[float]:
        """Time launches, each after a flush of L2.

        The flush also keeps the GPU busy while the host queues what follows, so no wait for the host is timed.
        """
        self._events += [_call(driver.cuEventCreate, 0) for _ in range(2 * count - len(self._events))]
        pairs = list(zip(self._events[: 2 * count : 2], self._events[1::2], strict=False))
        self._flush()
        for start, end in pairs:
            self._flush()
            _call(driver.cuEventRecord, start, self._stream)
            launch()
            _call(driver.cuEventRecord, end, self._stream)
        self._wait()
        return [1e3 * _call(driver.cuEventElapsedTime, start, end) for start, end in pairs]


def _call(function: Any, *arguments: Any) -> Any:
    status, *values = function(*arguments)
    if status == driver.CUresult.CUDA_ERROR_OUT_OF_MEMORY:
        raise MemoryError("the GPU is out of memory")
    if status != driver.CUresult.CUDA_SUCCESS:
        raise CudaError(f"{function.__name__} failed with {status.name}")
    return values[0] if values else None
