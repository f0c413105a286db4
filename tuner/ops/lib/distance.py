"""How far apart two workloads are, for a search that wants to start from the nearest."""

import math

from tuner.ops.lib.workload import Workload
from warmtune._runtime.dtypes import DTYPES


def distance(a: Workload, b: Workload) -> float:
    return math.dist(a.coordinates, b.coordinates) if a.group == b.group else math.inf


def type_coordinate(dtype: str) -> float:
    """The log of an element's size in bytes."""
    return math.log2(DTYPES[dtype].bits / 8)


def alignment_coordinate(dtype: str, *runs: int) -> float:
    """The log of the widest load, up to 16 bytes, that divides each of these runs of contiguous elements."""
    return math.log2(math.gcd(128, *(run * DTYPES[dtype].bits for run in runs)) / 8)
