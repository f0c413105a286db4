"""How fast a kernel runs, against what its device could do."""

from dataclasses import dataclass

from service.http.dashboard.formats import quantity
from tuner.devices.roofline import floor_us, peak_tflops
from tuner.ops import Ranged, Workload
from warmtune._runtime.device import Device

_MEMORY_BOUND_INTENSITY = 2.0
"""Where a device's peaks are unknown, a workload with fewer FLOPs a byte than this is taken to be bound by memory."""


@dataclass(frozen=True)
class Speed:
    """A kernel's latency, and the rates that follow from it."""

    workload: Workload
    device: Device
    latency_us: float

    @property
    def tflops(self) -> float:
        """The rate of the direct algorithm's arithmetic, so Winograd and FFT kernels can pass the ceiling."""
        return self.workload.flops / self.latency_us / 1e6

    @property
    def gbps(self) -> float:
        """The memory traffic, if the kernel moves each byte that it needs once."""
        return self.workload.moved_bytes / self.latency_us / 1e3

    @property
    def intensity(self) -> float:
        return self.workload.flops / self.workload.moved_bytes

    @property
    def peak_tflops(self) -> float:
        return peak_tflops(self.device, self.workload)

    @property
    def memory_bound(self) -> bool:
        if not (self.device.peak_gbps and self.peak_tflops):
            return self.intensity < _MEMORY_BOUND_INTENSITY
        return self.intensity * self.device.peak_gbps < self.peak_tflops * 1e3

    @property
    def share(self) -> float | None:
        """The share of the ceiling that bounds the kernel, if that ceiling is known."""
        peak = self.device.peak_gbps if self.memory_bound else self.peak_tflops
        return floor_us(self.device, self.workload) / self.latency_us if peak else None

    @property
    def arithmetic(self) -> str:
        unit = "OP/s" if self.workload.dtype.startswith("int") else "FLOP/s"
        return quantity(self.tflops, f"T{unit}") if self.tflops >= 1 else quantity(self.tflops * 1e3, f"G{unit}")

    @property
    def traffic(self) -> str:
        return quantity(self.gbps, "GB/s")

    @property
    def rate(self) -> str:
        return self.traffic if self.memory_bound else self.arithmetic


def speed(workload: Workload, device: Device, latency_us: float | None) -> Speed | None:
    """A range has none, since its latency is a mean over many sizes."""
    return Speed(workload, device, latency_us) if latency_us and not isinstance(workload, Ranged) else None
