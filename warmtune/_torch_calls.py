"""Launches a library on PyTorch's tensors in a few microseconds, once their shapes and types are known to be right.

TVM's bindings take a tensor as it is, and launch on the current stream of its device.
"""

from collections.abc import Iterable, Sequence
from itertools import starmap
from typing import Any, NamedTuple

import torch
from torch._C._dynamo.guards import _empty_strided_cpu, _empty_strided_cuda
from torch.autograd import forward_ad

from warmtune._calls import Caller

PLAIN_TYPES = (torch.Tensor, torch.nn.Parameter)
_MOST_PLANS = 4096


class _Plan(NamedTuple):
    outputs: list[tuple[tuple[int, ...], tuple[int, ...], Any]]
    """The shape, the strides and the type of each."""
    gpu: int | None
    folds: bool
    """Whether the rows of the matrices are spread over several axes."""


class Launcher:
    """Calls one library's `main`. Its tensors must be on the CPU or on the current GPU."""

    def __init__(self, caller: Caller) -> None:
        self._main = caller._main
        self._alignment = caller.signature.alignment
        self._workspace = (caller.signature.workspace.nbytes,), (1,), torch.uint8
        # Inductor's code allocates with these, which pass the dispatcher by and take a quarter of the time.
        self.empty = _empty_strided_cpu if caller.places[0].kind == "cpu" else _empty_strided_cuda

    def launch(self, inputs: Iterable[Any], outputs: Iterable[Any]) -> None:
        """Write the outputs, which are new tensors. An input that the library cannot use in place is copied."""
        arguments = []
        for x in inputs:
            is_usable = x.is_contiguous() and not x.data_ptr() % self._alignment
            arguments.append(x if is_usable else x.clone(memory_format=torch.contiguous_format))
        self._main(*arguments, *outputs, self.empty(*self._workspace))


class RepeatedCalls:
    """Makes a kernel's call quickly if an earlier one, which was checked in full, had tensors of the same kinds."""

    def __init__(self, caller: Caller, packed: Any) -> None:
        self._launcher, self._packed = Launcher(caller), packed
        signature = caller.signature
        arguments = [each for each in signature.main if each.role in ("input", "packed")]
        self._ranks = [len(each.shape) for each in arguments if each.role == "input"]
        self._packed_at = next((number for number, each in enumerate(arguments) if each.role == "packed"), None)
        self._can_repeat = self._packed_at is None or isinstance(packed, torch.Tensor)
        self._known: dict[tuple[Any, ...], _Plan] = {}

    def run(self, inputs: Sequence[Any]) -> list[Any] | None:
        """Give the outputs, or None if the call needs the full checks."""
        plan = self._known.get(_kinds_of(inputs))
        if plan is None or (plan.gpu is not None and plan.gpu != torch._C._cuda_getDevice()):
            return None
        outputs = list(starmap(self._launcher.empty, plan.outputs))
        if plan.folds:
            inputs = list(map(_as_rows, inputs))
        if (at := self._packed_at) is not None:
            inputs = (*inputs[:at], self._packed, *inputs[at:])
        self._launcher.launch(inputs, map(_as_rows, outputs) if plan.folds else outputs)
        return outputs

    def remember(self, inputs: Sequence[Any], outputs: Sequence[Any]) -> None:
        """Note a call that has passed the full checks."""
        if not self._can_repeat or not (kinds := _kinds_of(inputs)):
            return
        spare_axes = [x.ndim - rank for x, rank in zip(inputs, self._ranks, strict=True)]
        if min(spare_axes) >= 0:
            if len(self._known) >= _MOST_PLANS:
                self._known.clear()
            shapes = [(tuple(each.shape), each.stride(), each.dtype) for each in outputs]
            self._known[kinds] = _Plan(shapes, inputs[0].device.index, any(spare_axes))


def _kinds_of(inputs: Sequence[Any]) -> tuple[Any, ...]:
    """Give all that the checks of a call depend on, or nothing unless the inputs are ordinary tensors."""
    kinds: list[Any] = []
    if forward_ad._current_level >= 0:
        return ()
    for x in inputs:
        if type(x) not in PLAIN_TYPES or (x.requires_grad and torch.is_grad_enabled()) or x.is_neg():
            return ()
        kinds += (x.shape, x.dtype, x.device)
    return tuple(kinds)


def _as_rows(x: Any) -> Any:
    return x.flatten(0, -2) if x.ndim > 2 else x
