"""One way of running a workload through PyTorch."""

from collections.abc import Callable
from typing import Any, NamedTuple

Tensors = dict[str, Any]


class Route(NamedTuple):
    name: str
    bind: Callable[[Tensors], Callable[[], Any]]
    """Does what is not timed, such as a change of layout, and gives the function that is."""
    unfused: tuple[str, ...]
    """The epilogue's steps that are kernels of their own."""
