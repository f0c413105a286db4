"""A CPU family for the toy operator. With `faulty`, it gets only the second output wrong."""

from typing import NamedTuple

from tuner.kernels.family import Family, Footprint, Plan
from tuner.kernels.program import cast
from tuner.ops import OPERATORS


class StaticParams(NamedTuple):
    threaded: bool
    faulty: bool


def planner(workload, device):
    def plan(knobs):
        footprint = Footprint(workload.lines, 1, 8, 0, workload.lanes, workload.flops, workload.nbytes)
        static = StaticParams(bool(knobs["threaded"]), bool(knobs["faulty"]))
        return Plan(static, {"lines": workload.lines, "lanes": workload.lanes}, footprint)

    return plan


def emit(p, static, sizes):
    x, gain, y, offset, count, mixed, total = map(p.tensor, ("x", "gain", "y", "offset", "count", "mixed", "total"))
    with (p.parallel if static.threaded else p.loop)(sizes.lines) as line:
        row_sum = p.variable(float(static.faulty), "row_sum")
        with p.loop(sizes.lanes) as lane:
            at = line * sizes.lanes + lane
            mixed[at] = x[at] * gain[lane] + y[at] + offset[lane]
            row_sum[0] = row_sum[0] + mixed[at]
        total[line] = row_sum[0] * cast(count[line], "float32")


FAMILY = Family("cpu_blend", 1, (OPERATORS["blend"],), {"threaded": (0, 1), "faulty": (0, 1)}, planner, emit)
