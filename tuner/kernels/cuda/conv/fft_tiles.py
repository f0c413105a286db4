"""The two-dimensional transforms that the FFT families share, for one square tile of a few neighbouring channels.

Each thread transforms whole columns in its registers, straight from global memory, where all outside the image is
zero. Shared memory transposes the half spectrum, and each thread then transforms one row of it.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

from tuner.kernels.cuda.conv.butterflies import CYCLIC, REAL, transform
from tuner.kernels.cuda.conv.images import Images, image_sizes
from tuner.kernels.cuda.lib import ptx
from tuner.kernels.cuda.lib.epilogue import Epilogue
from tuner.kernels.cuda.lib.launch import Position, launch
from tuner.kernels.cuda.lib.vectors import Pointer, Vectors, fetch_bias, store_run
from tuner.kernels.family import Knobs, ceil_div
from tuner.kernels.program import Array, Expr, Program, every, minimum, select, within
from tuner.ops.conv2d import Conv2d
from warmtune._runtime.device import Device

KNOBS = {"transform": (8, 16, 24, 32, 36, 48, 64, 72), "planes": (1, 2, 3, 4, 8, 16)}
_MOST_WASTE = 1.8
"""A size is not offered where it transforms this many times the points that the best one does."""


class Tiles(NamedTuple):
    dtype: str
    layout: str
    epilogue: tuple[str, ...]
    size: int
    planes: int

    @property
    def threads(self) -> int:
        """A block has one thread for each row of each half spectrum."""
        return self.planes * self.size // 2

    @property
    def points(self) -> int:
        return self.size * self.size // 2

    @property
    def pitch(self) -> int:
        """The pitch is an odd multiple of 16 bytes, so that neighbouring threads read from different banks."""
        return 8 * self.size + 16

    @property
    def shared_bytes(self) -> int:
        return self.threads * self.pitch

    @property
    def registers(self) -> int:
        return 2 * self.size + 24

    def launch(self, p: Program, blocks: Expr) -> Any:
        warps = 4 * min(512 // self.registers, 8)  # each quarter of a multiprocessor has its own registers
        return launch(p, blocks, self.threads, self.shared_bytes, resident=max(1, warps // ceil_div(self.threads, 32)))


def suits_fft(workload: Conv2d) -> bool:
    if workload.dtype == "int8":
        return False
    fewest_taps = 9 if workload.dtype == "float32" and workload.groups == 1 else 25
    return workload.stride == workload.dilation == (1, 1) and workload.kernel[0] * workload.kernel[1] >= fewest_taps


def _step(conv: Conv2d, axis: int, size: int) -> int:
    """The outputs that a tile gives along an axis. In a lone tile, the padding at one edge also serves the other."""
    extent, outputs = (conv.height, conv.out_height) if axis == 0 else (conv.width, conv.out_width)
    if max(extent + max(conv.padding[axis::2]), outputs, conv.kernel[axis]) <= size:
        return outputs
    return size - conv.kernel[axis] + 1


def tile_planner(conv: Conv2d, device: Device) -> Callable[[Knobs], tuple[Tiles, dict[str, int], int] | None]:
    """Make a function that gives a setting's static parameters, its sizes and the tiles of one image."""
    taps = conv.kernel[0] * conv.kernel[1]
    steps = {size: (_step(conv, 0, size), _step(conv, 1, size)) for size in KNOBS["transform"]}
    counts = {
        size: ceil_div(conv.out_height, down) * ceil_div(conv.out_width, across)
        for size, (down, across) in steps.items()
        if min(down, across) > 0
    }
    planes_per_tile, filters = conv.batch * (conv.in_channels + conv.out_channels), conv.tensors[1].size // taps
    points = {size: size**2 * (count * planes_per_tile + filters) for size, count in counts.items()}
    whole = min((size for size, count in counts.items() if count == 1), default=max(steps))

    def plan(knobs: Knobs) -> tuple[Tiles, dict[str, int], int] | None:
        size = knobs["transform"]
        tiles = Tiles(conv.dtype, conv.layout, conv.epilogue, size, knobs["planes"])
        if size not in counts or size > whole or points[size] > _MOST_WASTE * min(points.values()):
            return None
        if not 32 <= tiles.threads <= 256 or tiles.shared_bytes > device.shared_bytes:
            return None
        sizes = {
            "kernel_h": conv.kernel[0],
            "kernel_w": conv.kernel[1],
            "step_h": steps[size][0],
            "step_w": steps[size][1],
        }
        return tiles, image_sizes(conv) | sizes, counts[size]

    return plan


class Transformer:
    """One block's share of the transforms. A thread's row is frequency `self.frequency` of plane `self.plane`."""

    def __init__(self, p: Program, tiles: Tiles, at: Position) -> None:
        self._p, self._tiles, self._at = p, tiles, at
        self.frequency, self.plane = p.divmod(at.thread, tiles.planes)

    def _column(self, turn: Expr) -> tuple[Expr, Expr, Expr]:
        """The plane, the x and the shared address of a thread's column.

        Neighbouring threads read neighbouring elements.
        """
        p, tiles = self._p, self._tiles
        task = turn * tiles.threads + self._at.thread
        plane, x = p.divmod(task, tiles.size) if tiles.layout == "NCHW" else p.divmod(task, tiles.planes)[::-1]
        return plane, x, p.let(self._at.shared + plane * tiles.pitch + x * 8, "column")

    def _move_column(self, values: Array, address: Expr, *, store: bool) -> None:
        p, tiles = self._p, self._tiles
        with p.unrolled(tiles.size // 2) as y:
            pair, place = [values[y], values[tiles.size // 2 + y]], address + y * tiles.planes * tiles.pitch
            ptx.store_shared(p, place, pair) if store else ptx.load_shared(p, pair, place)

    def _move_row(self, values: Array, *, store: bool) -> None:
        p, size = self._p, self._tiles.size
        with p.unrolled(size // 2) as x:
            quad = [values[2 * x + step + part] for step in (0, 1) for part in (0, size)]
            place = self._at.shared + self._at.thread * self._tiles.pitch + x * 16
            ptx.store_shared(p, place, quad) if store else ptx.load_shared(p, quad, place)

    def forward(self, channel: Expr, choose: Callable[[Callable[..., None]], None]) -> Array:
        """This thread's row of the spectrum of a tile, for the planes from `channel` on.

        `choose` names the tile by calling its argument with a tensor, its `Images`, an image, a top and a left. It may
        do so in several branches, which then share the code of the transforms.
        """
        p, size = self._p, self._tiles.size
        with p.loop(2, "turn") as turn:
            plane, x, address = self._column(turn)
            column = Vectors(p, self._tiles.dtype, 1, size, "column")

            def read(tensor: Array, images: Images, image: Expr, top: Expr, left: Expr) -> None:
                exists = every(within(left + x, images.width), channel + plane < images.channels)
                height = p.let(select(exists, images.height, 0), "height")
                source = Pointer(p, tensor, images.index(image, channel + plane, top, left + x))
                with p.unrolled(size) as y:
                    column.load(y, source + y * images.row_step, within(top + y, height))

            choose(read)
            values = column.widened()
            transform(p, values, size // 2, REAL)
            self._move_column(values, address, store=True)
        ptx.sync_block(p)
        values = p.array("float32", 2 * size, "row")
        self._move_row(values, store=False)
        transform(p, values, size, CYCLIC)
        return values

    def backward(
        self, row: Array, epilogue: Epilogue, s: Any, channel: Expr, image: Expr, out_y: Expr, out_x: Expr
    ) -> None:
        """Transform this thread's row of a spectrum back, and store the outputs that did not wrap round."""
        p, tiles, outputs = self._p, self._tiles, Images.outputs(self._tiles.layout, s)
        transform(p, row, tiles.size, CYCLIC, inverse=True)
        self._move_row(row, store=True)
        ptx.sync_block(p)
        height = p.let(minimum(s.step_h, s.out_height - out_y), "height")
        with p.loop(2, "turn") as turn:
            plane, x, address = self._column(turn)
            with p.when(every(x < s.step_w, out_x + x < s.out_width, channel + plane < s.out_channels)):
                bias = fetch_bias(p, epilogue, channel + plane)
                values = p.array("float32", tiles.size, "values")
                self._move_column(values, address, store=False)
                transform(p, values, tiles.size // 2, REAL, inverse=True)
                target = p.let(outputs.index(image, channel + plane, out_y, out_x + x), "target")
                with p.unrolled(tiles.size) as y:
                    value = values[y] * (1 / tiles.points)
                    store_run(p, epilogue, [value], target, y * outputs.row_step, bias, every(y < s.step_h, y < height))
