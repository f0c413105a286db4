"""Seeded random workloads and configs for any CUDA family, found by asking its planner what it serves."""

import random

from pydantic import ValidationError

from tuner.kernels import families
from tuner.ops import parse_workload
from tuner.records import Config


def random_case(name, seed, device, *, max_flops, max_elements, operator=None, tries=20_000):
    """A workload within the limits and a config of the family that fits it; None if the device rules the family out."""
    family, rng = families("cuda")[name], random.Random(f"{name} {seed}")
    operators = [operator] if operator else family.serves
    for _ in range(tries):
        try:
            workload = parse_workload(rng.choice(operators).random(rng))
        except ValidationError:
            continue
        if workload.flops > max_flops or max(tensor.size for tensor in workload.tensors) > max_elements:
            continue
        if (planner := family.planner_for(workload, device)) is None:
            continue
        for _ in range(300):
            knobs = {knob: rng.choice(values) for knob, values in family.knobs.items()}
            plan = planner(knobs)
            if plan is not None and plan.footprint.flops <= 16 * max_flops:
                return workload, Config.of(name, knobs)
    return None
