import dataclasses
import math

import pytest

from tests.tuner.faults import CPU
from tuner import transfer
from tuner.records import Config
from tuner.search.space import Space
from tuner.workload import parse_workload


def matmul(m, n, k, **fields):
    return parse_workload({"op": "matmul", "m": m, "n": n, "k": k, **fields})


@pytest.fixture(scope="module")
def space():
    return Space(matmul(40, 24, 50), CPU.device)


def test_the_space_is_every_setting_that_has_a_plan(space):
    fresh = Space(space.workload, space.device)
    settings = (Config.of(name, knobs) for name, family in fresh.families.items() for knobs in family.settings())
    assert sorted(space.configs) == sorted(filter(fresh.plan, settings))


def test_a_config_from_a_larger_shape_is_refitted(space):
    misfits = [c for c in Space(matmul(900, 900, 900), CPU.device).configs[::7] if not space.plan(c)]
    refitted = [config for config in map(space.refit, misfits) if config]
    assert len(refitted) > len(misfits) / 2 and set(refitted) <= set(space.configs)


def test_a_config_from_another_version_of_its_family_is_refitted_and_an_unknown_family_is_not(space):
    config = space.configs[0]
    stale = Config.of(config.family, {**config.knobs, "retired": 3})
    assert space.plan(stale) is None and space.refit(stale) == config
    assert space.refit(Config.of("retired", {})) is None


def test_adjacent_configs_are_valid_and_differ_in_one_knob(space):
    config = space.configs[len(space.configs) // 2]
    steps = space.adjacent(config)
    assert steps and all(space.plan(step) and len(set(step.settings) - set(config.settings)) == 1 for step in steps)


def test_a_pointwise_convolution_lies_on_its_matmul_and_far_from_another_type():
    sizes = {"height": 14, "width": 14, "in_channels": 256, "out_channels": 64, "kernel": 1}
    conv = parse_workload({"op": "conv2d", **sizes, "layout": "NHWC", "dtype": "float16"})
    others = [(196, "float16"), (392, "float16"), (196, "float32")]
    same, taller, wider_type = (
        transfer.distance(conv, matmul(m, 64, 256, transpose_b=True, dtype=t)) for m, t in others
    )
    assert same == 0 < taller < wider_type
    softmax = parse_workload({"op": "softmax", "rows": 196, "cols": 64})
    assert transfer.distance(conv, softmax) == math.inf
    assert len(transfer.coordinates(softmax)) == len(transfer.coordinates(conv)) == transfer.DIMENSIONS


def test_only_the_same_device_and_toolchain_are_at_no_distance():
    changes = [{}, {"toolchain": "older"}, {"model": "other"}, {"arch": "other"}, {"kind": "cuda"}]
    distances = [transfer.device_distance(CPU.device, dataclasses.replace(CPU.device, **change)) for change in changes]
    assert distances == sorted(set(distances)) and (distances[0], distances[-1]) == (0, math.inf)
