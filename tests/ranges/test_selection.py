"""Which configs a range keeps, given their latencies."""

from contextlib import nullcontext
from types import SimpleNamespace

import pytest
import tvm_ffi

from tests.fixtures import CPU, matmul
from tests.tuner.kernels.cuda_check import H100
from tuner.kernels import families
from tuner.kernels.compiler import write_program
from tuner.kernels.space import KernelSpace
from tuner.ops import parse_workload
from tuner.ranges import linking, survey
from tuner.ranges.covering import cover
from tuner.ranges.paths import packing
from tuner.ranges.selection import choose_pieces
from tuner.records import Config, Trial
from tuner.task import Neighbour

RANGE = parse_workload(matmul("300..1200", 512, 256, transpose_b=True, constant_weights=True))
SHARED = {"pack_weights": 1, "raster": 0, "stage_input": 0, "tile_k": 256, "tile_n": 128}
NARROW, TALL, WIDE = (
    Config.of("cpu_gemm", SHARED | dict(zip(("register_m", "register_n", "tile_m"), knobs, strict=True)))
    for knobs in ((6, 2, 48), (6, 2, 256), (4, 3, 48))
)


def chosen(timed, excluded=(), ranged=RANGE):
    def guesses(sizes):
        return KernelSpace(ranged.at(sizes), CPU).sample()

    return choose_pieces(ranged, CPU, {(m,): found for m, found in timed.items()}, guesses, set(excluded))


def described(pieces):
    return [(dict(piece.up_to)["m"], piece.config) for piece in pieces]


def test_a_size_gets_the_winner_of_the_next_larger_one_unless_that_merely_ties():
    timed = {400: {NARROW: 10, TALL: 12}, 800: {NARROW: 24, TALL: 20}, 1200: {NARROW: 30, TALL: 30.3}}
    assert described(chosen(timed)) == [(400, NARROW), (800, TALL), (1200, NARROW)]
    assert described(chosen(timed | {800: {NARROW: 20.2, TALL: 20}})) == [(1200, NARROW)]
    assert described(chosen(timed, [NARROW])) == [(1200, TALL)]


@pytest.mark.parametrize(("narrow_us", "copies"), [(9, 1), (5, 2)])
def test_a_second_copy_of_the_weights_must_earn_its_memory(narrow_us, copies, tmp_path):
    timed = {400: {NARROW: narrow_us, WIDE: 10}, 600: {TALL: 1.5 * narrow_us, WIDE: 15}, 1200: {NARROW: 60, WIDE: 30}}
    covering = cover(RANGE, CPU, chosen(timed))
    binaries, packed_bytes = linking.lay_out(covering, linking.binary_orders(covering, tmp_path))
    assert sum(binary.prepares for binary in binaries.values()) == copies == packed_bytes // (4 * 512 * 256)


def test_sizes_that_no_timed_config_fits_get_another():
    ranged = parse_workload(matmul("1..400", 512, 256, transpose_b=True, constant_weights=True))
    pieces = chosen({400: {TALL: 10}}, ranged=ranged)
    assert pieces[0].config == TALL and len(pieces) > 1
    assert cover(ranged, CPU, pieces).first_open((400,)) is None


IMAGE = {"op": "conv2d", "height": 28, "width": 28, "in_channels": 64, "out_channels": 64, "kernel": 3}
IMAGE |= {"layout": "NHWC", "dtype": "float16"}
INT4 = {"op": "dequant_matmul", "m": 8, "n": 256, "k": 512, "weights": "int4", "group_size": 128, "dtype": "float16"}
PACKED = {
    "cpu_gemm": IMAGE,
    "cpu_depthwise": IMAGE | {"groups": 64},
    "cpu_linear": INT4,
    "wgmma": IMAGE | {"layout": "NCHW"},
    "wgmma_dequant": INT4,
}
SHARING = [each.name for kind in ("cpu", "cuda") for each in families(kind).values() if each.packing_knobs is not None]


@pytest.mark.parametrize("family", SHARING)
def test_configs_that_agree_on_their_packing_knobs_have_one_prepare(family):
    workload = parse_workload(PACKED[family] | {"constant_weights": True})
    space, groups = KernelSpace(workload, CPU if family.startswith("cpu") else H100), {}
    for config in (config for config in space.sample() if config.family == family):
        groups.setdefault(packing(config, space.kernel(config)), []).append(space.kernel(config))
    first, *_, last = max(groups.values(), key=len)
    programs = (write_program(each, generic=True, constants=each.runtime_params) for each in (first, last))
    assert len({tvm_ffi.structural_hash(program["prepare"]) for program in programs}) == 1


def test_the_survey_passes_over_a_config_that_wins_only_at_round_sizes(monkeypatch):
    def latency_us(config, m):
        return m * {NARROW: 1.3 if m % 2 else 1.0, TALL: 1.06}.get(config, 2.0)

    def executor(pools, space, binaries):
        def measure(config, best_us):
            return SimpleNamespace(measurements=[SimpleNamespace(latency_us=latency_us(config, space.workload.m))])

        methods = {"has": lambda _: True, "compile": lambda _: SimpleNamespace(status="ok"), "end_search": lambda: None}
        return nullcontext(SimpleNamespace(space=space, measure=measure, **methods))

    monkeypatch.setattr(survey, "LiveExecutor", executor)
    trials = tuple(Trial(config, 0, "seed", "ok", latency_us(config, 1200), 0.0) for config in (NARROW, TALL))
    found = survey.Survey(RANGE, CPU, [Neighbour(RANGE.largest, CPU, 0.0, trials)], None)
    found.run(SimpleNamespace(binaries=None), lambda outcome: outcome, lambda: True)
    pieces = choose_pieces(RANGE, CPU, found.latencies, found.best_guesses, set())
    assert described(pieces) == [(300, NARROW), (1200, TALL)]
