"""The fastest that a device could run a workload, from its nominal peaks."""

from tuner.ops import Workload
from warmtune._runtime.device import Device

_TENSOR_CORE_RATES = {"tf32": 0.5, "16-bit": 1, "8-bit": 2}
_HEADROOM = 3
"""A device may beat its nominal peak: its clock boosts, and a compiler drops arithmetic that was counted."""
_INT8_ON_A_CPU = 4


def peak_tflops(device: Device, workload: Workload) -> float:
    """The device's peak for the arithmetic that the workload's type allows."""
    if device.sm < 80 or workload.arithmetic == "float32":
        return device.peak_float32_tflops
    return device.peak_half_tflops * _TENSOR_CORE_RATES[workload.arithmetic]


def floor_us(device: Device, workload: Workload) -> float:
    """The longer of the times to move the workload's data once and to do the direct algorithm's arithmetic."""
    tflops = peak_tflops(device, workload)
    return max(
        workload.moved_bytes / (device.peak_gbps * 1e3) if device.peak_gbps else 0.0,
        workload.flops / (tflops * 1e6) if tflops else 0.0,
    )


def least_possible_us(device: Device, workload: Workload, executed_flops: float) -> float:
    """A latency that no true timing reaches, for a kernel whose algorithm may need less arithmetic than the direct."""
    tflops = peak_tflops(device, workload) * _HEADROOM
    if device.kind == "cpu" and workload.arithmetic == "8-bit":
        tflops *= _INT8_ON_A_CPU
    return min(workload.flops, executed_flops) / (tflops * 1e6) if tflops else 0.0
