"""What a device is, and what it can hold. Two devices with one id are interchangeable."""

import re
from dataclasses import dataclass
from typing import Literal

from tuner.workload import Workload

MAX_TENSOR_ELEMENTS = 2**31 - 2**20
"""Kernels index with 32 bits, and a ragged last tile computes indices a little past the end."""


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

    def peak_tflops(self, workload: Workload) -> float:
        if self.sm < 80:
            return self.peak_float32_tflops
        if workload.dtype == "float32":
            return self.peak_half_tflops / 2 if getattr(workload, "allow_tf32", False) else self.peak_float32_tflops
        return self.peak_half_tflops * (2 if workload.dtype == "int8" else 1)

    def floor_us(self, workload: Workload) -> float:
        """The roofline: the longer of moving what is needed once and doing the direct algorithm's arithmetic."""
        tflops = self.peak_tflops(workload)
        return max(
            workload.moved_bytes / (self.peak_gbps * 1e3) if self.peak_gbps else 0.0,
            workload.flops / (tflops * 1e6) if tflops else 0.0,
        )

    def refusal(self, workload: Workload) -> str | None:
        """Why the workload cannot be tuned here, or None if it can."""
        if workload.nbytes > self.memory_bytes:
            return f"its tensors need {workload.nbytes:,} bytes, and {self.id} has {self.memory_bytes:,}"
        for tensor in workload.tensors:
            if tensor.size > MAX_TENSOR_ELEMENTS:
                return f"tensor {tensor.name} has {tensor.size:,} elements; the limit is {MAX_TENSOR_ELEMENTS:,}"
        return None
