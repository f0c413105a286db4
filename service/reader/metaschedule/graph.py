"""The blocks of a logged TIR function, read from TVM's JSON as plain data. Nothing here imports TVM.

TVM writes a module as a list of nodes that refer to each other by index. In old versions a node was
`{"type_key", "attrs"}` with every value a string; now it is `{"type", "data"}`.
"""

import base64
import json
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any, NamedTuple

_MAX_VISITS = 200_000
"""A bound on the walk, since a file's nodes may form a cycle or be reachable by exponentially many paths."""
_KINDS = {"SBlock": "Block", "SBlockRealize": "BlockRealize", "TensorLoad": "BufferLoad"}
_REDUCTION = 2


class UnsupportedError(Exception):
    """The function is not one of warmtune's workloads. The message says why."""


class Graph:
    """The nodes of one logged module."""

    def __init__(self, encoded: str) -> None:
        # The text follows its length, in eight bytes.
        self.nodes: list[dict[str, Any]] = json.loads(base64.b64decode(encoded)[8:])["nodes"]
        self.visits = 0
        # In recent versions, an integer constant holds the index of a node that holds its value.
        ints = {index for index, raw in enumerate(self.nodes) if raw.get("type") == "int"}
        constants = [raw for raw in self.nodes if raw.get("type") == "ir.IntImm"]
        self.boxes_integers = bool(constants) and all(raw["data"]["value"] in ints for raw in constants)

    def of_kind(self, kind: str) -> list["Node"]:
        return [Node(self, index) for index, raw in enumerate(self.nodes) if _kind(raw) == kind]

    def blocks(self) -> list["Block"]:
        """Return the function's blocks in the order in which they run."""
        functions = self.of_kind("PrimFunc")
        if len(functions) != 1:
            raise UnsupportedError(f"its module has {len(functions)} functions, not one")
        return list(_blocks(functions[0]["body"]))


@dataclass(frozen=True)
class Node:
    """A reference to one node. Every use of a variable or a buffer is the same node, and so compares equal."""

    graph: Graph
    index: int

    @property
    def kind(self) -> str:
        return _kind(self._raw)

    def __getitem__(self, field: str) -> "Node":
        return Node(self.graph, int(self._fields[field]))

    def __iter__(self) -> Iterator["Node"]:
        return (Node(self.graph, int(index)) for index in self._raw.get("data", ()))

    def number(self, field: str = "value") -> float:
        if field == "value" and self.kind not in ("IntImm", "FloatImm"):
            raise UnsupportedError("it has a symbolic size")
        if self.kind == "IntImm" and self.graph.boxes_integers:
            return float(self[field]._raw["data"])
        return float(self._fields[field])

    @property
    def text(self) -> str:
        """The text of a string node, or the name of an operator node."""
        return str(self._raw["repr_str"] if "repr_str" in self._raw else self._raw["data"])

    @property
    def buffer(self) -> "Node":
        """The buffer that a load or a store accesses."""
        return self["buffer" if "buffer" in self._fields else "source"]

    @property
    def shape(self) -> tuple[int, ...]:
        return tuple(int(size.number()) for size in self._type["shape"])

    @property
    def dtype(self) -> str:
        dtype = self._type._fields["dtype"]
        return dtype if isinstance(dtype, str) else self._type["dtype"].dtype

    @property
    def _type(self) -> "Node":
        return self if "dtype" in self._fields else self["ty"]

    @property
    def _raw(self) -> dict[str, Any]:
        self.graph.visits += 1
        if self.graph.visits > _MAX_VISITS:
            raise UnsupportedError("its function is too large")
        return self.graph.nodes[self.index]

    @property
    def _fields(self) -> dict[str, Any]:
        fields: dict[str, Any] = self._raw["attrs" if "type_key" in self._raw else "data"]
        return fields


class Block(NamedTuple):
    """One statement, `buffer[indices] = value`, which runs for every value of the block's axes."""

    name: str
    extents: dict[Node, int]
    """The extent of each axis, in the order of the loops."""
    reduced: set[Node]
    buffer: Node
    indices: list[Node]
    value: Node


def _kind(raw: dict[str, Any]) -> str:
    kind = str(raw.get("type_key", raw.get("type"))).rpartition(".")[2]
    return _KINDS.get(kind, kind)


def _blocks(statement: Node) -> Iterator[Block]:
    if statement.kind == "SeqStmt":
        for part in statement["seq"]:
            yield from _blocks(part)
    elif statement.kind == "BlockRealize":
        yield from _blocks(statement["block"])
    elif statement.kind == "Block" and (stores := _stores(statement["body"])):
        axes = list(statement["iter_vars"])
        extents = {axis["var"]: int(axis["dom"]["extent"].number()) for axis in axes}
        reduced = {axis["var"] for axis in axes if axis.number("iter_type") == _REDUCTION}
        for store in stores:
            name = statement["name_hint"].text[:40]
            yield Block(name, extents, reduced, store.buffer, list(store["indices"]), store["value"])
    elif statement.kind in ("Block", "For", "AttrStmt"):
        yield from _blocks(statement["body"])


def _stores(body: Node) -> list[Node]:
    """Return the stores in a block's body. A reduction with several results binds each value before it stores them."""
    if body.kind in ("LetStmt", "Let"):
        return _stores(body["body"])
    if body.kind == "SeqStmt":
        return [store for part in body["seq"] for store in _stores(part)]
    return [body] if body.kind == "BufferStore" else []


def uncast(expression: Node) -> Node:
    while expression.kind == "Cast":
        expression = expression["value"]
    return expression


def linear(index: Node) -> dict[Node | None, int]:
    """Return an index expression as a coefficient for each axis, with its constant term under None."""
    index = uncast(index)
    if index.kind == "Var":
        return {index: 1, None: 0}
    if index.kind == "IntImm":
        return {None: int(index.number())}
    if index.kind in ("Add", "Sub"):
        a, b, sign = linear(index["a"]), linear(index["b"]), 1 if index.kind == "Add" else -1
        return {axis: a.get(axis, 0) + sign * b.get(axis, 0) for axis in a | b}
    if index.kind == "Mul":
        constant, other = sorted((linear(index["a"]), linear(index["b"])), key=len)
        if len(constant) == 1:
            return {axis: constant[None] * coefficient for axis, coefficient in other.items()}
    raise UnsupportedError("it indexes a tensor as no matmul or convolution does")
