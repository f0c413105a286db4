"""The ways in which PyTorch reaches cuBLAS, cuBLASLt and cuDNN for a workload, and the answer to check ours against."""

import functools
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
from torch.nn import functional

from benchmarks.kernels import vendor_attention
from benchmarks.kernels.routes import Route, Tensors
from tuner.ops import Workload
from tuner.ops.attention import Attention
from tuner.ops.conv2d import Conv2d
from tuner.ops.matmul import Matmul
from tuner.ops.rowwise import Rowwise

_ACTIVATIONS = {
    "relu": torch.relu_,
    "relu6": functools.partial(functional.relu6, inplace=True),
    "gelu": functional.gelu,
    "silu": functools.partial(functional.silu, inplace=True),
}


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
            scale = workload.features.reduction**-0.5 if name == "b" else 1.0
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
    torch.backends.cudnn.benchmark = False
    wide = {name: t.float() if t.is_floating_point() else t.double() for name, t in tensors.items()}
    out = next(routes(workload)).bind(wide)()
    return out.permute(0, 2, 3, 1) if isinstance(workload, Conv2d) and workload.layout == "NHWC" else out


def routes(workload: Workload) -> Iterator[Route]:
    """The plain route first, then those that fuse more or use another layout."""
    if isinstance(workload, Attention):
        return vendor_attention.routes(workload)
    if isinstance(workload, Rowwise):
        return iter([Route(workload.op, functools.partial(_rowwise, workload), ())])
    if isinstance(workload, Matmul):
        return _matmul_routes(workload)
    assert isinstance(workload, Conv2d)
    return _conv_routes(workload)


def _rowwise(workload: Rowwise, t: Tensors) -> Callable[[], Any]:
    if workload.op == "softmax":
        return lambda: torch.softmax(t["x"], -1)
    scales = [t[name] for name in ("gamma", "beta") if name in t]
    return lambda: getattr(functional, workload.op)(t["x"], (workload.cols,), *scales, eps=workload.eps)


def _finish(out: Any, steps: Sequence[str], t: Tensors) -> Any:
    for step in steps:
        out = out.add_(t[step]) if step in t else _ACTIVATIONS[step](out)
    return out


def _matmul_routes(matmul: Matmul) -> Iterator[Route]:
    def route(name: str, fused: int, product: Callable[[Any, Any, Tensors], Any]) -> Route:
        def bind(t: Tensors) -> Callable[[], Any]:
            a, b = t["a"].mT if matmul.transpose_a else t["a"], t["b"].mT if matmul.transpose_b else t["b"]
            return lambda: _finish(product(a, b, t), matmul.epilogue[fused:], t)

        return Route(name, bind, matmul.epilogue[fused:])

    yield route("matmul", 0, lambda a, b, _: torch._int_mm(a, b) if a.dtype == torch.int8 else a @ b)
    if matmul.batch > 1 or matmul.dtype == "int8" or matmul.epilogue[:1] != ("bias",):
        return
    yield route("addmm", 1, lambda a, b, t: torch.addmm(t["bias"], a, b))
    if matmul.epilogue[1:2] in (("relu",), ("gelu",)):  # cuBLASLt's gelu is the cheaper tanh form
        gelu = matmul.epilogue[1] == "gelu"
        yield route("addmm_activation", 2, lambda a, b, t: torch._addmm_activation(t["bias"], a, b, use_gelu=gelu))


def _conv_routes(conv: Conv2d) -> Iterator[Route]:
    top, left, bottom, right = conv.padding
    even = (top, left) == (bottom, right)
    window = (conv.stride, (top, left) if even else (0, 0), conv.dilation, conv.groups)

    def route(name: str, fused: int, layout: Any, convolve: Callable[[Tensors], Any]) -> Route:
        def bind(given: Tensors) -> Callable[[], Any]:
            t = {
                key: x.permute(0, 3, 1, 2) if x.dim() == 4 and conv.layout == "NHWC" else x for key, x in given.items()
            }
            t["a"] = t["a"] if even else functional.pad(t["a"], (left, right, top, bottom))
            t = {key: x.contiguous(memory_format=layout) if x.dim() == 4 else x[:, None, None] for key, x in t.items()}
            return lambda: _finish(convolve(t), conv.epilogue[fused:], t)

        return Route(name if layout == torch.channels_last else f"{name} NCHW", bind, conv.epilogue[fused:])

    def with_relu(t: Tensors) -> Any:
        return torch.cudnn_convolution_relu(t["a"], t["b"], t["bias"].flatten(), *window)

    def with_residual(t: Tensors) -> Any:
        return torch.cudnn_convolution_add_relu(t["a"], t["b"], t["residual"], 1.0, t["bias"].flatten(), *window)

    for layout in (torch.channels_last, torch.contiguous_format)[: 1 if conv.layout == "NHWC" else 2]:
        yield route("conv2d", 0, layout, lambda t: functional.conv2d(t["a"], t["b"], None, *window))
        if conv.epilogue[:2] == ("bias", "relu"):
            yield route("convolution_relu", 2, layout, with_relu)
        if conv.epilogue[:3] == ("bias", "residual", "relu"):
            yield route("convolution_add_relu", 3, layout, with_residual)
