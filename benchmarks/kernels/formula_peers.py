"""The functions of `workloads/formulas.jsonl`, line for line, as a PyTorch user would write them."""

from collections.abc import Callable
from typing import Any

import torch
from torch.nn import functional


def _channels_first(x: Any) -> Any:
    """A view of an NHWC tensor in PyTorch's order of axes, with the channels still last in memory."""
    return x.permute(0, 3, 1, 2)


def _channels_last(x: Any) -> Any:
    return x.permute(0, 2, 3, 1).contiguous()


def residual_rms_norm(x: Any, r: Any, g: Any) -> Any:
    h = x.float() + r.float()
    return (h * torch.rsqrt((h * h).mean(-1, keepdim=True) + 1e-6) * g).to(x.dtype), h.to(x.dtype)


def group_norm_silu(x: Any, g: Any, b: Any) -> Any:
    variance, mean = torch.var_mean(x.float(), (1, 3), correction=0, keepdim=True)
    return functional.silu((x - mean) * torch.rsqrt(variance + 1e-5) * g + b).to(x.dtype)


def rotary(x: Any, cosine: Any, sine: Any) -> Any:
    first, second = x.chunk(2, -1)
    return x * cosine.repeat(1, 2)[:, None] + torch.cat((-second, first), -1) * sine.repeat(1, 2)[:, None]


def upsample_and_join(x: Any, skip: Any) -> Any:
    return _channels_last(
        torch.cat((functional.interpolate(_channels_first(x), scale_factor=2), _channels_first(skip)), 1)
    )


PEERS: tuple[Callable[..., Any], ...] = (
    residual_rms_norm,
    group_norm_silu,
    lambda x: x.mean(1),
    lambda x, s: x * torch.sigmoid(s)[:, None],
    lambda x: _channels_last(functional.max_pool2d(_channels_first(x), 3, 2, 1)),
    lambda x: _channels_last(functional.avg_pool2d(_channels_first(x), 2)),
    lambda x: x.transpose(1, 2).contiguous(),
    lambda x: x.permute(2, 0, 3, 1, 4).contiguous(),
    rotary,
    upsample_and_join,
    lambda table, ids, place: functional.embedding(ids, table) + place,
    lambda x, label: functional.cross_entropy(x, label.long(), reduction="none"),
    lambda d: d.sum(0),
    lambda x: functional.pixel_shuffle(x, 2),
    lambda x: functional.normalize(x, dim=1),
    lambda a, b: (a[:, None] - b).abs().sum(-1),
)
