"""One way of running a workload through PyTorch."""

import functools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch.nn import functional

_ACTIVATIONS = {
    "relu": torch.relu_,
    "relu6": functools.partial(functional.relu6, inplace=True),
    "gelu": functional.gelu,
    "silu": functools.partial(functional.silu, inplace=True),
}

Tensors = dict[str, Any]


class Route(NamedTuple):
    name: str
    bind: Callable[[Tensors], Callable[[], Any]]
    """Does what is not timed, such as a change of layout, and gives the function that is."""
    unfused: tuple[str, ...]
    """The epilogue's steps that are kernels of their own."""


def finish(out: Any, steps: Sequence[str], t: Tensors) -> Any:
    """Apply the steps of an epilogue that a route has not fused."""
    for step in steps:
        out = out.add_(t[step]) if step in t else _ACTIVATIONS[step](out)
    return out
