"""PyTorch's routes for the quantised and grouped products, inputs for them, and the answers to check ours against."""

import functools
import random
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch.nn import functional

from benchmarks.kernels.routes import Route, Tensors, finish
from tuner.ops.dequant_matmul import DEFAULT_ZEROS, DequantMatmul
from tuner.ops.grouped_matmul import GroupedMatmul
from tuner.ops.lib.draws import Between
from tuner.ops.lib.linear import Linear
from tuner.ops.scaled_matmul import SCALE_BLOCK, ScaledMatmul
from warmtune._runtime.dtypes import FP8


def input_sets(w: Linear, device: str = "cuda") -> dict[str, Tensors]:
    """Random inputs. A grouped product has two sets: with even counts, and with counts that follow Zipf's law."""
    tensors = {}
    for given in w.inputs:
        dtype = getattr(torch, given.dtype)
        if isinstance(given.draw, Between):
            values = torch.empty(given.shape, device=device).uniform_(given.draw.low, given.draw.high)
        elif "int" in given.dtype:
            values = torch.randint(256, given.shape, device=device, dtype=torch.int16)
        else:
            values = torch.randn(given.shape, device=device).mul_(64 if given.dtype == FP8 else w.k**-0.25)
        tensors[given.name] = values.to(dtype)
    if not isinstance(w, GroupedMatmul):
        return {"": tensors}
    ranks = random.Random(0).sample(range(1, w.groups + 1), w.groups)
    shares = {"even": torch.ones(w.groups).cumsum(0), "skewed": (1 / torch.tensor(ranks)).cumsum(0)}
    return {name: tensors | {"ends": (x / x[-1] * w.m).round().int().to(device)} for name, x in shares.items()}


def expected(w: Linear, t: Tensors) -> Any:
    """The product of the decoded operands, in float32."""
    if isinstance(w, GroupedMatmul):
        parts = t["a"].tensor_split(t["ends"][:-1].tolist())
        return torch.cat([rows.float() @ weights.float().T for rows, weights in zip(parts, t["b"], strict=True)])
    if isinstance(w, DequantMatmul):
        return finish(t["a"].float() @ _dequantised(w, t).T, w.epilogue, t)
    assert isinstance(w, ScaledMatmul)
    a_scale, b_scale = t["a_scale"][:, None], t["b_scale"][:, None]
    if w.scaling == "block":
        a_scale, b_scale = (t[name].repeat_interleave(SCALE_BLOCK, 1)[:, : w.k] for name in ("a_scale", "b_scale"))
        b_scale = b_scale.repeat_interleave(SCALE_BLOCK, 0)[: w.n]
    return finish((t["a"].float() * a_scale) @ (t["b"].float() * b_scale).T, w.epilogue, t)


def routes(w: Linear) -> Iterator[Route]:
    if isinstance(w, GroupedMatmul):
        yield Route("_grouped_mm", lambda t: lambda: torch._grouped_mm(t["a"], t["b"].mT, t["ends"]), ())
    elif isinstance(w, DequantMatmul):
        yield Route(f"matmul in {w.dtype}", functools.partial(_bind_unquantised, w), w.epilogue)
    elif isinstance(w, ScaledMatmul) and w.operands == "int8":
        torch.compiler.reset()  # After a few shapes, PyTorch would stop compiling the same function.
        scale = torch.compile(functools.partial(_scale_sums, w), dynamic=False)
        yield Route("_int_mm", lambda t: lambda: scale(torch._int_mm(t["a"], t["b"].T), t), ("scales",))
    elif isinstance(w, ScaledMatmul):
        yield Route("_scaled_mm", functools.partial(_bind_scaled, w, 0, 0), w.epilogue)
        paddings = {(-w.m % 4, 0), (-w.m % 4, -w.n % SCALE_BLOCK)} - {(0, 0)} if w.scaling == "block" else ()
        for rows, columns in sorted(paddings):
            yield Route("_scaled_mm, padded", functools.partial(_bind_scaled, w, rows, columns), w.epilogue)


def _dequantised(w: DequantMatmul, t: Tensors) -> Any:
    stored = torch.stack((t["b"] & 15, t["b"] >> 4), -1) if w.bits == 4 else t["b"]
    zero = t["zero"][..., None] if w.zero_points else DEFAULT_ZEROS[w.bits]
    return ((stored.reshape(w.n, -1, w.group_size).float() - zero) * t["scale"][..., None]).reshape(w.n, w.k)


def _bind_unquantised(w: DequantMatmul, t: Tensors) -> Callable[[], Any]:
    """The weights are decoded off the clock."""
    weights = _dequantised(w, t).to(t["a"].dtype)
    return lambda: finish(t["a"] @ weights.T, w.epilogue, t)


def _scale_sums(w: ScaledMatmul, sums: Any, t: Tensors) -> Any:
    return finish(sums * t["a_scale"][:, None] * t["b_scale"], w.epilogue, t).to(getattr(torch, w.dtype))


def _bind_scaled(w: ScaledMatmul, more_rows: int, more_columns: int, t: Tensors) -> Callable[[], Any]:
    """cuBLAS takes block scales only for some sizes, and in its own order. They are arranged off the clock."""
    a, b = (
        functional.pad(t[name].view(torch.uint8), (0, 0, 0, more)).view(t[name].dtype)
        for name, more in (("a", more_rows), ("b", more_columns))
    )
    scales = t["a_scale"][:, None], t["b_scale"][None]
    if w.scaling == "block":
        scales = functional.pad(t["a_scale"], (0, 0, 0, more_rows)).T.contiguous().T, t["b_scale"].T
    product = functools.partial(torch._scaled_mm, a, b.T, *scales, out_dtype=getattr(torch, w.dtype))
    return lambda: finish(product(use_fast_accum=False)[: w.m, : w.n], w.epilogue, t)
