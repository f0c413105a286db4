"""A part of a graph that one kernel can replace."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

from warmtune._inductor.nodes import Node, Size, dtype_of, example_of

FLOAT_TYPES = ("float32", "float16", "bfloat16")


class UnservedError(Exception):
    """No workload describes a layer. The message says why, for the report."""


@dataclass(frozen=True)
class Operand:
    """A node of the graph, and the steps that make it one of a kernel's inputs. They apply in this order."""

    node: Node
    cuts: tuple[tuple[int, int, int], ...] = ()
    """The slices to take, each as an axis, a start and an end."""
    order: tuple[int, ...] | None = None
    """The node's axes in the order in which the kernel reads them. None keeps them as they are."""
    shape: tuple[Size, ...] | None = None

    def arrange(self, tensor: Any) -> Any:
        """Apply the steps to a real value of the node. The result is contiguous, and is a copy only if it must be."""
        tensor = tensor.to_dense() if tensor.is_mkldnn else tensor
        for axis, start, end in self.cuts:
            tensor = tensor.narrow(axis, start, end - start)
        tensor = (tensor if self.order is None else tensor.permute(self.order)).contiguous()
        return tensor if self.shape is None else tensor.view([example_of(size) for size in self.shape])


@dataclass(frozen=True, kw_only=True)
class Swap:
    """A workload, and how its kernel's inputs and output stand for nodes of the graph."""

    workload: Mapping[str, Any]
    """Its sizes may be symbolic."""
    operands: Mapping[str, Operand]
    """The kernel's inputs, by the names that its signature has for them."""
    shape: tuple[Size, ...]
    """The shape of the kernel's output."""
    order: tuple[int, ...] | None = None
    """The axes of `result` in the order in which the kernel writes them. None means that it only needs reshaping."""
    result: Node
    """The node whose value the kernel computes."""
    rivals: tuple[Node, ...]
    """The nodes that are kernels of their own in Inductor's code, and which the swap removes."""
    saves_a_pass: bool = False
    """Whether Inductor's code also reads and writes the output once more, for what the kernel does as an epilogue."""
    twins: Mapping[Node, Node] = field(default_factory=dict)
    """Nodes that the swap takes to have the same value as one of its operands' nodes."""


def shared_dtype(*nodes: Node, allowed: tuple[str, ...] = FLOAT_TYPES) -> str:
    """Give the one type that these nodes have."""
    dtypes = sorted(set(map(dtype_of, nodes)))
    if len(dtypes) > 1 or dtypes[0] not in allowed:
        raise UnservedError(f"no kernel takes {' with '.join(dtypes)}")
    return dtypes[0]
