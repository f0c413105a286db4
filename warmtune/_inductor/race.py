"""Runs a kernel beside the PyTorch code that it would replace, to compare their outputs and their times."""

import contextlib
import functools
import math
import statistics
import time
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import torch
from torch._dispatch.python import no_python_dispatcher
from torch.utils._python_dispatch import _disable_current_modes

from warmtune._calls import Caller
from warmtune._inductor import operators
from warmtune._inductor.nodes import Node, constant_of, example_of, has_tag, is_constant, is_tensor, shape_of, value_of
from warmtune._inductor.swap import Operand, Swap, UnservedError

Call = Callable[[], Any]

_TOLERANCES = {torch.float32: 1e-4, torch.float16: 5e-3, torch.bfloat16: 4e-2, torch.int32: 0.0}
"""How far the outputs may be apart, relative to their norm. The service has checked the kernel far more closely: this
check is for the swap, and shows an operand that is out of place or a step that was missed."""
_TF32_TOLERANCE = 5e-3
_ROUNDS = 5
_CALLS_IN_A_GRAPH = 8
_QUEUEING_CYCLES = 1_000_000
"""The GPU waits for about half a millisecond, so that a busy host has queued a round before it starts. Short kernels
would otherwise be timed with the gaps between their launches, and all would tie."""
_CPU_ROUND_S = 0.004


class Times(NamedTuple):
    warmtune_us: float
    pytorch_us: float


@contextlib.contextmanager
def real_tensors() -> Iterator[None]:
    """Suspend the compiler's modes, in which PyTorch's operators only work out shapes."""
    with _disable_current_modes(), no_python_dispatcher(), torch.no_grad(), torch._C._DisableAutocast():
        yield


class Race:
    """One swap's race, on random inputs with the sizes of the call that is being compiled.

    With `channels_last`, Inductor lays a convolution's images out that way, whatever strides they were traced with.
    """

    def __init__(self, swap: Swap, caller: Caller, *, channels_last: bool) -> None:
        self._swap, self._caller = swap, caller
        self._device = value_of(swap.result).device
        self._channels_last = channels_last and str(swap.workload["op"]).startswith("conv")

    @property
    def terms(self) -> str:
        """Describe all that the outcome depends on, so that it can be kept."""
        swap = self._swap
        layouts = [(name, self._layout(name), each.cuts) for name, each in swap.operands.items()]
        rivals = [str(node.target) for node in swap.rivals]
        threads = torch.get_num_threads() if self._device.type == "cpu" else 0
        return repr((torch.__version__, threads, self._caller.digest, rivals, swap.saves_a_pass, layouts))

    def run(self) -> Times:
        """Time both sides. Raises `UnservedError` if their outputs differ."""
        operators.register(self._caller)
        with real_tensors(), torch.cuda.device(self._device if self._device.type == "cuda" else -1):
            generator = torch.Generator(self._device).manual_seed(0)
            inputs = self._draw_inputs(generator)
            ours, theirs = [self._our_call(inputs)], [self._their_call(inputs)]
            self._compare(ours[0](), _evaluate(self._swap.result, inputs))
            if self._device.type == "cpu":
                return Times(*_time_on_cpu(ours[0], theirs[0]))
            # The calls take turns on enough copies of the inputs to overflow the cache, as a network's weights do.
            nbytes = sum(inputs[each.node].nbytes for each in self._swap.operands.values())
            cache_bytes = torch.cuda.get_device_properties(self._device).L2_cache_size
            for _ in range(min(cache_bytes // nbytes + 1, _CALLS_IN_A_GRAPH - 1) if nbytes < 2 * cache_bytes else 0):
                inputs = self._draw_inputs(generator, copies_constants=True)
                ours.append(self._our_call(inputs))
                theirs.append(self._their_call(inputs))
            return Times(*_time_on_gpu(ours, theirs))

    def _layout(self, name: str) -> tuple[list[int], list[int] | None]:
        """Give the shape and the strides that an operand has in Inductor's code."""
        operand = self._swap.operands[name]
        node, shape = operand.node, [example_of(size) for size in shape_of(operand.node)]
        if is_constant(node):
            return shape, None
        is_image = self._channels_last and len(shape) == 4 and name != "bias"
        # Inductor writes the result of an element-wise operator in whichever layout its reader asks for.
        if is_image or (name == "residual" and has_tag(node, torch.Tag.pointwise)):
            order = operand.order or tuple(range(len(shape)))
            return shape, list(torch.empty_permuted(shape, order, device="meta").stride())
        return shape, [example_of(stride) for stride in value_of(node).stride()]

    def _draw_inputs(self, generator: Any, *, copies_constants: bool = False) -> dict[Node, Any]:
        inputs = {}
        for name, operand in self._swap.operands.items():
            node, (shape, strides) = operand.node, self._layout(name)
            if strides is None:
                inputs[node] = constant_of(node).clone() if copies_constants else constant_of(node)
                continue
            dtype = value_of(node).dtype
            span = 1 + sum((size - 1) * stride for size, stride in zip(shape, strides, strict=True))
            if name == "ends":
                values = torch.arange(1, span + 1, device=self._device) * example_of(self._swap.shape[0]) // span
            else:
                values = torch.empty(span, dtype=dtype if dtype in _TOLERANCES else torch.float16, device=self._device)
                values.normal_(std=0.5 if dtype.is_floating_point else 16.0, generator=generator)
            inputs[node] = values.to(dtype).as_strided(shape, strides)
        return inputs | {twin: inputs[node] for twin, node in self._swap.twins.items()}

    def _our_call(self, inputs: dict[Node, Any]) -> Call:
        """Prepare a call of the kernel. It includes the copy of any operand that does not lie as the kernel needs."""
        swap, signature = self._swap, self._caller.signature

        def stage(operand: Operand) -> Call:
            arranged = operand.arrange(inputs[operand.node])
            if is_constant(operand.node) or _share_memory(arranged, inputs[operand.node]):
                return lambda: arranged
            return functools.partial(operand.arrange, inputs[operand.node])

        stages = {name: stage(operand) for name, operand in swap.operands.items()}
        if signature.packed is not None:
            packed = self._caller.pack([stages.pop(each.name)() for each in signature.constants])
            stages[signature.packed.name] = lambda: packed
        ordered = [stages[each.name] for each in signature.main if each.name in stages]
        shape, dtype = [example_of(size) for size in swap.shape], value_of(swap.result).dtype
        return lambda: operators.run(self._caller.digest, [each() for each in ordered], shape, dtype)

    def _their_call(self, inputs: dict[Node, Any]) -> Call:
        """Prepare the calls that Inductor's code would make. One pass over the output stands for its fused epilogue."""
        calls = []
        for node in self._swap.rivals:
            args, kwargs = torch.fx.map_arg((node.args, node.kwargs), lambda each: _evaluate(each, inputs))
            calls.append(functools.partial(node.target, *args, **kwargs))

        def call() -> None:
            outputs = [each() for each in calls]
            if self._swap.saves_a_pass:
                outputs[-1].neg_()

        return call

    def _compare(self, ours: Any, theirs: Any) -> None:
        swap = self._swap
        theirs = theirs.reshape(ours.shape) if swap.order is None else theirs.permute(swap.order)
        tolerance = _TF32_TOLERANCE if swap.workload.get("allow_tf32") else _TOLERANCES[ours.dtype]
        finite = theirs.isfinite()  # Random inputs may take an epilogue outside its domain.
        ours, theirs = (each.where(finite, 0).float() for each in (ours, theirs))
        error = float(torch.linalg.vector_norm(ours - theirs) / torch.linalg.vector_norm(theirs).clamp_min(1e-30))
        if not error <= tolerance:
            raise UnservedError(f"its output differs from PyTorch's by {error:.2g} of its norm")


def _evaluate(node: Node, values: dict[Node, Any]) -> Any:
    """Compute a node from the values of earlier ones, and add it to them."""
    if node not in values:
        if is_constant(node):
            values[node] = constant_of(node)
        elif isinstance(node.meta.get("val"), int | torch.SymInt) and not is_tensor(node):
            values[node] = example_of(node.meta["val"])
        else:
            args, kwargs = torch.fx.map_arg((node.args, node.kwargs), lambda each: _evaluate(each, values))
            values[node] = node.target(*args, **kwargs)
    return values[node]


def _share_memory(first: Any, second: Any) -> bool:
    return bool(first.untyped_storage().data_ptr() == second.untyped_storage().data_ptr())


def _time_on_cpu(*sides: Call) -> list[float]:
    """Give each side's best time. Each call follows a threaded operator of PyTorch's, as it does in a network.

    That matters because PyTorch's threads go on spinning for a while, and take cores from a kernel's own.
    """
    filler = torch.zeros(1 << 15, torch.get_num_threads())
    best = [math.inf] * len(sides)
    for _ in range(_ROUNDS):
        for number, call in enumerate(sides):
            seconds: list[float] = []
            while len(seconds) < 3 or sum(seconds) < _CPU_ROUND_S:
                filler.neg_()
                began = time.perf_counter()
                call()
                seconds.append(time.perf_counter() - began)
            best[number] = min(best[number], 1e6 * min(seconds))
    return best


def _time_on_gpu(*sides: Sequence[Call]) -> list[float]:
    """Give the median time of each side's calls. They are replayed as CUDA graphs, which leaves out launching."""
    stream = _side_stream(torch.cuda.current_device())
    stream.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(stream):
        graphs = [_capture(calls) for calls in sides]
        events = [[torch.cuda.Event(enable_timing=True) for _ in range(2)] for _ in range(_ROUNDS * len(sides))]
        for number, (start, end) in enumerate(events):
            graph = graphs[number % len(sides)]
            torch.cuda._sleep(_QUEUEING_CYCLES)
            graph.replay()
            start.record()
            graph.replay()
            end.record()
    stream.synchronize()
    times_us = [1e3 * start.elapsed_time(end) / _CALLS_IN_A_GRAPH for start, end in events]
    return [statistics.median(times_us[side :: len(sides)]) for side in range(len(sides))]


def _capture(calls: Sequence[Call]) -> Any:
    calls[0]()
    graph = torch.cuda.CUDAGraph()
    graph.capture_begin(capture_error_mode="thread_local")
    try:
        for number in range(_CALLS_IN_A_GRAPH):
            calls[number % len(calls)]()
    finally:
        graph.capture_end()
    return graph


@functools.cache
def _side_stream(ordinal: int) -> Any:
    """Give one stream for all races on a GPU, since cuBLAS keeps a workspace for each stream that it has seen."""
    return torch.cuda.Stream(ordinal)
