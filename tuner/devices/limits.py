"""Whether a device can hold a workload."""

from tuner.ops import Workload
from tuner.ops.lib.linear import Linear
from tuner.ops.lib.product import Product
from tuner.ops.lib.ranged import largest_point
from warmtune._runtime.device import Device

MAX_TENSOR_ELEMENTS = 2**31 - 2**20
"""Kernels index with 32 bits, and a ragged last tile computes indices a little past the end."""


def refusal(device: Device, workload: Workload) -> str | None:
    """Why the workload cannot be tuned on the device, or None if it can."""
    workload = largest_point(workload)
    if workload.nbytes > device.memory_bytes:
        return f"its tensors need {workload.nbytes:,} bytes, and {device.id} has {device.memory_bytes:,}"
    for tensor in workload.tensors:
        if tensor.size > MAX_TENSOR_ELEMENTS:
            return f"tensor {tensor.name} has {tensor.size:,} elements; the limit is {MAX_TENSOR_ELEMENTS:,}"
    if isinstance(workload, Product | Linear) and workload.gemm.k > workload.longest_sum:
        return f"each output sums {workload.gemm.k:,} terms; the limit for {workload.op} is {workload.longest_sum:,}"
    return None
