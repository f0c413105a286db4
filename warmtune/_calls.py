"""Calls into a library: the arguments are checked, and copied where they break the calling convention."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple

from tuner.ops import parse_workload
from warmtune import _host
from warmtune._arrays import ALIGNMENT, NumPy, Place, library_of, overlap
from warmtune._records import Schedule
from warmtune._runtime.signature import Tensor


class Argument(NamedTuple):
    array: Any
    address: int
    tensor: Tensor


class Caller:
    def __init__(self, schedule: Schedule, library: Path) -> None:
        able = _host.able_to_run(schedule)
        workload = parse_workload(dict(schedule.workload))
        self.label = workload.label
        *self._inputs, self._out = workload.tensors
        self._places = [Place(local.device.kind, local.ordinal) for local in able]
        self._workspace = Tensor("workspace", (schedule.workspace_bytes,), "uint8")
        self._packed = Tensor("weights", (schedule.packed_bytes,), "uint8")
        module = _host.load(library, able[0])
        self._main = module["main"]
        self._prepare = module["prepare"] if schedule.packed_bytes else None
        self._captured: list[Argument] = []

    def pack(self, weights: Any) -> Any:
        if self._prepare is None:
            raise ValueError(f'{self.label}: only a workload with "constant_weights": true has weights to bind')
        library, place = self._check([weights], self._inputs[1:2])
        with library.on_current_stream(place):
            return self._pack(library, place, _staged(library, weights, self._inputs[1])).array

    def call(self, arrays: Sequence[Any], out: Any, packed: Any) -> Any:
        wanted = self._inputs if packed is None else [self._inputs[0], *self._inputs[2:]]
        if len(arrays) != len(wanted):
            names = ", ".join(tensor.name for tensor in wanted)
            raise TypeError(f"{self.label} takes the arrays ({names}), but was given {len(arrays)}")
        if packed is not None:
            arrays, wanted = [arrays[0], packed, *arrays[1:]], [wanted[0], self._packed, *wanted[1:]]
        library, place = self._check(*((arrays, wanted) if out is None else ([*arrays, out], [*wanted, self._out])))
        with library.on_current_stream(place):
            inputs = [_staged(library, array, tensor) for array, tensor in zip(arrays, wanted, strict=True)]
            if self._prepare is not None and packed is None:
                inputs[1] = self._pack(library, place, inputs[1])
            result = self._result(library, out, inputs)
            self._launch(self._main, library, place, [*inputs, result, _fresh(library, self._workspace, arrays[0])])
            if out is None or out is result.array:
                return result.array
            out[...] = result.array
            return out

    def _check(self, arrays: Sequence[Any], tensors: Sequence[Tensor]) -> tuple[NumPy, Place]:
        first = library_of(arrays[0])
        place = first.place(arrays[0]) if first else None
        for array, tensor in zip(arrays, tensors, strict=True):
            library, about = library_of(array), f"{self.label}: {tensor.name}"
            if first is None or library is None:
                raise TypeError(f"{about} must be a PyTorch, CuPy or NumPy array, not {type(array).__name__}")
            if library is not first:
                raise TypeError(f"{about} is from {library.name}, but {tensors[0].name} is from {first.name}")
            if (here := library.place(array)) not in self._places:
                raise ValueError(f"{about} is on {here}, but the kernel runs on {' or '.join(map(str, self._places))}")
            if here != place:
                raise ValueError(f"{about} is on {here}, but {tensors[0].name} is on {place}")
            if (dtype := library.dtype(array)) != tensor.dtype:
                raise TypeError(f"{about} must be {tensor.dtype}, not {dtype}")
            if tuple(array.shape) != tensor.shape:
                raise ValueError(f"{about} must have the shape {list(tensor.shape)}, not {list(array.shape)}")
            if objection := library.objection(array, written=tensor is self._out):
                raise ValueError(f"{about} {objection}")
        assert first is not None and place is not None
        return first, place

    def _pack(self, library: NumPy, place: Place, weights: Argument) -> Argument:
        packed = _fresh(library, self._packed, weights.array)
        self._launch(self._prepare, library, place, [weights, packed])
        return packed

    def _result(self, library: NumPy, out: Any, inputs: Sequence[Argument]) -> Argument:
        """Where the kernel writes: `out` itself, if the convention allows."""
        usable = None if out is None else _as_it_is(library, out, self._out)
        if usable and not any(overlap(usable.address, self._out, each.address, each.tensor) for each in inputs):
            return usable
        return _fresh(library, self._out, inputs[0].array)

    def _launch(self, function: Any, library: NumPy, place: Place, arguments: Sequence[Argument]) -> None:
        function(*[library.export(*argument, place) for argument in arguments])
        if library.reuses_captured_memory():
            self._captured += arguments


def _as_it_is(library: NumPy, array: Any, tensor: Tensor) -> Argument | None:
    address = library.address(array)
    return None if address is None or address % ALIGNMENT else Argument(array, address, tensor)


def _fresh(library: NumPy, tensor: Tensor, like: Any) -> Argument:
    """From the caller's own allocator, which knows the stream. So threads and streams never share a workspace."""
    argument = _as_it_is(library, library.empty(tensor, like), tensor)
    if argument is None:
        raise MemoryError(f"{library.name}'s allocator gave memory that is not {ALIGNMENT}-byte aligned")
    return argument


def _staged(library: NumPy, array: Any, tensor: Tensor) -> Argument:
    if (argument := _as_it_is(library, array, tensor)) is None:
        argument = _fresh(library, tensor, array)
        argument.array[...] = array
    return argument
