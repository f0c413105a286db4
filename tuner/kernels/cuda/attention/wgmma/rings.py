"""The rings of queries, keys and values that lie between the producer and the warpgroups that multiply.

Each stage has a barrier that opens when its bytes have landed, and one that opens when every warp has finished with it.
"""

from typing import NamedTuple

from tuner.kernels.cuda.attention.wgmma.static import BARRIER_BYTES, StaticParams
from tuner.kernels.cuda.lib import hopper
from tuner.kernels.program import Expr, Program, select

_MAX_STAGES = 4
_RING_BARRIER_BYTES = 16 * _MAX_STAGES


class Ring:
    """One ring, and this thread's place in it."""

    def __init__(self, p: Program, barriers: Expr, start: Expr, stages: int, stage_bytes: int) -> None:
        self._p, self._barriers, self._start, self._stages, self._stage_bytes = p, barriers, start, stages, stage_bytes
        self._stage, self._parity = p.variable(0, "stage"), p.variable(0, "parity")

    @property
    def address(self) -> Expr:
        return self._start + self._stage[0] * self._stage_bytes

    @property
    def filled(self) -> Expr:
        return self._barriers + 16 * self._stage[0]

    def initialise(self, consumer_warps: int) -> None:
        for stage in range(self._stages):
            hopper.init_barrier(self._p, self._barriers + 16 * stage, 1)
            hopper.init_barrier(self._p, self._barriers + 16 * stage + 8, consumer_warps)

    def await_filled(self) -> None:
        hopper.await_barrier(self._p, self.filled, self._parity[0])

    def await_emptied(self) -> None:
        hopper.await_barrier(self._p, self.filled + 8, 1 - self._parity[0])

    def release(self, lane: Expr) -> None:
        """Tell the producer that this warp is done with the stage, and go on to the next."""
        with self._p.when(lane < 1):
            hopper.arrive(self._p, self.filled + 8)
        self.advance()

    def advance(self) -> None:
        lapped = self._p.let(self._stage[0] + 1 == self._stages, "lapped")
        self._stage[0] = select(lapped, 0, self._stage[0] + 1)
        self._parity[0] = select(lapped, 1 - self._parity[0], self._parity[0])


class Rings(NamedTuple):
    q: Ring
    k: Ring
    v: Ring
    spare_barrier: Expr

    @classmethod
    def at(cls, p: Program, static: StaticParams, shared: Expr) -> "Rings":
        """Shared memory holds the barriers and then the three rings."""
        rings: list[Ring] = []
        start = shared + BARRIER_BYTES
        for stages, rows in ((static.q_stages, static.tile_m), *2 * [(static.stages, static.tile_n)]):
            rings.append(Ring(p, shared + len(rings) * _RING_BARRIER_BYTES, start, stages, static.tile_bytes(rows)))
            start += stages * static.tile_bytes(rows)
        q, k, v = rings
        return cls(q, k, v, shared + 3 * _RING_BARRIER_BYTES)
