"""What every operator declares. Every spelling of a workload parses to one value, its identity in the history."""

import json
import random
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any, ClassVar, Literal, NamedTuple, get_args

from pydantic import BaseModel, ConfigDict
from pydantic.fields import FieldInfo

from tuner.ops.lib.draws import Draw, Uniform
from tuner.ops.lib.sampling import Answers, Block, Sampler
from warmtune._runtime.signature import ALIGNMENT, Argument, Role, Signature, Tensor

Arithmetic = Literal["float32", "tf32", "16-bit", "8-bit"]


@dataclass(frozen=True)
class Input(Tensor):
    """One input of an operator."""

    draw: Draw = field(default_factory=Uniform)
    """How its values are drawn when a kernel is checked."""
    constant: bool = False
    """Whether it is packed ahead of time, by `prepare`."""
    any_count: bool = False
    """Whether a caller may give the first axis any size. The shape has the size that kernels are tuned with."""


class Features(NamedTuple):
    """What the cost model is told about a workload, besides its FLOPs and bytes."""

    results: int
    """How many reductions the workload has, or how many outputs if it has none."""
    rows: int
    columns: int
    reduction: int
    """The length of one reduction."""
    item_bytes: float
    taps: int = 1
    """The size of a sliding window."""


class Workload(BaseModel):
    """The base class of operators. A subclass has the fields `op`, a `Literal` of its names, and `dtype`."""

    model_config = ConfigDict(frozen=True, extra="forbid")

    if TYPE_CHECKING:  # Declared in earnest, they would come first, and stored digests depend on the fields' order.

        @property
        def op(self) -> str: ...

        @property
        def dtype(self) -> str: ...

    examples: ClassVar[Sequence[Mapping[str, Any]]]
    """Typical requests. The first one fills the dashboard's form."""
    default_sizes: ClassVar[Mapping[str, str]] = {}
    """The sizes that equal another field if they are left out, each with that field. They follow its range too."""
    follows_sizes: ClassVar[tuple[str, ...]] = ()
    """The other fields whose values can differ among the points of a range."""

    @property
    def inputs(self) -> tuple[Input, ...]:
        raise NotImplementedError

    @property
    def outputs(self) -> tuple[Tensor, ...]:
        raise NotImplementedError

    @property
    def label(self) -> str:
        """One line for people, which starts with the operator's name."""
        raise NotImplementedError

    @property
    def flops(self) -> int:
        """The arithmetic of the direct algorithm."""
        raise NotImplementedError

    @property
    def group(self) -> str:
        """Workloads can seed each other only if they are in the same group."""
        return self.op

    @property
    def coordinates(self) -> tuple[float, ...]:
        """The workload as a point in its group. A distance of 1 is about one doubling of a size that matters."""
        raise NotImplementedError

    @property
    def features(self) -> Features:
        raise NotImplementedError

    def reference(self, inputs: Mapping[str, Block], sampler: Sampler) -> Sequence[Answers]:
        """For each output, the right values and their tolerance, at the places that the sampler picks."""
        raise NotImplementedError

    @classmethod
    def random(cls, rng: random.Random) -> Mapping[str, Any]:
        """The fields of a random request, for property tests. It may be large, and now and then invalid."""
        raise NotImplementedError

    @property
    def lowered(self) -> "Workload | None":
        """A workload of another operator that does the same to the same bytes. Its families serve this one too."""
        return None

    def names_in_code(self, served: "Workload") -> list[str]:
        """What generated code calls each of the tensors, in a family that serves this workload or what it lowers to."""
        return [tensor.name for tensor in served.tensors]

    @property
    def has_finite_outputs(self) -> bool:
        """Whether every right output for the test inputs is finite, so that any other can be called wrong at once."""
        return True

    @property
    def reference_s(self) -> float:
        """The seconds that time limits should add for a sample of the reference, where one output needs much work."""
        return 0.0

    @property
    def why_untestable(self) -> str | None:
        """Why no kernel could be checked against the reference, or None if one can."""
        return None

    @property
    def arithmetic(self) -> Arithmetic:
        """The fastest kind of multiplication that the workload allows."""
        return "16-bit" if self.dtype in ("float16", "bfloat16") else "float32"

    @property
    def moved_bytes(self) -> int:
        """The bytes that a kernel has to read or write."""
        return self.nbytes

    def with_sizes(self, sizes: Mapping[str, int]) -> dict[str, Any]:
        """The request for another point of a range whose largest point this is."""
        return {**dict(self), **sizes}

    def step_of(self, name: str) -> int:
        """How much of this size one place along an axis stands for, where an axis counts blocks of it."""
        return 1

    def why_not_ranged(self, name: str) -> str | None:
        """Why this size cannot be a range, or None if it can."""
        return None

    @property
    def in_first_release(self) -> bool:
        """Whether the first release's client can parse it. That client parses the workload of a `nearest` answer."""
        return False

    @classmethod
    def names(cls) -> tuple[str, ...]:
        return get_args(cls.model_fields["op"].annotation)

    @classmethod
    def field_names(cls, op: str) -> tuple[str, ...]:
        """The fields that mean something under this one of the operator's names."""
        return tuple(cls.request_fields())

    @classmethod
    def request_fields(cls) -> dict[str, FieldInfo]:
        """The fields, under the names that a request gives them."""
        return {field.alias or name: field for name, field in cls.model_fields.items()}

    @property
    def key(self) -> str:
        """The canonical text. Defaults are left out, so a field added later does not change a stored key."""
        return json.dumps(self.model_dump(mode="json", exclude_defaults=True), sort_keys=True, separators=(",", ":"))

    @property
    def tensors(self) -> tuple[Tensor, ...]:
        """The inputs, then the outputs."""
        return *self.inputs, *self.outputs

    @property
    def nbytes(self) -> int:
        """The bytes that the inputs and the outputs occupy."""
        return sum(tensor.nbytes for tensor in self.tensors)

    def signature(self, workspace_bytes: int, packed_bytes: int, alignment: int = ALIGNMENT) -> Signature:
        """What a library for this workload takes."""
        inputs = self.inputs
        packed = Argument("packed", (packed_bytes,), "uint8", "packed")
        constants = [_argument(each, "constant") for each in inputs if each.constant]
        given = dict.fromkeys(packed if each.constant else _argument(each, "input") for each in inputs)
        outputs = (_argument(each, "output") for each in self.outputs)
        return Signature(
            main=(*given, *outputs, Argument("workspace", (workspace_bytes,), "uint8", "workspace")),
            prepare=(*constants, packed) if constants else (),
            inputs=tuple(each.name for each in inputs),
            alignment=alignment,
        )


def _argument(tensor: Tensor, role: Role) -> Argument:
    return Argument(tensor.name, tensor.shape, tensor.dtype, role, isinstance(tensor, Input) and tensor.any_count)
