"""Finds the tensors among a kernel's arguments, and compares tensors of any type."""

from collections.abc import Mapping
from typing import Any

import torch

TOLERANCES = {torch.float64: 1e-9, torch.float32: 1e-4, torch.float16: 2**-7, torch.bfloat16: 2**-5}
"""The relative error that is allowed when the coarsest of a kernel's tensors has this type."""
_INTEGERS = {1: torch.int8, 2: torch.int16, 4: torch.int32, 8: torch.int64}
_CHUNK = 2**25


def find_tensors(named: Mapping[str, Any]) -> dict[str, Any]:
    """Give views that can be written without autograd's noticing. Descriptors and tuples are looked into."""
    found: dict[str, Any] = {}
    for name, value in named.items():
        if isinstance(value, tuple):
            found |= find_tensors({f"{name}[{place}]": item for place, item in enumerate(value)})
        elif isinstance(tensor := getattr(value, "base", value), torch.Tensor) and tensor.numel():
            # An axis that was expanded has one element in memory, and PyTorch refuses to write it several times.
            found[name] = tensor.data[tuple(slice(None if stride else 1) for stride in tensor.stride())]
    return found


def bits(tensor: Any) -> Any:
    """View a tensor as integers, for which a NaN equals itself and every operation exists."""
    return tensor.view(_INTEGERS[tensor.element_size()])


def default_tolerance(tensors: Mapping[str, Any]) -> float:
    """Give the tolerance of the coarsest floating-point type. Those of eight bits count as bfloat16."""
    dtypes = [tensor.dtype for tensor in tensors.values() if tensor.is_floating_point()]
    return max((TOLERANCES.get(dtype, TOLERANCES[torch.bfloat16]) for dtype in dtypes), default=0.0)


def typical_size(tensor: Any) -> float:
    """Give the mean size of the finite values that are not zero. It is 0 if there are none."""
    total, count = 0.0, 0
    for part in tensor.flatten().split(_CHUNK):
        sizes = _widened(part).abs().nan_to_num(0.0, 0.0)
        total, count = total + float(sizes.sum(dtype=torch.float64)), count + int(sizes.count_nonzero())
    return total / max(count, 1)


def count_errors(found: Any, expected: Any, rtol: float, atol: float) -> int:
    """Count the elements that are out of tolerance. Integers must be equal."""
    if not found.is_floating_point():
        return int((found != expected).count_nonzero())
    pairs = zip(found.flatten().split(_CHUNK), expected.flatten().split(_CHUNK), strict=True)
    close = (torch.isclose(_widened(one), _widened(other), rtol, atol, equal_nan=True) for one, other in pairs)
    return int(found.numel()) - sum(int(part.count_nonzero()) for part in close)


def fill_randomly(tensor: Any) -> Any:
    """Fill a tensor with normal values, without touching PyTorch's own random state."""
    generator = torch.Generator(tensor.device).manual_seed(tensor.data_ptr() % 2**31)
    return tensor.copy_(torch.randn(tensor.shape, generator=generator, device=tensor.device))


def _widened(tensor: Any) -> Any:
    return tensor if tensor.dtype == torch.float64 else tensor.float()
