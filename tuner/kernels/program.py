"""Writes low-level TIR from plain Python, so that kernels are ordinary functions which share pieces.

Python loops and conditions run while the kernel is written; `loop`, `unrolled` and `when` run in the kernel. This skips
TVMScript's parser and the scheduling passes, which together cost more than compiling the result.
"""

import math
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any

from tuner.kernels.tir import tirx, tvm
from warmtune._runtime.signature import ALIGNMENT

Expr = Any
"""A TIR expression, or a Python number in its place."""

_UNBOUNDED = 2**31 - 1
_HELD_AS_BITS = {"float16": "uint16", "bfloat16": "uint16", "float8_e4m3fn": "uint8"}


def const(value: Expr, dtype: str) -> Expr:
    """A Python number as a constant of this type; an expression as it is."""
    return tirx.const(value, dtype) if isinstance(value, int | float) else value


def dtype_of(value: Expr) -> str:
    return "int32" if isinstance(value, int) else "float32" if isinstance(value, float) else str(value.ty.dtype)


def cast(value: Expr, dtype: str) -> Expr:
    value = const(value, dtype)
    return value if dtype_of(value) == dtype else tirx.Cast(dtype, value)


def unsigned(value: Expr) -> Expr:
    """An int32's bits as uint32. The `| 0` hides its range from TVM, which fails on casting a negative bound."""
    return const(value, "uint32") if isinstance(value, int) else tirx.Cast("uint32", tirx.BitwiseOr(value, 0))


def every(*conditions: Expr) -> Expr:
    """The conjunction, without the terms that are already known to hold."""
    if any(condition is False for condition in conditions):
        return False
    open_terms = [condition for condition in conditions if condition is not True]
    return tirx.all(*open_terms) if open_terms else True


def select(condition: Expr, yes: Expr, no: Expr) -> Expr:
    """`yes if condition else no`. Both sides may be evaluated, so neither may read out of bounds."""
    if isinstance(condition, bool):
        return yes if condition else no
    dtype = dtype_of(no if isinstance(yes, int | float) else yes)
    return tirx.Select(tirx.convert(condition), const(yes, dtype), const(no, dtype))


def minimum(a: Expr, b: Expr) -> Expr:
    return min(a, b) if isinstance(a, int) and isinstance(b, int) else tirx.min(a, b)


def maximum(a: Expr, b: Expr) -> Expr:
    return max(a, b) if isinstance(a, int) and isinstance(b, int) else tirx.max(a, b)


def within(index: Expr, extent: Expr) -> Expr:
    """`0 <= index < extent`, in one comparison."""
    if isinstance(index, int) and isinstance(extent, int):
        return 0 <= index < extent
    return unsigned(index) < unsigned(extent)


class Array:
    """A flat run of elements: a tensor, a part of the workspace, or registers."""

    def __init__(self, program: "Program", buffer: Any, dtype: str) -> None:
        self._program = program
        self.buffer = buffer
        self.dtype = dtype

    def __getitem__(self, index: Expr) -> Expr:
        return tirx.BufferLoad(self.buffer, [index])

    def __setitem__(self, index: Expr, value: Expr) -> None:
        self._program.add(tirx.BufferStore(self.buffer, const(value, self.dtype), [index]))

    def address(self, index: Expr = 0) -> Expr:
        return tirx.address_of(self[index])

    def run(self, start: Expr, count: int) -> list[Expr]:
        return [self[start + offset] for offset in range(count)]


class Program:
    """The functions of one library while they are written: `main`, and `prepare` for constant weights."""

    def __init__(
        self, signatures: dict[str, dict[str, Any]], sizes: Sequence[Any], packed_offsets: Mapping[str, Expr], sm: int
    ) -> None:
        """`packed_offsets` says where each constant input lies in `packed`."""
        self.sm = sm
        """The GPU's compute capability, as in `Device.sm`."""
        self.attributes: dict[str, Any] = {}
        self._signatures = signatures
        self.packed_offsets = packed_offsets
        self._sizes = list(sizes)
        self._bodies: dict[str, list[Any]] = {name: [] for name in signatures}
        self._function = "main"
        self._open = [self._bodies["main"]]

    def has(self, name: str) -> bool:
        """Whether the current function has this argument."""
        return name in self._signatures[self._function]

    def element_count(self, name: str) -> Expr:
        """How many elements the caller's tensor has, in 64 bits."""
        return math.prod(cast(extent, "int64") for extent in self._signatures[self._function][name].shape)

    def tensor(self, name: str, dtype: str | None = None, byte_offset: Expr = 0) -> Array:
        """An argument's elements, as `dtype` if given. Half types come as their bits in uint16, and FP8 in uint8.

        In `main`, a constant input's name gives its place in `packed`. Call this outside any loop or launch.
        """
        if self.has(name):
            declared = parameter = self._signatures[self._function][name]
        else:
            declared, parameter = self._signatures["prepare"][name], self._signatures["main"]["packed"]
            byte_offset += self.packed_offsets[name]
        dtype = dtype or _HELD_AS_BITS.get(str(declared.dtype), str(declared.dtype))
        data = parameter.data
        if not (isinstance(byte_offset, int) and byte_offset == 0):
            data = tirx.handle_add_byte_offset(data, byte_offset)
        view = tirx.decl_buffer((_UNBOUNDED,), dtype, name, scope="global", data_alignment=ALIGNMENT, layout=None)
        self.add(tirx.DeclBuffer(view, data=tirx.reinterpret(tirx.buffer_data_pointer_type(view), data)))
        return Array(self, view, dtype)

    @contextmanager
    def preparing(self) -> Iterator[None]:
        """Write into `prepare`, whose tensors are the constant inputs and `packed`."""
        outer, self._open, self._function = self._open, [self._bodies["prepare"]], "prepare"
        yield
        self._open, self._function = outer, "main"

    def add(self, statement: Any) -> None:
        self._open[-1].append(statement)

    def do(self, call: Expr) -> None:
        self.add(tirx.Evaluate(call))

    def let(self, value: Expr, name: str = "t") -> Expr:
        """Compute a value here, once. Python numbers pass through, so that exact builds fold their sizes."""
        if isinstance(value, int | float):
            return value
        value = tirx.convert(value)
        variable = tirx.Var(name, value.ty)
        self.add(tirx.Bind(variable, value))
        return variable

    def opaque(self, value: Expr, name: str = "t") -> Expr:
        """Like `let`, but TVM does not look into the value. Its analysis is exponential in a chain of divisions."""
        return value if isinstance(value, int | float) else self.variable(value, name)[0]

    def divmod(self, value: Expr, divisor: Expr, name: str = "t") -> tuple[Expr, Expr]:
        """Quotient and remainder of a value that is not negative. `//` would add code for the negative case."""
        if isinstance(divisor, int) and (divisor == 1 or isinstance(value, int)):
            return (value, 0) if divisor == 1 else divmod(value, divisor)
        value = self.let(value)
        if isinstance(divisor, int) and divisor.bit_count() == 1:
            return self.let(value // divisor, name), self.let(value % divisor, name)
        quotient = self.let(cast(tirx.truncdiv(unsigned(value), unsigned(divisor)), "int32"), name)
        return quotient, self.let(value - quotient * divisor, name)

    def array(self, dtype: str, count: int, name: str, *, scope: str = "local", alignment: int = 16) -> Array:
        """Uninitialised storage. It stays in registers if every index is constant once loops are unrolled."""
        buffer = tirx.decl_buffer((count,), dtype, name, scope=scope, data_alignment=alignment, layout=None)
        # On a CPU, TVM would otherwise take it from the heap.
        self.add(tirx.AllocBuffer(buffer, annotations={"disable_lower_builtin": const(1, "bool")}))
        return Array(self, buffer, dtype)

    def filled(self, dtype: str, count: int, name: str, value: Expr = 0) -> Array:
        array = self.array(dtype, count, name)
        with self.unrolled(count) as index:
            array[index] = value
        return array

    def variable(self, value: Expr, name: str) -> Array:
        """A value that changes, read and written at `[0]`."""
        return self.filled(dtype_of(value), 1, name, value)

    @contextmanager
    def block(self) -> Iterator[list[Any]]:
        """Collect statements instead of adding them; afterwards the list holds them as one statement."""
        statements: list[Any] = []
        self._open.append(statements)
        yield statements
        self._open.pop()
        statements[:] = [_sequence(statements)]

    @contextmanager
    def _for(self, extent: Expr, name: str, kind: Any, annotations: dict[str, Any]) -> Iterator[Expr]:
        if isinstance(extent, int) and extent == 1:
            yield 0
            return
        index = tirx.Var(name, "int32")
        with self.block() as body:
            yield index
        self.add(tirx.For(index, 0, extent, kind, body[0], annotations=annotations))

    def loop(self, extent: Expr, name: str = "i", *, rolled: bool = True) -> Any:
        """A loop that stays one, unless `rolled` is false and the compiler prefers to unroll it."""
        return self._for(extent, name, tirx.ForKind.SERIAL, {"disable_unroll": True} if rolled else {})

    def unrolled(self, extent: int, name: str = "u") -> Any:
        """A loop that is written once and unrolled by the compiler: far cheaper to write than a Python loop."""
        return self._for(extent, name, tirx.ForKind.UNROLLED, {})

    def parallel(self, extent: Expr, name: str = "task") -> Any:
        """A loop shared among a CPU's threads."""
        return self._for(extent, name, tirx.ForKind.PARALLEL, {})

    @contextmanager
    def while_(self, condition: Expr) -> Iterator[None]:
        with self.block() as body:
            yield
        self.add(tirx.While(condition, body[0]))

    @contextmanager
    def when(self, condition: Expr) -> Iterator[None]:
        with self.block() as body:
            yield
        if condition is not False:
            self.add(body[0] if condition is True else tirx.IfThenElse(condition, body[0], None))

    @contextmanager
    def otherwise(self) -> Iterator[None]:
        """The other branch of the `when` just before, whose condition must be an expression."""
        branch = self._open[-1].pop()
        with self.block() as body:
            yield
        self.add(tirx.IfThenElse(branch.condition, branch.then_case, body[0]))

    def module(self) -> Any:
        functions = {}
        for name, parameters in self._signatures.items():
            function = tirx.PrimFunc([*parameters.values(), *self._sizes], _sequence(self._bodies[name]))
            functions[name] = function.with_attr({"global_symbol": name, **self.attributes})
        functions["main"] = functions["main"].with_attr("tirx.is_entry_func", True)
        return tvm.IRModule(functions)


def _sequence(statements: list[Any]) -> Any:
    flat = [inner for s in statements for inner in (s.seq if isinstance(s, tirx.SeqStmt) else (s,))]
    return tirx.SeqStmt(flat) if len(flat) > 1 else flat[0] if flat else tirx.Evaluate(0)
