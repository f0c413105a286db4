"""What the cost model is told about a config. It is arithmetic on the plan, so a whole space takes only a moment."""

import functools
from collections.abc import Sequence

import numpy as np

from tuner.arrays import Array
from tuner.devices.roofline import floor_us, peak_tflops
from tuner.kernels import families
from tuner.kernels.family import Footprint, Plan
from tuner.ops import Workload
from tuner.records import Config
from warmtune._runtime.device import Device

_REGISTERS_PER_CORE = 2**16
_THREADS_PER_CORE = 2048
_LOADED_BYTES_PER_US = {"cuda": 40e3, "cpu": 25e3}
"""What one core can load from L2."""
_STEP_US = {"cuda": 0.1, "cpu": 0.0}
_LAUNCH_US = 1.5


def features(workload: Workload, device: Device, configs: Sequence[Config], plans: Sequence[Plan]) -> Array:
    """A row for each config. The columns are the same for every workload on one kind of device.

    The first is the log of a first-principles latency over the roofline's, which the strategies use without a model.
    """
    f = Footprint(*np.array([plan.footprint for plan in plans], np.float64).reshape(-1, len(Footprint._fields)).T)
    blocks = np.maximum(f.blocks, 1)
    resident = np.ones(len(plans))
    if device.kind == "cuda":
        limits = (
            device.shared_bytes / np.maximum(f.shared_bytes, 1),
            _REGISTERS_PER_CORE / np.maximum(f.registers * f.threads, 1),
            _THREADS_PER_CORE / np.maximum(f.threads, 64),
        )
        resident = np.maximum(np.floor(np.minimum.reduce(limits)), 1)
    busiest = np.ceil(blocks / device.cores)
    waves = blocks / (device.cores * resident)
    core_flops_per_us = (peak_tflops(device, workload) or 0.05 * device.cores) * 1e6 / device.cores
    arithmetic_us = f.flops / blocks * busiest / (core_flops_per_us * f.peak_share)
    loading_us = f.loaded_bytes / blocks * busiest / _LOADED_BYTES_PER_US[device.kind]
    waiting_us = np.ceil(waves) * f.steps * _STEP_US[device.kind]
    roofline_us = max(floor_us(device, workload), 1e-3) + _LAUNCH_US
    estimate_us = np.hypot(np.hypot(arithmetic_us, loading_us), waiting_us).clip(roofline_us - _LAUNCH_US)
    times = (estimate_us + f.launches * _LAUNCH_US, arithmetic_us, loading_us, waiting_us)
    columns = (
        *(np.log(time_us / roofline_us + 1e-6) for time_us in times),
        *(blocks / device.cores, blocks / (busiest * device.cores), waves, waves / np.ceil(waves)),
        *(resident, np.minimum(resident, busiest) * f.threads, f.threads, f.registers, f.shared_bytes, f.steps),
        *(f.flops / workload.flops, f.loaded_bytes / workload.nbytes, f.flops / np.maximum(f.loaded_bytes, 1)),
        *(f.flops / blocks / np.maximum(f.steps * f.threads, 1), f.peak_share, f.duplication, f.launches),
        np.array([plan.workspace_bytes for plan in plans]) / workload.nbytes,
        *(roofline_us, workload.flops / workload.nbytes, *workload.features),
    )
    return np.column_stack([*np.broadcast_arrays(*columns), _knobs(device.kind, configs)]).astype(np.float32)


def _knobs(kind: str, configs: Sequence[Config]) -> Array:
    """A column for each family and each knob name; 0 where a family lacks the knob."""
    width, places = _layout(kind)
    table = np.zeros((len(configs), width))
    for name in {config.family for config in configs}:
        rows = [row for row, config in enumerate(configs) if config.family == name]
        table[np.ix_(rows, places[name])] = [(1, *(value for _, value in configs[row].settings)) for row in rows]
    return table


@functools.cache
def _layout(kind: str) -> tuple[int, dict[str, list[int]]]:
    every = families(kind)
    knobs = sorted({knob for family in every.values() for knob in family.knobs})
    return len(knobs) + len(every), {
        name: [len(knobs) + index, *map(knobs.index, sorted(family.knobs))]
        for index, (name, family) in enumerate(sorted(every.items()))
    }
