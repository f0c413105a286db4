"""A winner as a function of arrays."""

from pathlib import Path
from typing import TYPE_CHECKING, Any, TypeVar

from warmtune._records import Schedule

if TYPE_CHECKING:
    from warmtune._calls import Caller

Array = TypeVar("Array")


class Kernel:
    """Get one from `Client.kernel`. Threads and streams may share it."""

    def __init__(self, schedule: Schedule, library: Path, caller: "Caller", packed: Any = None) -> None:
        self._schedule, self._library, self._caller, self._packed = schedule, library, caller, packed

    @property
    def schedule(self) -> Schedule:
        return self._schedule

    @property
    def library(self) -> Path:
        """The `.so`, in the cache."""
        return self._library

    def __call__(self, *inputs: Array, out: Array | None = None) -> Array:
        """Run on PyTorch, CuPy or NumPy arrays, and give the output. On a GPU it is queued on the current stream.

        The inputs are `a, b, [bias], [residual]`, or `x, [gamma], [beta]`. One that is not contiguous and 64-byte
        aligned is copied first.
        """
        result: Array = self._caller.call(inputs, out, self._packed)
        return result

    def bind(self, weights: object) -> "Kernel":
        """A kernel that holds these constant weights, packed once, and is called without them."""
        return Kernel(self._schedule, self._library, self._caller, self._caller.pack(weights))

    def __repr__(self) -> str:
        return f"<warmtune.Kernel {self._caller.label} on {self._schedule.device}>"
