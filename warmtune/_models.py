"""Runs a compiled model."""

import copy
import os
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from pathlib import Path
from types import MappingProxyType
from typing import TYPE_CHECKING, Any

from warmtune._errors import WarmtuneError

if TYPE_CHECKING:
    from numpy.typing import ArrayLike, NDArray


class Model:
    """A model loaded from the folder that `warmtune model` wrote. `gpu` is CUDA's number for the GPU to put it on."""

    def __init__(self, folder: str | os.PathLike[str], *, gpu: int | None = None) -> None:
        from warmtune._runtime.model import CompiledModel

        with _raising(WarmtuneError):
            self._compiled = CompiledModel(Path(folder), gpu)
        self._program = self._compiled.programs[0]

    def __call__(self, /, **inputs: "ArrayLike") -> "dict[str, NDArray[Any]]":
        """Run on NumPy arrays, and give the outputs by their names in the ONNX file. Threads take turns."""
        with _raising(ValueError):
            return self._compiled.run(inputs)

    @property
    def shapes(self) -> list[dict[str, tuple[int, ...]]]:
        """Each set of input shapes that the model was compiled for. A call picks among them by its arrays."""
        return [dict(program.shapes) for program in self._compiled.programs]

    def for_shapes(self, /, **shapes: Sequence[int]) -> "Model":
        """Give this model with the `inputs`, `outputs` and `launch` of these shapes, in place of the first ones."""
        chosen = copy.copy(self)
        with _raising(ValueError):
            chosen._program = self._compiled.program_for(shapes)
        return chosen

    @property
    def inputs(self) -> Mapping[str, Any]:
        """The model's own input tensors, on its device, for `from_dlpack`. Write into them, then `launch`."""
        return MappingProxyType(self._program.inputs)

    @property
    def outputs(self) -> Mapping[str, Any]:
        """The model's own output tensors, on its device, for `from_dlpack`. Each run overwrites them."""
        return MappingProxyType(self._program.outputs)

    def launch(self, stream: int = 0) -> None:
        """Compute `outputs` from `inputs`. On a GPU the work is queued on the CUDA stream with this handle."""
        self._program.launch(stream)


@contextmanager
def _raising(kind: type[Exception]) -> Iterator[None]:
    """Raise the private `ModelError` as this public kind of error."""
    from warmtune._runtime.bundle import ModelError

    try:
        yield
    except ModelError as error:
        raise kind(str(error)) from None
