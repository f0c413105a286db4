"""What the jobs on one device share: the compile pool, the binary cache and the measuring process."""

import errno
import itertools
import shutil
import tempfile
import threading
from concurrent.futures import Future
from pathlib import Path

from tuner.execution.compiling import cache
from tuner.execution.compiling.messages import Build, Order, OwnOrder, Setup
from tuner.execution.compiling.pool import CompilePool
from tuner.execution.compiling.shares import Shares
from tuner.execution.measuring.measurer import Measurer
from warmtune._runtime.detect import LocalDevice, usable_cores

FINALISTS = 3
_MOST_COMPILERS = 32
_ORDERS_PER_TRIM = 256
_ROOM_BYTES = 4 << 20
"""The free space that a disk must have. It is more than a compiler frees as it fails."""


def compile_cores(kind: str) -> int:
    """How many cores compile. Beside a GPU, one is kept for measuring, and on a large host one for the strategy."""
    cores = usable_cores()
    kept = 0 if kind == "cpu" else 2 if cores >= 8 else 1
    return min(max(cores - kept, 1), _MOST_COMPILERS)


class DevicePools:
    """The compile pool and measuring process that all jobs on one device share. They start in the background."""

    def __init__(self, local: LocalDevice, home: Path, compilers: int | None = None) -> None:
        self.binaries, locks, scratches = (home.resolve() / name for name in ("binaries", "locks", "scratch"))
        for folder in (self.binaries, locks, scratches):
            folder.mkdir(parents=True, exist_ok=True)
        self.scratch = Path(tempfile.mkdtemp(dir=scratches))
        cores, on_gpu = compilers or compile_cores(local.device.kind), local.device.kind == "cuda"
        self.cores = cores
        self.shares = Shares(cores, adaptive=on_gpu and not compilers)
        self.measurer = Measurer(local, locks)
        # The extra compilers are for finalists, which should not queue behind candidates.
        self.pool = CompilePool(Setup(local.device, self.scratch, locks), cores + FINALISTS * on_gpu)
        self._orders = itertools.count()
        self._local, self._locks = local, locks
        self._restarting = threading.Lock()
        self._closed = False

    def wait_ready(self) -> None:
        """Wait for the processes. One that failed to start earlier, perhaps for want of memory, is started again."""
        with self._restarting:
            if not self._closed:  # somebody may have cleared the caches since
                for folder in (self.binaries, self._locks, self.scratch):
                    folder.mkdir(parents=True, exist_ok=True)
            if self.measurer.closed and not self._closed:
                failed, self.measurer = self.measurer, Measurer(self._local, self._locks)
                self.measurer.busy_s = failed.busy_s
        self.pool.wait_ready()
        self.measurer.wait_ready()

    def compile(self, order: Order | OwnOrder, *, urgent: bool) -> Future[Build]:
        future = self.pool.submit(order, urgent=urgent)
        if next(self._orders) % _ORDERS_PER_TRIM == 0:
            future.add_done_callback(lambda _: cache.trim(self.binaries, cache.DEFAULT_CAP_BYTES))
        return future

    def lack_of_room(self) -> str | None:
        """Why nothing more can be written here, or None. It tries to write, since free space would not show a quota."""
        try:
            with tempfile.TemporaryFile(dir=self.scratch) as probe:
                probe.write(bytes(_ROOM_BYTES))
        except OSError as error:
            if error.errno in (errno.ENOSPC, errno.EDQUOT, errno.EFBIG):
                return f"there is no room to compile kernels in {self.binaries.parent}: {error.strerror}"
        return None

    def close(self) -> None:
        with self._restarting:
            self._closed = True
        self.measurer.close()
        self.pool.close()
        shutil.rmtree(self.scratch, ignore_errors=True)
