"""The identity and properties of a GPU or CPU. Two devices with one id are interchangeable."""

import re
from dataclasses import dataclass
from typing import Literal


@dataclass(frozen=True)
class Device:
    kind: Literal["cuda", "cpu"]
    model: str
    arch: str
    """`sm_90` and the like; on a CPU, the widest vector set: `avx512`, `avx2`, `neon` or `sse`."""
    cores: int
    """Multiprocessors of a GPU, or the threads that a CPU kernel uses."""
    toolchain: str
    """The compilers' versions. It is no part of the id, but a record under another toolchain is only a seed."""
    memory_bytes: int
    cache_bytes: int
    """The last-level cache."""
    shared_bytes: int
    """The most shared memory that a block can have; on a CPU, one core's L2."""
    peak_gbps: float
    peak_float32_tflops: float
    peak_half_tflops: float
    """Nominal ceilings for the roofline; 0 where unknown."""

    @property
    def id(self) -> str:
        return re.sub(r"[^a-z0-9]+", "-", f"{self.kind} {self.model} {self.arch} x{self.cores}".lower())

    @property
    def sm(self) -> int:
        """The compute capability, as 90 for 9.0; 0 on a CPU."""
        return int(self.arch.removeprefix("sm_")) if self.kind == "cuda" else 0
