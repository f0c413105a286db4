"""Tunes a kernel while `torch.compile` traces a call of it.

Left alone, Inductor would take the tuner's configs, time them all and check none. So the call is tuned on made-up
tensors of the traced sizes, and PyTorch is handed a plain tuner that has only the winner.
"""

import copy
import functools
import sys
from collections.abc import Callable, Sequence
from typing import Any

import torch
import triton

from warmtune._errors import WarmtuneError
from warmtune._triton.tensors import fill_randomly

TRACER_MODULE = "torch._higher_order_ops.triton_kernel_wrap"


@functools.cache
def intercept(tuner_class: type) -> None:
    """Take over the calls of tuners of this class, both under Dynamo and under `torch.library.wrap_triton`."""
    tracer_class = sys.modules[TRACER_MODULE].TritonHOPifier
    trace_call = tracer_class.call_triton_kernel

    def trace_winner(tracer: Any, variable: Any, args: Sequence[Any], kwargs: dict[str, Any], tx: Any) -> Any:
        tuner: Any = variable.kernel
        if isinstance(variable.kernel, tuner_class) and variable.grid is not None:
            try:
                config = _choose(tuner, args, kwargs, _grid(tracer, variable, args, kwargs, tx))
            except _UnknownValueError as error:
                tracer.raise_unsupported(str(error))
            variable = copy.copy(variable)
            tracer.init_variable(variable, triton.autotune([config], key=[])(tuner.fn), None, variable.grid)
        return trace_call(tracer, variable, args, kwargs, tx)

    tracer_class.call_triton_kernel = trace_winner


class _UnknownValueError(WarmtuneError):
    """An argument has no value while it is being traced."""


def _choose(tuner: Any, args: Sequence[Any], kwargs: dict[str, Any], grid: Callable[[Any], Any]) -> Any:
    from torch.utils._python_dispatch import _disable_current_modes

    examples = list(map(_example, args)), {name: _example(value) for name, value in kwargs.items()}
    key = tuner.key_of(dict(zip(tuner.arg_names, examples[0], strict=False), **examples[1]))
    if (config := tuner.cache.get(key) or tuner.traced_cache.get(key)) is None:
        with _disable_current_modes(), torch._C.DisableTorchFunction():
            real_args = list(map(_made_up, examples[0]))
            real_kwargs = {name: _made_up(value) for name, value in examples[1].items()}
            # Zeros in place of indices or lengths may give other timings, so such a study answers no real call.
            tensors = [value for value in (*real_args, *real_kwargs.values()) if isinstance(value, torch.Tensor)]
            notes = {} if all(tensor.is_floating_point() for tensor in tensors) else {"integers": "zeros"}
            config = tuner.choose(real_args, {**real_kwargs, "grid": grid, "warmup": False}, **notes)
        tuner.traced_cache[key] = config
    return config


def _grid(tracer: Any, variable: Any, args: Sequence[Any], kwargs: dict[str, Any], tx: Any) -> Callable[[Any], Any]:
    """Give a real grid function, which evaluates the traced one once for each config."""
    traced = dict(zip(variable.kernel.arg_names, args, strict=False), **kwargs)
    known: dict[str, Any] = {}

    def grid(meta: dict[str, Any]) -> Any:
        settings = {name: value for name, value in meta.items() if name not in traced}
        if (key := repr(settings)) not in known:
            sizes = variable.grid
            if tracer.is_callable(sizes):
                sizes = tracer.call_grid(sizes, settings | traced, tx)
            known[key] = tuple(map(_example, tracer.check_grid(sizes)))
        return known[key]

    return grid


def _example(value: Any) -> Any:
    """Give the value that a traced one has in the call being compiled, without adding a guard. Tensors stay fake."""
    from torch._dynamo.variables.base import VariableTracker

    if isinstance(value, VariableTracker):
        try:
            value = value.as_python_constant() if value.is_python_constant() else value.as_proxy()
        except NotImplementedError:
            raise _UnknownValueError(f"warmtune.autotune cannot make up a value for {value}") from None
    if isinstance(value, torch.fx.Proxy):
        value = value.node.meta["example_value"]
    if isinstance(value, torch.SymInt | torch.SymFloat | torch.SymBool):
        if value.node.hint is None:
            raise _UnknownValueError(f"warmtune.autotune cannot tune for the size {value}, which depends on data")
        return value.node.hint
    return tuple(map(_example, value)) if type(value) is tuple else value


def _made_up(value: Any) -> Any:
    """Give a real tensor for a fake one. Floats are random, and integers are zeros, which are safe as indices."""
    if type(value) is tuple:
        return tuple(map(_made_up, value))
    if not isinstance(value, torch.Tensor):
        return value
    sizes, strides = list(map(_example, value.shape)), list(map(_example, value.stride()))
    length = 1 + sum(max(size - 1, 0) * stride for size, stride in zip(sizes, strides, strict=True))
    memory = torch.zeros(length, dtype=value.dtype, device=value.device)
    return (fill_randomly(memory) if memory.is_floating_point() else memory).as_strided(sizes, strides)
