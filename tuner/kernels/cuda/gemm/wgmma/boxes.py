"""Cuts a convolution's output into boxes of pixels, one for each tile."""

from typing import Any, NamedTuple

from tuner.kernels.cuda.lib.divisor import Divisor
from tuner.kernels.family import ceil_div
from tuner.kernels.program import Expr, Program, every

MAX_BOX_SIDE = 256


class Box(NamedTuple):
    tiles: int
    loaded: int
    """The input pixels in one load."""
    rows: int
    """The rows of the tile that are in use, up to the box's last pixel."""
    images: int
    height: int
    width: int
    pieces: int = 1
    """How many loads, side by side, bring the box."""


def best_box(outputs: tuple[int, int, int], tile_m: int, stride: tuple[int, int], halo: tuple[int, int]) -> Box:
    """The box that covers images × height × width outputs in the fewest tiles, and then with the fewest loads."""
    images, out_height, out_width = outputs
    widest, tallest = (
        (MAX_BOX_SIDE - extra - 1) // step + 1 for step, extra in zip(stride[::-1], halo[::-1], strict=True)
    )
    boxes = []
    for width in range(min(out_width, tile_m, widest), 0, -1):
        line = width + halo[1]
        for height in range(min(out_height, (tile_m - width) // line + 1, tallest), 0, -1):
            area, rows = line * (height + halo[0]), line * (height - 1) + width
            deep = ceil_div(images, ceil_div(images, (tile_m - rows) // area + 1))
            count = ceil_div(images, deep) * ceil_div(out_height, height) * ceil_div(out_width, width)
            boxes.append(Box(count, deep * area, rows + (deep - 1) * area, deep, height, width))
    return min(boxes, key=lambda box: (box.tiles, box.loaded))


def line_box(images: int, outputs: int, tile_m: int, stride: int) -> Box:
    """A box that fills a tile from one line. With a long stride it takes several loads, since each has a limit."""
    pieces = next(
        count for count in (1, 2, 3, 4, 6, 8) if tile_m % (32 * count) == 0 and tile_m // count * stride <= MAX_BOX_SIDE
    )
    return Box(images * ceil_div(outputs, tile_m), tile_m, tile_m, 1, 1, tile_m, pieces)


class Boxes:
    """Finds a tile's box, and a row's pixel in it. Create it outside the launch."""

    def __init__(self, p: Program, s: Any) -> None:
        self._s = s
        self._by_across = Divisor(p, (s.out_width + s.box_w - 1) // s.box_w)
        self._by_down = Divisor(p, (s.out_height + s.box_h - 1) // s.box_h)
        self._by_line, self._by_lines = Divisor(p, s.box_w + s.halo_w), Divisor(p, s.box_h + s.halo_h)

    def corner(self, matrix: Expr, tile_row: Expr) -> tuple[Expr, Expr, Expr]:
        """The x, y and image of the box's first output."""
        s = self._s
        rest, across = self._by_across.divmod(tile_row)
        deep, down = self._by_down.divmod(rest)
        return across * s.box_w, down * s.box_h, matrix + deep * s.box_n

    def pixel(self, row: Expr) -> tuple[Expr, tuple[Expr, Expr, Expr]]:
        """Whether a tile's row is an output rather than halo or left over, and its x, y and image in the box."""
        s = self._s
        line, x = self._by_line.divmod(row)
        image, y = self._by_lines.divmod(line)
        return every(x < s.box_w, y < s.box_h, image < s.box_n), (x, y, image)
