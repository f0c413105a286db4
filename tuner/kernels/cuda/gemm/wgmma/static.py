"""What is compiled into a `wgmma` kernel, and the layout of shared memory that follows from it."""

import math
from typing import Any, NamedTuple

from tuner.kernels.cuda.gemm.finish import Output
from tuner.kernels.cuda.gemm.wgmma.repack import Repack
from tuner.kernels.family import round_up
from warmtune._runtime.dtypes import size_in_bytes

MAX_STAGES = 32
BARRIER_BYTES = 1024
TABLE_OFFSET = 576
"""Where the barriers really end."""
SWIZZLE_PERIOD = 1024


class StaticParams(NamedTuple):
    dtype: str
    output: Output
    windowed: bool
    """Whether there is a filter window, which a matmul and a pointwise convolution lack."""
    halo: bool
    k_major: tuple[bool, bool]
    repacks: tuple[Repack | None, Repack | None]
    tile_m: int
    tile_n: int
    k_bytes: int
    warpgroups: int
    pingpong: bool
    cluster: tuple[int, int]
    slots: int
    """How many chunks of an output tile can wait in shared memory for the copy engine; 0 if threads store the tile."""
    resident: int
    shared_bytes: int
    volume: bool
    """The convolution has three axes."""
    grouped: bool
    transposed: bool
    pieces: int
    """How many loads bring one box of the input."""
    variation: Any = None
    """The static parameters of a family that varies this kernel."""
    extra_registers: int = 0
    """What a variation's threads hold besides their sums."""
    table_bytes: int = 0
    """The shared memory that a variation keeps after the barriers."""
    swapped: bool = False
    """The weights are the first operand, so a tile's rows are the output's columns."""
    uneven: bool = False
    """Tiles differ in their steps, for a reason other than the phases of a transposed convolution."""

    @property
    def persistent(self) -> bool:
        """Whether a block takes tile after tile. A swapped product that is not split stores from its registers."""
        return self.slots > 0 or (self.swapped and self.output.split == "none")

    @property
    def counts_steps(self) -> bool:
        return self.transposed or self.uneven

    @property
    def five_axes(self) -> bool:
        """Whether images have a fifth axis, which steps by one group's channels. It picks a volume, group and phase."""
        return self.volume or self.grouped or self.transposed

    @property
    def out_n(self) -> int:
        """The columns of output that a tile gives."""
        return self.tile_n // self.output.products

    @property
    def depth(self) -> int:
        return self.k_bytes // size_in_bytes(self.dtype)

    @property
    def teams(self) -> int:
        """A team is the warpgroups that share a tile."""
        return 2 if self.pingpong else 1

    @property
    def team_threads(self) -> int:
        return 128 * self.warpgroups // self.teams

    @property
    def bands(self) -> int:
        """How many 64-row bands of the tile a warpgroup multiplies."""
        return self.tile_m * 2 // self.team_threads

    @property
    def sums(self) -> int:
        return self.bands * self.tile_n // 2

    @property
    def trades_registers(self) -> bool:
        """The producer can give up its registers only as a whole warpgroup."""
        return self.warpgroups == 2 and self.sums + self.extra_registers > 96 and self.persistent

    @property
    def threads(self) -> int:
        return 128 * self.warpgroups + (128 if self.trades_registers else 32)

    @property
    def cluster_blocks(self) -> int:
        return self.cluster[0] * self.cluster[1]

    @property
    def panel_n(self) -> int:
        """Where b is contiguous along n, it is loaded in panels this wide."""
        return math.gcd(self.tile_n, 64)

    @property
    def chunk_n(self) -> int:
        """The copy engine stores a tile in chunks this wide."""
        return math.gcd(self.out_n, 128 // size_in_bytes(self.output.dtype))

    @property
    def chunk_bytes(self) -> int:
        return self.tile_m * self.chunk_n * size_in_bytes(self.output.dtype)

    @property
    def staged(self) -> tuple[int, int]:
        """The rows and columns of a tile that threads store. Its columns are neighbours in the output."""
        return (self.tile_n, self.tile_m) if self.output.channels_first or self.swapped else (self.tile_m, self.tile_n)

    @property
    def b_bytes(self) -> int:
        return self.tile_n * self.k_bytes

    @property
    def slots_offset(self) -> int:
        """Shared memory holds, in order: barriers, the bias or a table, the output's slots, a's ring and b's ring."""
        bias_bytes = 4 * self.teams * self.tile_n if self.slots and "bias" in self.output.epilogue else 0
        return round_up(max(BARRIER_BYTES + bias_bytes, TABLE_OFFSET + self.table_bytes), SWIZZLE_PERIOD)

    @property
    def ring_offset(self) -> int:
        return self.slots_offset + self.teams * self.slots * self.chunk_bytes
