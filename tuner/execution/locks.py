"""Locks between processes. The system releases one when its holder dies."""

import fcntl
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

CPU = "cpu"
"""Compilers share this lock, and a CPU timing holds it alone."""


@contextmanager
def holding(folder: Path, name: str, *, shared: bool = False) -> Iterator[None]:
    """Hold a lock.

    Every process first waits at a turnstile, so that a stream of sharers cannot keep a sole holder out.
    """
    with (folder / f"{name}.lock").open("a") as lock:
        with (folder / f"{name}.turnstile").open("a") as turnstile:
            fcntl.flock(turnstile, fcntl.LOCK_EX)
            fcntl.flock(lock, fcntl.LOCK_SH if shared else fcntl.LOCK_EX)
        yield
