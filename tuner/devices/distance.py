"""How far apart two devices are, for a search that wants to start from the nearest."""

import math

from warmtune._runtime.device import Device


def device_distance(a: Device, b: Device) -> float:
    """What is added to the distance between workloads when their devices differ."""
    if a.kind != b.kind:
        return math.inf
    return (
        0.25 * (a.toolchain != b.toolchain)
        + 0.5 * (a.id != b.id)
        + 2.0 * (a.arch != b.arch)
        + 0.5 * abs(math.log2(a.cores / b.cores))
    )
