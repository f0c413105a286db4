"""The ways in which PyTorch reaches cuBLAS, cuBLASLt and cuDNN for a workload, and the answer to check ours against."""

import functools
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
from torch.nn import functional

from benchmarks.kernels import vendor_attention, vendor_linear
from benchmarks.kernels.routes import Route, Tensors, finish
from tuner.ops import Workload
from tuner.ops.attention import Attention
from tuner.ops.gated_matmul import GatedMatmul
from tuner.ops.lib.convolution import Convolution
from tuner.ops.lib.linear import Linear
from tuner.ops.lib.transposed import TransposedConvolution
from tuner.ops.matmul import Matmul
from tuner.ops.rowwise import Rowwise


def input_sets(workload: Workload) -> dict[str, Tensors]:
    """The inputs on which the workload is timed. Where there are several sets, each has a name."""
    return vendor_linear.input_sets(workload) if isinstance(workload, Linear) else {"": random_inputs(workload)}


def random_inputs(workload: Workload) -> Tensors:
    """Weights are scaled so that sums stay near 1, where the activations bend."""
    tensors = {}
    for given in workload.inputs:
        name, shape, dtype = given.name, given.shape, given.dtype
        if isinstance(workload, Attention) and dtype == "int32":
            tensors[name] = vendor_attention.integer_input(workload, name)
        elif "int" in dtype:
            tensors[name] = torch.randint(-128, 128, shape, dtype=getattr(torch, dtype), device="cuda")
        else:
            scale = workload.features.reduction**-0.5 if name in ("b", "gate", "up") else 1.0
            tensors[name] = (torch.randn(shape, device="cuda") * scale).to(getattr(torch, dtype))
    return tensors


def allow_tf32(allowed: bool) -> None:
    """PyTorch's default would give convolutions TF32 unasked."""
    torch.backends.cudnn.allow_tf32 = torch.backends.cuda.matmul.allow_tf32 = allowed


def expected(workload: Workload, tensors: Tensors) -> Any:
    """The plain route on wider inputs, in the layout of our output."""
    allow_tf32(False)
    if isinstance(workload, Attention):
        return vendor_attention.expected(workload, tensors)
    if isinstance(workload, Linear):
        return vendor_linear.expected(workload, tensors)
    torch.backends.cudnn.benchmark = False
    wide = {name: t.float() if t.is_floating_point() else t.double() for name, t in tensors.items()}
    out = next(routes(workload)).bind(wide)()
    if isinstance(workload, Convolution):
        return (out.movedim(1, -1) if workload.channels_last else out).reshape(workload.outputs[0].shape)
    return out


def routes(workload: Workload) -> Iterator[Route]:
    """The plain route first, then those that fuse more or use another layout."""
    if isinstance(workload, Attention):
        return vendor_attention.routes(workload)
    if isinstance(workload, Linear):
        return vendor_linear.routes(workload)
    if isinstance(workload, Rowwise):
        return iter([Route(workload.op, functools.partial(_rowwise, workload), ())])
    if isinstance(workload, Matmul):
        return _matmul_routes(workload)
    if isinstance(workload, GatedMatmul):
        return _gated_routes(workload)
    assert isinstance(workload, Convolution)
    return _conv_routes(workload)


def _rowwise(workload: Rowwise, t: Tensors) -> Callable[[], Any]:
    if workload.op == "softmax":
        return lambda: torch.softmax(t["x"], -1)
    scales = [t[name] for name in ("gamma", "beta") if name in t]
    return lambda: getattr(functional, workload.op)(t["x"], (workload.cols,), *scales, eps=workload.eps)


def _matmul_routes(matmul: Matmul) -> Iterator[Route]:
    def route(name: str, fused: int, product: Callable[[Any, Any, Tensors], Any]) -> Route:
        def bind(t: Tensors) -> Callable[[], Any]:
            a, b = t["a"].mT if matmul.transpose_a else t["a"], t["b"].mT if matmul.transpose_b else t["b"]
            return lambda: finish(product(a, b, t), matmul.epilogue[fused:], t)

        return Route(name, bind, matmul.epilogue[fused:])

    yield route("matmul", 0, lambda a, b, _: torch._int_mm(a, b) if a.dtype == torch.int8 else a @ b)
    if matmul.batch > 1 or matmul.dtype == "int8" or matmul.epilogue[:1] != ("bias",):
        return
    yield route("addmm", 1, lambda a, b, t: torch.addmm(t["bias"], a, b))
    if matmul.epilogue[1:2] in (("relu",), ("gelu",)):  # cuBLASLt's gelu is the cheaper tanh form
        gelu = matmul.epilogue[1] == "gelu"
        yield route("addmm_activation", 2, lambda a, b, t: torch._addmm_activation(t["bias"], a, b, use_gelu=gelu))


def _gated_routes(matmul: GatedMatmul) -> Iterator[Route]:
    """One product with both matrices of weights, which are joined off the clock, and then the gate."""
    activation = getattr(functional, matmul.activation)

    def gate(both: Any) -> Any:
        return activation(both[:, : matmul.n]) * both[:, matmul.n :]

    def bind(last: Callable[[Any], Any], t: Tensors) -> Callable[[], Any]:
        joint = torch.cat((t["gate"], t["up"])).mT
        return lambda: last(t["a"] @ joint)

    yield Route("joint matmul", functools.partial(bind, gate), (matmul.activation, "product"))
    torch.compiler.reset()  # After a few shapes, PyTorch would stop compiling the same function.
    yield Route("joint matmul, compiled gate", functools.partial(bind, torch.compile(gate, dynamic=False)), ("gate",))


def _conv_routes(conv: Convolution) -> Iterator[Route]:
    """A 1-D convolution runs as a 2-D one, since PyTorch has no channels-last format for one axis."""
    rank, transposed = max(conv.rank, 2), isinstance(conv, TransposedConvolution)

    def lifted(sides: Sequence[int], filler: int) -> tuple[int, ...]:
        return (*(filler,) * (rank - conv.rank), *sides)

    before, after = lifted(conv.padding[: conv.rank], 0), lifted(conv.padding[conv.rank :], 0)
    even = before == after
    uneven = [side for pair in zip(before[::-1], after[::-1], strict=True) for side in pair]
    window = (lifted(conv.stride, 1), before if even else (0,) * rank, lifted(conv.dilation, 1), conv.groups)
    channels_last = torch.channels_last_3d if rank == 3 else torch.channels_last

    def arranged(name: str, x: Any, layout: Any) -> Any:
        if name == "bias":
            return x.view(-1, *(1,) * rank)
        x = x.movedim(-1, 1) if conv.channels_last else x
        x = x.unsqueeze(2) if conv.rank == 1 else x
        x = functional.pad(x, uneven) if name == "a" and not (even or transposed) else x
        return torch.empty_like(x, memory_format=layout).copy_(x)

    def route(name: str, fused: int, layout: Any, convolve: Callable[[Tensors], Any]) -> Route:
        def bind(given: Tensors) -> Callable[[], Any]:
            t = {key: arranged(key, x, layout) for key, x in given.items()}
            return lambda: finish(convolve(t), conv.epilogue[fused:], t)

        return Route(name if layout == channels_last else f"{name} NCHW", bind, conv.epilogue[fused:])

    def plain(t: Tensors) -> Any:
        extra = lifted(getattr(conv, "output_padding", (0,) * conv.rank), 0)
        out = torch.convolution(t["a"], t["b"], None, *window[:3], transposed, extra, conv.groups)
        if transposed and not even:  # The cropping is a view, so it takes no time.
            return out[..., *(slice(start, -end or None) for start, end in zip(before, after, strict=True))]
        return out

    def with_relu(t: Tensors) -> Any:
        return torch.cudnn_convolution_relu(t["a"], t["b"], t["bias"].flatten(), *window)

    def with_residual(t: Tensors) -> Any:
        return torch.cudnn_convolution_add_relu(t["a"], t["b"], t["residual"], 1.0, t["bias"].flatten(), *window)

    native = conv.op == "conv2d" and conv.channels_last  # cuDNN's best kernels take these as they are.
    for layout in (channels_last, torch.contiguous_format)[: 1 if native else 2]:
        yield route(conv.op, 0, layout, plain)
        if conv.epilogue[:2] == ("bias", "relu") and not transposed:
            yield route("convolution_relu", 2, layout, with_relu)
        if conv.epilogue[:3] == ("bias", "residual", "relu") and not transposed:
            yield route("convolution_add_relu", 3, layout, with_residual)
