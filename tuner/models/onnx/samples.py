"""The inputs that a compiled model is checked on: the user's own, or random ones that look like real use."""

import re
import zipfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np
import onnx_ir as ir
from numpy.typing import NDArray

from tuner.models import ModelError
from tuner.models.onnx.onnx_file import OnnxFile
from tuner.models.onnx.simplify import fixed_shape
from warmtune._runtime.dtypes import numpy_dtype
from warmtune._runtime.signature import Tensor

Arrays = dict[str, NDArray[Any]]

_FAR_POSITION = 3001
"""Where positions start if no table limits them. Float16 cannot tell neighbouring integers apart beyond 2048."""
_PASS_VALUES_ON = {"Cast", "Reshape", "Squeeze", "Unsqueeze", "Flatten", "Expand", "Transpose", "Slice", "Concat"}
_PASS_VALUES_ON |= {"Identity", "Tile", "Add", "Sub", "Mul", "MatMul", "Einsum"}
"""The operators through which an input is followed to find out what it is for."""


def read_samples(path: Path, file: OnnxFile) -> list[Arrays]:
    """Read an `.npz` file that holds an array for each input, or several samples along an extra first axis."""
    try:
        with path.open("rb") as stream, np.lib.npyio.NpzFile(stream) as archive:
            arrays = {name: archive[name] for name in archive.files}
    except OSError as error:
        raise ModelError(f"cannot read {path}: {error.strerror or error}") from error
    except (ValueError, EOFError, zipfile.BadZipFile) as error:
        raise ModelError(f"{path} is not an .npz file of numeric arrays, as `numpy.savez` writes") from error
    names = [tensor.name for tensor in file.inputs]
    if set(arrays) != set(names):
        raise ModelError(
            f"{path} holds {', '.join(arrays) or 'nothing'}, but the model's inputs are {', '.join(names)}"
        )
    stacks = {tensor.name: _stack(path, tensor, np.asarray(arrays[tensor.name])) for tensor in file.inputs}
    counts = {name: len(stack) for name, stack in stacks.items()}
    if len(set(counts.values())) > 1 or 0 in counts.values():
        raise ModelError(f"{path} must hold the same positive number of samples for each input, not {counts}")
    return [
        {name: stack[place, ...] for name, stack in stacks.items()} for place in range(max(counts.values(), default=1))
    ]


def _stack(path: Path, tensor: Tensor, array: NDArray[Any]) -> NDArray[Any]:
    if array.dtype == "V2" and tensor.dtype == "bfloat16":  # NumPy saves bfloat16 as raw bytes.
        array = array.view(numpy_dtype("bfloat16")).astype(np.float32)
    kinds = "fiub" if "float" in tensor.dtype else "iub"
    if tensor.shape not in (array.shape, array.shape[1:]) or array.dtype.kind not in kinds:
        found = f"{array.dtype} {list(array.shape)}"
        raise ModelError(f"{tensor.name} in {path} is {found}, but the model takes {tensor.dtype} {list(tensor.shape)}")
    return array.astype(numpy_dtype(tensor.dtype)).reshape(-1, *tensor.shape)


def random_sample(model: ir.Model, seed: int = 0, scale: float = 1.0) -> Arrays:
    """Draw a value for each input of a simplified model. An odd seed pads masks on the left instead of the right."""
    rng = np.random.default_rng(seed)
    return {
        str(value.name): np.asarray(_draw(value, rng, scale, pad_left=seed % 2 == 1)).astype(value.dtype.numpy())
        for value in model.graph.inputs
        if value.dtype is not None
    }


def _draw(value: ir.Value, rng: np.random.Generator, scale: float, *, pad_left: bool) -> Any:
    shape, name = fixed_shape(value) or (), str(value.name).lower()
    assert value.dtype is not None
    uses = list(_uses(value))
    tables = [size for node, place in uses if place == 1 and (size := _indexed_size(node)) is not None]
    operators = {node.op_type for node, _ in uses}
    is_position = bool(re.search(r"position|(^|_)pos(_|$)", name))
    length = shape[-1] if shape else 1
    if value.dtype.is_floating_point() and "mask" not in name:
        return rng.standard_normal(shape) * scale
    if value.dtype != ir.DataType.BOOL and "mask" not in name:
        limit = min([*tables, np.iinfo(value.dtype.numpy()).max])
        if is_position or (not tables and operators & {"Sin", "Cos"}):
            start = max(min(_FAR_POSITION, limit - length), 0)
            return np.broadcast_to((start + np.arange(length)) % limit, shape or (1,)).reshape(shape)
        if tables or value.dtype == ir.DataType.UINT8:
            return rng.integers(0, limit, shape)
        if any(node.op_type in ("Div", "Mod") and place == 1 for node, place in uses):
            return rng.integers(1, 10, shape)
    kept = rng.integers((length + 1) // 2, max(length, 2), (*shape[:-1], 1))
    mask = np.arange(length) < kept
    return (mask[..., ::-1] if pad_left else mask).reshape(shape)


def _uses(value: ir.Value) -> Iterator[tuple[ir.Node, int]]:
    """Yield each node that reads the value or a simple function of it, with the position at which it does."""
    pending, seen = [value], {value}
    while pending:
        for node, place in pending.pop().uses():
            yield node, place
            if node.op_type in _PASS_VALUES_ON and node.outputs[0] not in seen:
                seen.add(node.outputs[0])
                pending.append(node.outputs[0])


def _indexed_size(node: ir.Node) -> int | None:
    """Return the size of the axis that a gather or a scatter indexes, and None for any other node."""
    if not node.op_type.startswith(("Gather", "Scatter")) or node.inputs[0] is None:
        return None
    shape = fixed_shape(node.inputs[0]) or (1,)
    return min(shape) if node.op_type.endswith("ND") else shape[node.attributes.get_int("axis", 0)]
