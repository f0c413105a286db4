"""The CPU as measuring hardware. Its timings are with warm caches."""

import ctypes
import math
import mmap
import time
import zlib
from collections.abc import Iterator, Sequence
from contextlib import contextmanager

import numpy as np

from tuner.arrays import Array
from tuner.execution import locks
from tuner.execution.measuring.messages import Launch, Sampler
from tuner.ops import Workload
from warmtune._runtime.device import Device

_SAMPLE_S = 5e-4
"""Short kernels are repeated for this long, so that the cost of reading the clock does not count."""
_SCAN_ELEMENTS = 2**16


class Cpu:
    ordinal = 0
    lock_name = locks.CPU

    def __init__(self, device: Device) -> None:
        self.device = device
        self._mappings: dict[int, mmap.mmap] = {}
        self._canary = bytes(2**16)

    def copies(self, workload: Workload) -> int:
        return 1

    def allocate(self, nbytes: int) -> int:
        try:
            mapping = mmap.mmap(-1, nbytes, mmap.MAP_PRIVATE)
        except OSError:
            raise MemoryError(f"the host has no room for {nbytes:,} more bytes") from None
        address = ctypes.addressof(ctypes.c_char.from_buffer(mapping))
        self._mappings[address] = mapping
        return address

    def free(self, address: int) -> None:
        self._mappings.pop(address).close()

    def set(self, address: int, byte: int, nbytes: int) -> None:
        ctypes.memset(address, byte, nbytes)

    def copy(self, target: int, source: int, nbytes: int) -> None:
        ctypes.memmove(target, source, nbytes)

    def write(self, address: int, values: Array) -> None:
        ctypes.memmove(address, values.ctypes.data, values.nbytes)

    def read(self, address: int, nbytes: int) -> bytes:
        return ctypes.string_at(address, nbytes)

    def gather(self, address: int, item_bytes: int, indices: int, count: int) -> bytes:
        picks = _elements(indices, 4, count)
        return bytes(_elements(address, item_bytes, int(picks.max()) + 1)[picks].tobytes())

    def scan(self, address: int, item_bytes: int, count: int, mask: int, bits: int) -> tuple[int, int]:
        elements = _elements(address, item_bytes, count)
        pieces = (elements[start : start + _SCAN_ELEMENTS] for start in range(0, count, _SCAN_ELEMENTS))
        return sum(int(np.count_nonzero(piece & mask == bits)) for piece in pieces), zlib.crc32(elements.data)

    @contextmanager
    def sampler(self, launches: Sequence[Launch]) -> Iterator[Sampler]:
        (launch,) = launches
        repeats = 0

        def seconds(count: int) -> float:
            start = time.perf_counter()
            for _ in range(count):
                launch()
            return (time.perf_counter() - start) / count

        def sample(count: int) -> list[float]:
            nonlocal repeats
            if not repeats:
                # This run also wakes the threads and fills the caches, which matters only to a short kernel.
                first_s = seconds(1)
                repeats = math.ceil(_SAMPLE_S / (seconds(1) if first_s < _SAMPLE_S else first_s))
                if first_s > 40 * _SAMPLE_S:
                    return [1e6 * first_s, *sample(count - 1)]
            return [1e6 * seconds(repeats) for _ in range(count)]

        yield sample

    def warm_up(self) -> None:
        self.canary_us()

    def canary_us(self) -> float:
        times = []
        for _ in range(3):
            start = time.perf_counter()
            zlib.adler32(self._canary)
            times.append(time.perf_counter() - start)
        return 1e6 * min(times)

    def contended(self) -> bool:
        return False

    def healthy(self) -> bool:
        return True


def _elements(address: int, item_bytes: int, count: int) -> Array:
    memory = memoryview((ctypes.c_char * (item_bytes * count)).from_address(address))
    return np.frombuffer(memory, f"u{item_bytes}")
