"""The fastest that a device could run a workload, from its nominal peaks."""

from tuner.workload import Workload
from warmtune._runtime.device import Device


def peak_tflops(device: Device, workload: Workload) -> float:
    """The device's peak for the arithmetic that the workload's type allows."""
    if device.sm < 80:
        return device.peak_float32_tflops
    if workload.dtype == "float32":
        return device.peak_half_tflops / 2 if getattr(workload, "allow_tf32", False) else device.peak_float32_tflops
    return device.peak_half_tflops * (2 if workload.dtype == "int8" else 1)


def floor_us(device: Device, workload: Workload) -> float:
    """The longer of the times to move the workload's data once and to do the direct algorithm's arithmetic."""
    tflops = peak_tflops(device, workload)
    return max(
        workload.moved_bytes / (device.peak_gbps * 1e3) if device.peak_gbps else 0.0,
        workload.flops / (tflops * 1e6) if tflops else 0.0,
    )
