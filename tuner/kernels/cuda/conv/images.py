"""Where a convolution's pixels lie, for the families that work on images rather than on a lowered matrix."""

from typing import Any

from tuner.kernels.cuda.lib.divisor import Divisor
from tuner.kernels.family import ceil_div
from tuner.kernels.program import Expr, Program
from tuner.ops.conv2d import Conv2d


def image_sizes(conv: Conv2d) -> dict[str, int]:
    return {
        "images": conv.batch,
        "height": conv.height,
        "width": conv.width,
        "in_channels": conv.in_channels,
        "out_channels": conv.out_channels,
        "out_height": conv.out_height,
        "out_width": conv.out_width,
        "pad_top": conv.padding[0],
        "pad_left": conv.padding[1],
    }


def balanced(extent: int, most: int) -> int:
    """The smallest tile that covers the extent in as few pieces as tiles of `most` do."""
    return ceil_div(extent, ceil_div(extent, most))


class Images:
    """A stack of images, or of filters, in either layout."""

    def __init__(self, layout: str, channels: Expr, height: Expr, width: Expr) -> None:
        self.channels, self.height, self.width = channels, height, width
        self._plane_step: Expr = height * width if layout == "NCHW" else 1
        self.pixel_step: Expr = 1 if layout == "NCHW" else channels
        self.row_step = width * self.pixel_step

    @classmethod
    def inputs(cls, layout: str, s: Any) -> "Images":
        return cls(layout, s.in_channels, s.height, s.width)

    @classmethod
    def outputs(cls, layout: str, s: Any) -> "Images":
        return cls(layout, s.out_channels, s.out_height, s.out_width)

    def index(self, image: Expr, channel: Expr, y: Expr = 0, x: Expr = 0) -> Expr:
        start = image * (self.channels * self.height * self.width) + channel * self._plane_step
        return start + y * self.row_step + x * self.pixel_step


class Grid:
    """Numbers the tiles of all images. Create it outside the launch."""

    def __init__(self, p: Program, s: Any, step_h: Expr, step_w: Expr) -> None:
        self._p, self._steps = p, (step_h, step_w)
        self._down, self._across = Divisor(p, ceil_div(s.out_height, step_h)), Divisor(p, ceil_div(s.out_width, step_w))
        self.per_image = self._down.size * self._across.size
        self.count = s.images * self.per_image

    def locate(self, tile: Expr) -> tuple[Expr, Expr, Expr]:
        """The tile's image and its first output."""
        tile, column = self._across.divmod(tile)
        image, row = self._down.divmod(tile)
        return image, self._p.let(row * self._steps[0], "out_y"), self._p.let(column * self._steps[1], "out_x")
