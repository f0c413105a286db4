"""Calls a kernel's library by its signature. Arrays are checked, and copied if the library cannot use them."""

import dataclasses
import functools
import hashlib
import math
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from warmtune import _host
from warmtune._arrays import CPU, NUMPY, ArrayLibrary, Place, library_of
from warmtune._errors import WarmtuneError
from warmtune._records import Schedule
from warmtune._runtime.dtypes import DTYPES
from warmtune._runtime.signature import Argument, Signature, SizeRange
from warmtune._workload import Workload

Shape = tuple[int, ...]


class Operand(NamedTuple):
    """An array that the library can use in place: it is contiguous and aligned."""

    library: ArrayLibrary
    array: Any
    address: int
    argument: Argument

    def overlaps(self, other: "Operand") -> bool:
        end, other_end = self.address + self.argument.nbytes, other.address + other.argument.nbytes
        return self.address < other_end and other.address < end


class Call(NamedTuple):
    """What the arrays of one call have in common."""

    library: ArrayLibrary
    place: Place
    leading_axes: Shape | None = None
    """The first input's axes that fold into the workload's rows, if it has more than one.

    It is empty where the arrays of a batched matmul lack the batch's axis, as they do for a batch of 1.
    """
    arguments: Mapping[str, Argument] | None = None
    """For a range, the arguments of `main` by name, with the shapes that they have in this call."""

    def sized(self, argument: Argument) -> Argument:
        return argument if self.arguments is None else self.arguments.get(argument.name, argument)


class Caller:
    """One loaded library. A kernel shares it with all the kernels that are bound from it."""

    def __init__(self, schedule: Schedule, path: Path) -> None:
        able = _host.able_to_run(schedule)
        workload = Workload(schedule.workload)
        self.schedule, self.path, self.label = schedule, path, workload.label
        self.signature = signature = _signature_of(schedule)
        self.places = [Place(local.device.kind, local.ordinal) for local in able]
        self.content, module = _host.load(path, able[0])
        self.digest = hashlib.sha256(self.content + repr(signature).encode()).hexdigest()[:32]
        self.outputs = signature.outputs
        self._main = module["main"]
        self._prepare = module["prepare"] if signature.prepare else None
        self._all_inputs = tuple(signature[name] for name in signature.inputs)
        self._varying_inputs = tuple(each for each in self._all_inputs if each not in signature.constants)
        self._folding = _folding_arguments(signature) if workload.has_independent_rows else ()
        self._captured: list[Operand] = []
        batches = [each for each in signature.ranges if each.name == "batch" and workload.fields["op"] == "matmul"]
        self._batched = [axis.argument for each in batches for axis in each.axes]
        self._ranks = {each.name: len(each.shape) for each in signature.main}
        self._known_arguments_at = functools.lru_cache(maxsize=1024)(self._arguments_at)

    def pack(self, weights: Sequence[Any]) -> Any:
        """Run `prepare` on the constant inputs, and give the packed array."""
        call = self.check_weights(weights)
        with call.library.on_current_stream(call.place):
            pairs = zip(weights, self.signature.constants, strict=True)
            return self._pack(call, [self._stage(call, array, argument) for array, argument in pairs]).array

    def run(self, inputs: Sequence[Any], out: Any, packed: Any) -> list[Any]:
        """Run `main`, and give its outputs. Without `packed`, the inputs include the constant ones."""
        outs = self.split_out(out)
        call = self.check(inputs, outs, packed)
        signature, expected = self.signature, self._all_inputs if packed is None else self._varying_inputs
        with call.library.on_current_stream(call.place):
            operands = {each.name: self._stage(call, array, each) for array, each in zip(inputs, expected, strict=True)}
            if (argument := signature.packed) is not None and packed is None:
                operands[argument.name] = self._pack(call, [operands[each.name] for each in signature.constants])
            elif argument is not None:
                operands[argument.name] = self._stage(Call(library_of(packed) or NUMPY, call.place), packed, argument)
            results = self._destinations(call, outs, list(operands.values()))
            for operand in (*results, self._allocate(call, signature.workspace)):
                operands[operand.argument.name] = operand
            self._launch(self._main, call, [operands[each.name] for each in signature.main])
            return [self._deliver(call, result, given) for result, given in zip(results, outs, strict=True)]

    def split_out(self, out: Any) -> Sequence[Any]:
        """Give the caller's array, or None, for each output."""
        if out is None:
            return (None,) * len(self.outputs)
        outs = out if isinstance(out, tuple) else (out,)
        if len(outs) != len(self.outputs):
            raise TypeError(f"{self.label}: out must be a tuple of the arrays ({_names(self.outputs)})")
        return outs

    def check_weights(self, weights: Sequence[Any]) -> Call:
        """Raise an error that names the array, unless these are the constant inputs."""
        constants = self.signature.constants
        if not constants:
            raise ValueError(f'{self.label}: only a workload with "constant_weights": true has weights to bind')
        if len(weights) != len(constants):
            raise TypeError(f"{self.label} binds the arrays ({_names(constants)}), but was given {len(weights)}")
        return self._check_arrays(list(zip(weights, constants, strict=True)))

    def check(self, inputs: Sequence[Any], outs: Sequence[Any], packed: Any) -> Call:
        """Raise an error that names the array, unless `main` can run on these."""
        expected = self._all_inputs if packed is None else self._varying_inputs
        if len(inputs) != len(expected):
            raise TypeError(f"{self.label} takes the arrays ({_names(expected)}), but was given {len(inputs)}")
        pairs = list(zip(inputs, expected, strict=True))
        pairs += [(array, each) for array, each in zip(outs, self.outputs, strict=True) if array is not None]
        if packed is None:
            return self._check_arrays(pairs)
        call = self._check_arrays(pairs or [(packed, self.signature.prepare[-1])])
        if (place := (library_of(packed) or NUMPY).place(packed)) != call.place:
            raise ValueError(f"{self.label}: the weights are on {place}, but {pairs[0][1].name} is on {call.place}")
        return call

    def shape_in(self, call: Call, argument: Argument) -> Shape:
        """Give the shape that an argument has for the caller, who may spread its rows over several axes."""
        shape = argument.shape if argument.any_count else call.sized(argument).shape
        if call.leading_axes is not None and argument.name in (*self._folding, *self._batched):
            return (*call.leading_axes, *shape[1:])
        return shape

    def _check_arrays(self, pairs: Sequence[tuple[Any, Argument]]) -> Call:
        if not pairs:
            if CPU not in self.places:
                raise TypeError(f"{self.label} has no inputs, so it needs `out` to tell which library's arrays to give")
            return Call(NUMPY, CPU)
        call, first = None, pairs[0][1]
        for array, argument in pairs:
            if (library := library_of(array)) is None:
                fault = f"must be a PyTorch, CuPy or NumPy array, not {type(array).__name__}"
                raise TypeError(self._about(argument, fault))
            place = library.place(array)
            call = call or self._start_call(library, place, pairs)
            if library is not call.library:
                fault = f"is from {library.name}, but {first.name} is from {call.library.name}"
                raise TypeError(self._about(argument, fault))
            if place not in self.places:
                fault = f"is on {place}, but the kernel runs on {' or '.join(map(str, self.places))}"
                raise ValueError(self._about(argument, fault))
            if place != call.place:
                raise ValueError(self._about(argument, f"is on {place}, but {first.name} is on {call.place}"))
            if array.dtype != library.dtype(argument.dtype):
                fault = f"must be {argument.dtype}, not {str(array.dtype).removeprefix('torch.')}"
                raise TypeError(self._about(argument, fault))
            if array.shape != (shape := self.shape_in(call, _sized_like(call.sized(argument), array))):
                wanted = ", ".join(map(str, ("any", *shape[1:]) if argument.any_count else shape))
                raise ValueError(self._about(argument, f"must have the shape [{wanted}], not {list(array.shape)}"))
            if objection := library.objection(array, written=argument.role == "output"):
                raise ValueError(self._about(argument, objection))
        assert call is not None
        return call

    def _start_call(self, library: ArrayLibrary, place: Place, pairs: Sequence[tuple[Any, Argument]]) -> Call:
        """Describe a call by its first array and, for a range, by the arrays that tell the sizes."""
        array, argument = pairs[0]
        if not self.signature.ranges or argument.role == "constant":
            return Call(library, place, self._leading_axes(array, argument))
        shapes = {each.name: tuple(getattr(given, "shape", ())) for given, each in pairs}
        leading_axes = None
        if array.ndim > 2 and argument.name in self._folding:
            leading_axes = shapes[argument.name][:-1]
            shapes[argument.name] = math.prod(leading_axes), array.shape[-1]
        elif array.ndim == 2 and self._batched:
            leading_axes, shapes = (), {name: (1, *shape) for name, shape in shapes.items()}
        sizes = tuple(self._size(each, shapes[each.axes[0].argument]) for each in self.signature.ranges)
        # While PyTorch traces, a size may be symbolic, and cannot be hashed.
        arguments_at = self._known_arguments_at if all(type(size) is int for size in sizes) else self._arguments_at
        return Call(library, place, leading_axes, arguments_at(sizes))

    def _size(self, ranged: SizeRange, shape: Shape) -> int:
        axis = ranged.axes[0]
        if len(shape) != (rank := self._ranks[axis.argument]):
            raise ValueError(f"{self.label}: {axis.argument} must have {rank} axes, not {len(shape)}")
        size = ranged.size_for(shape[axis.axis])
        if not ranged.min <= size <= ranged.max:
            fault = f"{ranged.name} is {size}, outside the range {ranged.min}..{ranged.max} that it was tuned for"
            raise ValueError(f"{self.label}: {fault}")
        return size

    def _arguments_at(self, sizes: Shape) -> dict[str, Argument]:
        return {argument.name: argument for argument in self.signature.at(sizes).main}

    def _leading_axes(self, array: Any, argument: Argument) -> Shape | None:
        if array.ndim > 2 and argument.name in self._folding and math.prod(array.shape[:-1]) == argument.shape[0]:
            return tuple(array.shape[:-1])
        return None

    def _about(self, argument: Argument, fault: str) -> str:
        return f"{self.label}: {argument.name} {fault}"

    def _pack(self, call: Call, constants: Sequence[Operand]) -> Operand:
        packed = self._allocate(call, self.signature.prepare[-1])
        self._launch(self._prepare, call, [*constants, packed])
        return packed

    def _destinations(self, call: Call, outs: Sequence[Any], inputs: Sequence[Operand]) -> list[Operand]:
        """Choose where the kernel writes: each array of `out` itself, unless it is unusable or is also an input."""
        chosen: list[Operand] = []
        for array, argument in zip(outs, map(call.sized, self.outputs), strict=True):
            operand = None if array is None else self._in_place(call, array, argument)
            if operand is None or any(map(operand.overlaps, inputs)):
                operand = self._allocate(call, argument)
            elif any(map(operand.overlaps, chosen)):
                raise ValueError(self._about(argument, "shares its memory with another output"))
            chosen.append(operand)
        return chosen

    def _deliver(self, call: Call, result: Operand, out: Any) -> Any:
        """Give one output to the caller, in `out` if there is one."""
        if out is not None and call.library.address(out) == result.address:
            call.library.mark_written(out)
            return out
        array = (
            result.array if call.leading_axes is None else result.array.reshape(self.shape_in(call, result.argument))
        )
        if out is None:
            return array
        out[...] = array
        return out

    def _launch(self, function: Any, call: Call, operands: Sequence[Operand]) -> None:
        function(*[library.export(array, address, each, call.place) for library, array, address, each in operands])
        if call.library.reuses_captured_memory():
            self._captured += operands

    def _in_place(self, call: Call, array: Any, argument: Argument) -> Operand | None:
        address = call.library.address(array)
        if address is None or address % self.signature.alignment:
            return None
        folded = array if call.leading_axes is None else array.reshape(argument.shape)
        return Operand(call.library, folded, address, argument)

    def _allocate(self, call: Call, argument: Argument) -> Operand:
        """Use the caller's own allocator, which knows the stream, so threads and streams never share a workspace."""
        alignment = self.signature.alignment
        array, address = call.library.empty(argument, call.place, alignment)
        if address % alignment:
            raise MemoryError(f"{call.library.name}'s allocator gave memory that is not {alignment}-byte aligned")
        return Operand(call.library, array, address, argument)

    def _stage(self, call: Call, array: Any, argument: Argument) -> Operand:
        """Give an input as it is if the library can use it, and otherwise a copy."""
        argument = _sized_like(call.sized(argument), array)
        if (operand := self._in_place(call, array, argument)) is None:
            operand = self._allocate(call, argument)
            operand.array.reshape(array.shape)[...] = array
        return operand


def _signature_of(schedule: Schedule) -> Signature:
    if schedule.signature is None:
        raise WarmtuneError(f"schedule {schedule.id} has no signature, so its library cannot be called")
    signature = Signature.from_json(schedule.signature)
    for argument in (*signature.main, *signature.prepare):
        if argument.dtype not in DTYPES:
            raise WarmtuneError(f"schedule {schedule.id} uses the type {argument.dtype}, which needs a newer warmtune")
    return signature


def _sized_like(argument: Argument, array: Any) -> Argument:
    """Give an argument whose first axis may have any size the size that this array has, which is at least 1."""
    if argument.any_count and array.ndim:
        return dataclasses.replace(argument, shape=(max(array.shape[0], 1), *argument.shape[1:]))
    return argument


def _folding_arguments(signature: Signature) -> tuple[str, ...]:
    """Name the matrices that have one row for each row of the first input."""
    first = signature[signature.inputs[0]]
    others = [each for each in signature.main if each.role == "output" or each.name == "residual"]
    if all(len(each.shape) == 2 and each.shape[0] == first.shape[0] for each in (first, *others)):
        return tuple(each.name for each in (first, *others))
    return ()


def _names(arguments: Sequence[Argument]) -> str:
    return ", ".join(argument.name for argument in arguments)
