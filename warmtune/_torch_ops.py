"""Kernels as PyTorch operators, so that tracers and compilers record a call rather than miss it.

A traced graph names its kernel by a digest of the library and its signature. The graph can therefore run in any process
that has loaded the same kernel. Ordinary eager calls do not come this way, since the dispatcher costs microseconds.
"""

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch

from warmtune._calls import Caller
from warmtune._errors import WarmtuneError
from warmtune._torch_calls import PLAIN_TYPES

_CALLERS: dict[str, Caller] = {}
"""A traced graph may outlive its `Kernel`, so each distinct library stays loaded."""

_OPERATORS = torch.library.Library("warmtune", "FRAGMENT")
_OPERATORS.define("call_kernel(str digest, Tensor[] inputs, Tensor? packed) -> Tensor[]")
_OPERATORS.define("pack_weights(str digest, Tensor[] weights) -> Tensor")


def register(caller: Caller) -> None:
    """Let traced graphs find this library by its digest."""
    _CALLERS.setdefault(caller.digest, caller)


def is_traced(arrays: Sequence[Any]) -> bool:
    """Tell whether these are tensors whose use PyTorch is recording, or may be."""
    if not arrays or not isinstance(arrays[0], torch.Tensor):
        return False
    is_recording = (
        torch.compiler.is_compiling()
        or torch.jit.is_tracing()
        or torch._C._len_torch_dispatch_stack() > 0
        or torch.overrides.has_torch_function(arrays)
        or type(arrays[0]) not in PLAIN_TYPES
    )
    return is_recording and all(isinstance(array, torch.Tensor) for array in arrays)


def traceable(packed: Any) -> Any:
    """Give packed weights as a tensor if they are NumPy's, since an exported graph can hold only tensors."""
    return torch.from_numpy(packed) if isinstance(packed, np.ndarray) else packed


def pack(caller: Caller, weights: Sequence[Any]) -> Any:
    """Do what `Caller.pack` does, through the dispatcher."""
    return torch.ops.warmtune.pack_weights(caller.digest, list(weights))


def run(caller: Caller, inputs: Sequence[Any], out: Any, packed: Any) -> list[Any]:
    """Do what `Caller.run` does, through the dispatcher."""
    results = list(torch.ops.warmtune.call_kernel(caller.digest, list(inputs), packed))
    for number, given in enumerate(caller.split_out(out)):
        if given is not None:
            result = results[number]
            # `copy_` would broadcast and convert silently.
            if given.dtype != result.dtype:
                raise TypeError(f"{caller.label}: out must be {result.dtype}, not {given.dtype}")
            if given.shape != result.shape:
                raise ValueError(
                    f"{caller.label}: out must have the shape {list(result.shape)}, not {list(given.shape)}"
                )
            results[number] = given.copy_(result)
    return results


def _find(digest: str) -> Caller:
    if digest not in _CALLERS:
        raise WarmtuneError(f"this graph calls the kernel {digest}: load it first, with warmtune.load or Client.kernel")
    return _CALLERS[digest]


def _call_kernel(digest: str, inputs: list[Any], packed: Any) -> list[Any]:
    return _find(digest).run(inputs, None, packed)


def _pack_weights(digest: str, weights: list[Any]) -> Any:
    return _find(digest).pack(weights)


def _fake_outputs(digest: str, inputs: list[Any], packed: Any) -> list[Any]:
    caller = _find(digest)
    call = caller.check(inputs, caller.split_out(None), packed)
    return [
        inputs[0].new_empty(caller.shape_in(call, output), dtype=call.library.dtype(output.dtype))
        for output in caller.outputs
    ]


def _fake_packed(digest: str, weights: list[Any]) -> Any:
    caller = _find(digest)
    caller.check_weights(weights)
    return weights[0].new_empty(caller.signature.prepare[-1].shape, dtype=torch.uint8)


_OPERATORS.impl("call_kernel", _call_kernel, "CompositeExplicitAutograd")
_OPERATORS.impl("pack_weights", _pack_weights, "CompositeExplicitAutograd")
torch.library.register_fake("warmtune::call_kernel", _fake_outputs, lib=_OPERATORS)
torch.library.register_fake("warmtune::pack_weights", _fake_packed, lib=_OPERATORS)
