"""Seeded random workloads and configs for any CUDA family, found by asking its planner what it serves."""

import math
import random

from pydantic import ValidationError

from tuner.kernels import families
from tuner.records import Config
from tuner.workload import parse_workload

_STEPS = ("bias", "residual", "relu", "relu6", "gelu", "silu")


def random_case(name, seed, device, *, max_flops, max_elements):
    """A workload within the limits and a config of the family that fits it; None if the device rules the family out."""
    family, rng = families("cuda")[name], random.Random(f"{name} {seed}")
    for _ in range(20_000):
        try:
            workload = parse_workload(rng.choice((_matmul, _conv, _conv, _rowwise))(rng))
        except ValidationError:
            continue
        if workload.flops > max_flops or max(tensor.size for tensor in workload.tensors) > max_elements:
            continue
        if (planner := family.planner(workload, device)) is None:
            continue
        for _ in range(300):
            knobs = {knob: rng.choice(values) for knob, values in family.knobs.items()}
            plan = planner(knobs)
            if plan is not None and plan.footprint.flops <= 16 * max_flops:
                return workload, Config.of(name, knobs)
    return None


def _size(rng, largest, multiple=1):
    """Each order of magnitude is as likely as the next."""
    return multiple * int(math.exp(rng.uniform(0, math.log(largest / multiple + 1))))


def _product(rng):
    return {
        "dtype": rng.choice(("float32", "float32", "float16", "float16", "bfloat16", "int8")),
        "epilogue": rng.sample(_STEPS, rng.choice((0, 1, 2, 3))),
        "allow_tf32": rng.random() < 0.4,
        "constant_weights": rng.random() < 0.3,
    }


def _matmul(rng):
    multiple = rng.choice((1, 2, 8, 16, 64))
    sizes = {"m": _size(rng, 2048, rng.choice((1, multiple))), "n": _size(rng, 2048, multiple)}
    layout = {"transpose_a": rng.random() < 0.3, "transpose_b": rng.random() < 0.6}
    batch = rng.choice((1, 1, 1, 2, 5))
    return {"op": "matmul", "batch": batch, "k": _size(rng, 8192, multiple), **sizes, **layout, **_product(rng)}


def _conv(rng):
    multiple = rng.choice((1, 2, 8, 16, 64))
    depth, filters, groups = _size(rng, 256, multiple), _size(rng, 256, multiple), 1
    match rng.choice(("dense", "dense", "dense", "stem", "depthwise", "depthwise", "narrow groups", "groups")):
        case "stem":
            depth = rng.choice((1, 3, 3, 4))
        case "depthwise":
            groups, depth, filters = depth, 1, rng.choice((1, 1, 1, 1, 2, 3))
        case "narrow groups":
            depth = filters = rng.choice((2, 4, 8, 16, 32))
            groups = _size(rng, 64, rng.choice((1, 8)))
        case "groups":
            groups = rng.choice((2, 3))
    side = rng.choice((1, 1, 2, 3, 3, 3, 3, 5, 7, _size(rng, 32)))
    kernel = (side, side) if rng.random() < 0.8 else (side, _size(rng, 9))
    uneven = [rng.randrange(4) for _ in range(4)]
    return {
        "op": "conv2d",
        "batch": _size(rng, 40),
        "height": 2 + _size(rng, 70),
        "width": 2 + _size(rng, 70),
        "in_channels": groups * depth,
        "out_channels": groups * filters,
        "groups": groups,
        "kernel": kernel,
        "stride": rng.choice((1, 1, 1, 1, 2, 2, (1, 2), (3, 1))),
        "padding": rng.choice((0, [taps // 2 for taps in kernel], [taps // 2 for taps in kernel], uneven)),
        "dilation": rng.choice((1, 1, 1, 1, 1, 1, 2, (1, 3))),
        "layout": rng.choice(("NHWC", "NHWC", "NCHW")),
        **_product(rng),
    }


def _rowwise(rng):
    return {
        "op": rng.choice(("softmax", "layer_norm", "rms_norm")),
        "rows": _size(rng, 2000),
        "cols": _size(rng, 200_000, rng.choice((1, 2, 8, 256))),
        "dtype": rng.choice(("float32", "float16", "bfloat16")),
        "eps": rng.choice((1e-5, 1e-6, 0.25)),
    }
