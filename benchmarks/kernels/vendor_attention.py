"""The ways in which PyTorch reaches cuDNN's and FlashAttention's kernels, and the answer to check ours against."""

import functools
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch.nn import functional
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.nn.attention.bias import causal_lower_right

from benchmarks.kernels.routes import Route, Tensors
from tuner.ops.attention import Attention

_BACKENDS = {
    "cuDNN": SDPBackend.CUDNN_ATTENTION,
    "flash": SDPBackend.FLASH_ATTENTION,
    "memory-efficient": SDPBackend.EFFICIENT_ATTENTION,
}


def integer_input(w: Attention, name: str) -> Any:
    """Every key is valid, and the pages are shuffled."""
    if name == "kv_lengths":
        return torch.full((w.batch,), w.kv_len, dtype=torch.int32, device="cuda")
    return torch.randperm(w.batch * w.pages, dtype=torch.int32, device="cuda").view(w.batch, w.pages)


def expected(w: Attention, tensors: Tensors) -> Any:
    """The output in float32, worked out one head at a time."""
    q, k, v = _heads_first(w, tensors)
    mask = _whole_mask(w, tensors, torch.float32)
    out = torch.empty_like(q, dtype=torch.float32)
    for head in range(w.heads):
        keys, values = (each[:, head // w.group_size].float() for each in (k, v))
        scores = q[:, head].float() @ keys.mT * w.softmax_scale + mask[:, head % mask.shape[1]]
        out[:, head] = scores.softmax(-1).nan_to_num() @ values
    return out.transpose(1, 2) if w.layout == "BSHD" else out


def routes(w: Attention) -> Iterator[Route]:
    """Each backend in each way that it can be told the causal mask. Those that it refuses raise when they are run."""
    for name, backend in _BACKENDS.items():
        yield Route(name, functools.partial(_dispatched, w, backend), ())
    if w.causal and w.q_len != w.kv_len and not (w.window or w.mask):
        yield Route("causal_lower_right", functools.partial(_lower_right, w), ())
    if w.window and not w.mask:
        yield Route("flash with a window", functools.partial(_windowed_flash, w), ())


def _heads_first(w: Attention, tensors: Tensors) -> list[Any]:
    """q, k and v as BHSD views. Pages are gathered here, off the clock."""
    if w.joint_qkv:
        return list(tensors["qkv"].transpose(1, 2).split([w.heads, w.kv_heads, w.kv_heads], 1))
    q, k, v = (tensors[name] if w.layout == "BHSD" else tensors[name].transpose(1, 2) for name in "qkv")
    if w.page_size:
        k, v = (tensors[name][tensors["page_table"]].flatten(1, 2)[:, : w.kv_len].transpose(1, 2) for name in "kv")
    return [q, k, v]


def _whole_mask(w: Attention, tensors: Tensors, dtype: Any) -> Any:
    mask = tensors.get("mask", torch.zeros(1, 1, 1, 1, device="cuda")).to(dtype)
    if not w.causal:
        return mask
    behind = torch.arange(w.kv_len - w.q_len, w.kv_len, device="cuda")[:, None] - torch.arange(w.kv_len, device="cuda")
    return torch.where((behind >= 0) & (behind < (w.window or w.kv_len)), mask, -torch.inf)


def _dispatched(w: Attention, backend: Any, tensors: Tensors) -> Callable[[], Any]:
    q, k, v = _heads_first(w, tensors)
    options = {"scale": w.softmax_scale, "enable_gqa": w.group_size > 1}
    if w.causal and w.q_len == w.kv_len and not (w.window or w.mask):
        options["is_causal"] = True
    elif w.causal or w.mask:
        # The rows are padded to 16 bytes, which the backends need to read a mask in place.
        mask = _whole_mask(w, tensors, q.dtype)
        options["attn_mask"] = functional.pad(mask, (0, -w.kv_len % 8))[..., : w.kv_len]

    def run() -> Any:
        with sdpa_kernel(backend):
            return functional.scaled_dot_product_attention(q, k, v, **options)

    return run


def _lower_right(w: Attention, tensors: Tensors) -> Callable[[], Any]:
    q, k, v = _heads_first(w, tensors)
    options = {"scale": w.softmax_scale, "enable_gqa": w.group_size > 1}
    return functools.partial(
        functional.scaled_dot_product_attention, q, k, v, causal_lower_right(w.q_len, w.kv_len), **options
    )


def _windowed_flash(w: Attention, tensors: Tensors) -> Callable[[], Any]:
    q, k, v = (each.transpose(1, 2) for each in _heads_first(w, tensors))
    options = {"scale": w.softmax_scale, "window_size_left": (w.window or w.kv_len) - 1, "window_size_right": 0}
    forward = torch.ops.aten._flash_attention_forward
    return functools.partial(forward, q, k, v, None, None, w.q_len, w.kv_len, 0.0, True, False, **options)
