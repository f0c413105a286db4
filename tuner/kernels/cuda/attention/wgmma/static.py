"""What is compiled into an `attention_wgmma` kernel, and the use of memory and registers that follows from it."""

from typing import NamedTuple

from tuner.kernels.cuda.attention.problem import Variant
from tuner.kernels.family import ceil_div

BARRIER_BYTES = 1024


class StaticParams(NamedTuple):
    variant: Variant
    width: int
    warpgroups: int
    tile_n: int
    stages: int
    q_stages: int
    overlap: bool
    pingpong: bool
    resident: int

    @property
    def tile_m(self) -> int:
        return 64 * self.warpgroups

    @property
    def row_bytes(self) -> int:
        """A tile lies in shared memory as panels, each with this many bytes of every row."""
        return 64 if self.width <= 32 else 128

    @property
    def panels(self) -> int:
        return ceil_div(2 * self.width, self.row_bytes)

    def tile_bytes(self, rows: int) -> int:
        return self.panels * rows * self.row_bytes

    @property
    def shared_bytes(self) -> int:
        return BARRIER_BYTES + self.tile_bytes(self.q_stages * self.tile_m + 2 * self.stages * self.tile_n)

    @property
    def traded_registers(self) -> tuple[int, int] | None:
        """The registers of a producer's and a consumer's thread, where the producer gives up some of its own."""
        return {2: (40, 232), 3: (32, 160)}.get(self.warpgroups) if self.resident == 1 else None

    @property
    def threads(self) -> int:
        """The producer can give up registers only as a whole warpgroup."""
        return 128 * self.warpgroups + (128 if self.traded_registers else 32)

    @property
    def most_registers(self) -> int:
        """What a consumer's thread can have. A quarter of a multiprocessor has 16,384 for its share of the warps."""
        if traded := self.traded_registers:
            return traded[1]
        return min(248, 512 // ceil_div(self.resident * self.threads // 32, 4) // 8 * 8)

    @property
    def held_registers(self) -> int:
        """The registers for the sums, the scores, the mask and, where they outlive the scores, the weights."""
        mask = self.variant.mask_registers(self.tile_n)
        return self.width // 2 + self.tile_n // 2 + self.overlap * self.tile_n // 4 + mask
