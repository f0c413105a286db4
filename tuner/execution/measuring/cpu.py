"""The CPU as measuring hardware. Its timings are with warm caches."""

import ctypes
import math
import mmap
import operator
import os
import time
import zlib
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path

import numpy as np

from tuner.arrays import Array
from tuner.execution import locks
from tuner.execution.measuring.messages import Launch, Sampler, Spoiled
from tuner.ops import Workload
from warmtune._runtime.device import Device

_SAMPLE_US = 500.0
"""Short kernels are repeated for this long, so that the cost of reading the clock does not count."""
_LONG_US = 20e3
_TRIES = 3
_MOST_WAITING = 0.05
"""A sample is spoiled if a thread waited for a core for more than this share of it."""
_SCAN_ELEMENTS = 2**16


class Cpu:
    ordinal = 0
    lock_name = locks.CPU
    scatter = 2.0

    def __init__(self, device: Device) -> None:
        self.device = device
        self._mappings: dict[int, mmap.mmap] = {}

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
        threads = list(Path("/proc/self/task").glob("*/schedstat"))
        least_us = math.inf

        def one() -> float:
            nonlocal least_us
            tries: list[float] = []
            while len(tries) < _TRIES and sum(tries) < _LONG_US:
                tries.append(_time(launch, max(math.ceil(_SAMPLE_US / least_us), 1), threads))
                least_us = min(least_us, tries[-1])
                if not isinstance(tries[-1], Spoiled):
                    return tries[-1]
                _change_core()
            return min(tries)

        def sample(count: int) -> list[float]:
            samples = []
            # The first run also wakes the threads and fills the caches, which matters only to a short kernel.
            if least_us == math.inf and (first_us := one()) > _LONG_US:
                samples.append(first_us)
            return samples + [one() for _ in range(count - len(samples))]

        yield sample

    def warm_up(self) -> None:
        """A CPU needs none: each sampler warms its own kernel."""

    def contended(self) -> bool:
        """On a CPU, each sample says so itself."""
        return False

    def healthy(self) -> bool:
        return True


def _time(launch: Launch, repeats: int, threads: Sequence[Path]) -> float:
    """One sample. `threads` has the file in which Linux counts each thread's waiting."""
    before_us = list(map(_waited_us, threads))
    start = time.perf_counter()
    for _ in range(repeats):
        launch()
    elapsed_us = 1e6 * (time.perf_counter() - start)
    waited_us = max(map(operator.sub, map(_waited_us, threads), before_us), default=0.0)
    return (Spoiled if waited_us > _MOST_WAITING * elapsed_us else float)(elapsed_us / repeats)


def _change_core() -> None:
    """Move this thread, since Linux can leave two threads that keep yielding on one core while another is idle."""
    allowed = os.sched_getaffinity(0)
    if others := allowed - {ctypes.CDLL(None).sched_getcpu()}:
        os.sched_setaffinity(0, others)
        os.sched_setaffinity(0, allowed)


def _waited_us(schedstat: Path) -> float:
    """How long the thread has been ready to run without a core, in all."""
    try:
        return int(schedstat.read_bytes().split()[1]) / 1e3
    except OSError:  # The thread has ended.
        return 0.0


def _elements(address: int, item_bytes: int, count: int) -> Array:
    memory = memoryview((ctypes.c_char * (item_bytes * count)).from_address(address))
    return np.frombuffer(memory, f"u{item_bytes}")
