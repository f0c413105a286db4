"""The identity and properties of a GPU or CPU. Two devices with one id are interchangeable."""

import functools
import re
from dataclasses import dataclass
from typing import Literal


@dataclass(frozen=True)
class Device:
    """A model of GPU or CPU, with the limits that kernels are planned for."""

    kind: Literal["cuda", "cpu"]
    model: str
    arch: str
    """A GPU's architecture, such as `sm_90`, or a CPU's widest vector set: `avx512`, `avx2`, `neon` or `sse`."""
    cores: int
    """The number of a GPU's multiprocessors, or of the threads that a CPU kernel uses."""
    toolchain: str
    """The compilers' versions. It is no part of the id, but a record under another toolchain is only a seed."""
    memory_bytes: int
    cache_bytes: int
    """The size of the last-level cache."""
    shared_bytes: int
    """The most shared memory that a block can have; on a CPU, one core's L2."""
    peak_gbps: float
    peak_float32_tflops: float
    peak_half_tflops: float
    """The three peaks are the roofline's nominal ceilings. Each is 0 where it is unknown."""

    @property
    def id(self) -> str:
        return _slug(f"{self.kind} {self.model} {self.arch} x{self.cores}")

    @property
    def sm(self) -> int:
        """The compute capability, as 90 for 9.0; 0 on a CPU."""
        return int(self.arch.removeprefix("sm_")) if self.kind == "cuda" else 0


@functools.lru_cache(maxsize=256)
def _slug(name: str) -> str:
    return re.sub(r"[^a-z0-9]+", "-", name.lower())
