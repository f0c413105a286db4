"""What transposed convolutions share, whatever their number of axes.

Input `i` adds to output `i * stride - padding + tap * dilation` under each tap. The outputs that are a whole number of
strides apart form a phase. They all take the same few taps, so each phase is an ordinary convolution at stride 1.
"""

import math
import random
from typing import TYPE_CHECKING, Any

import numpy as np
from pydantic import ValidationInfo, field_validator

from tuner.arrays import Array
from tuner.ops.lib.convolution import Convolution, offset, random_window
from tuner.ops.lib.fields import shortest_spelling
from tuner.ops.lib.product import Access, Gemm, Operands
from tuner.ops.lib.sampling import Block, Sampler

_MOST_SAMPLED_PHASES = 16


class TransposedConvolution(Convolution):
    """The base class of transposed convolutions. Sizes are the input's, and `padding` is cut off the output."""

    if TYPE_CHECKING:
        output_padding: tuple[int, ...]

    @field_validator("output_padding", check_fields=False)
    @classmethod
    def _check_output_padding(cls, extras: tuple[int, ...], info: ValidationInfo) -> tuple[int, ...]:
        if {"stride", "dilation"} <= info.data.keys():
            for extra, stride, gap in zip(extras, info.data["stride"], info.data["dilation"], strict=True):
                if extra >= max(stride, gap):
                    raise ValueError(f"{extra} is not smaller than the stride ({stride}) or the dilation ({gap})")
        return extras

    @classmethod
    def _check_span(cls, axis: int, span: int, padding: int, fields: dict[str, Any]) -> None:
        if {"stride", "output_padding"} <= fields.keys():
            name = cls.axes[axis]
            whole = (fields[name] - 1) * fields["stride"][axis] + span + fields["output_padding"][axis]
            if padding >= whole:
                raise ValueError(f"the filter gives an output {name} of {whole}, and the padding cuts off {padding}")

    @property
    def out_size(self) -> tuple[int, ...]:
        axes = zip(self.size, self.stride, self.span, self.output_padding, self.total_padding, strict=True)
        return tuple((size - 1) * stride + span + extra - padding for size, stride, span, extra, padding in axes)

    @property
    def phases(self) -> tuple[int, ...]:
        return tuple(map(min, self.stride, self.out_size))

    @property
    def phase_size(self) -> tuple[int, ...]:
        """The outputs of the first phase, along each axis. Later phases may have one fewer."""
        return tuple(-(-out // stride) for out, stride in zip(self.out_size, self.stride, strict=True))

    @property
    def tap_step(self) -> tuple[int, ...]:
        """How far apart in the filter the taps of one phase are."""
        return tuple(stride // math.gcd(stride, gap) for stride, gap in zip(self.stride, self.dilation, strict=True))

    @property
    def taps(self) -> tuple[int, ...]:
        return tuple(-(-taps // step) for taps, step in zip(self.kernel, self.tap_step, strict=True))

    @property
    def gemm(self) -> Gemm:
        """Each phase of each group is a matrix, of the size of the largest."""
        matrices, pixels = self.groups * math.prod(self.phases), self.batch * math.prod(self.phase_size)
        k = math.prod(self.taps) * self.in_channels // self.groups
        return Gemm(matrices, pixels, self.out_channels // self.groups, k)

    @property
    def flops(self) -> int:
        axes = zip(self.size, self.kernel, self.out_size, self.taps, strict=True)
        pairs = math.prod(min(size * kernel, out * taps) for size, kernel, out, taps in axes)
        return 2 * self.batch * pairs * self.in_channels * self.out_channels // self.groups

    @property
    def weight_channels(self) -> tuple[int, int]:
        return self.in_channels, self.out_channels // self.groups

    @property
    def access(self) -> Access:
        return super().access._replace(b_along_k=False)

    @property
    def _label_extras(self) -> tuple[str, ...]:
        return (f"o{shortest_spelling(self.output_padding, self.rank)}",) if any(self.output_padding) else ()

    def sample(self, sampler: Sampler) -> tuple[Array, Array, Array]:
        """Phases differ in their taps, so more of them are checked than of a batch's matrices."""
        batch, m, n, k = self.gemm
        matrices = min(batch, _MOST_SAMPLED_PHASES)
        lines = max(sampler.lines(k) // matrices, 4)
        ends = np.cumprod(self.phase_size[:0:-1], dtype=np.int64)
        rows = np.union1d(sampler.pick(m, lines), [ends - 1, m - ends])
        return sampler.pick(batch, matrices), rows, sampler.pick(n, lines)

    def operands(self, a: Block, b: Block, matrices: Array, rows: Array, columns: Array) -> Operands:
        data, weights, out = map(self._strides, self.shapes)
        depth = self.in_channels // self.groups
        group, *phase = np.unravel_index(matrices, (self.groups, *self.phases))
        image, *place = np.unravel_index(rows, (self.batch, *self.phase_size))
        channel, *turns = np.unravel_index(np.arange(self.gemm.k), (depth, *self.taps))
        pixel, taps, sources, adds = [], [], [], np.ones(1, bool)
        for axis, (stride, gap, padding) in enumerate(zip(self.stride, self.dilation, self.padding, strict=False)):
            # Where a phase is one output short, its last one is checked twice.
            last = (self.out_size[axis] - 1 - phase[axis]) // stride
            pixel.append(phase[axis] + np.minimum(place[axis], last) * stride)
            misses = (phase[axis] + padding - np.arange(self.kernel[axis]) * gap) % stride != 0
            taps.append(np.argsort(misses, kind="stable")[:, None, turns[axis]])
            source, between = np.divmod(pixel[axis][..., None] + padding - taps[axis] * gap, stride)
            sources.append(source)
            adds = adds & (between == 0) & (source >= 0) & (source < self.size[axis])
        channel = group[..., None] * depth + channel
        windows = a.at(offset(data, image[:, None], channel, *sources)) * adds
        filters = b.at(offset(weights, channel, columns[:, None], *taps))
        channels = (group * self.gemm.n + columns)[:, None]
        return Operands(windows, filters, offset(out, image, 0, *pixel)[..., None] + channels * out[1], channels)


def random_transposed_window(rng: random.Random, rank: int, longest: int) -> dict[str, Any]:
    """Like `random_window`, with more strides above 1, and often a filter that is a whole number of strides long."""
    window, strides = random_window(rng, rank, longest), [rng.choice((1, 2, 2, 2, 3, 4)) for _ in range(rank)]
    if rng.random() < 0.3:
        window["kernel"] = [stride * rng.choice((1, 2)) for stride in strides]
    return window | {"stride": strides, "output_padding": [rng.randrange(stride) for stride in strides]}
