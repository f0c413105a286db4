"""The workloads, tables and device that the search benchmarks run on."""

import dataclasses
from pathlib import Path

from benchmarks.harness.suites import suite, suite_names
from tuner.ops import Workload
from warmtune._runtime.detect import LocalDevice, local_devices

RESULTS = Path(__file__).parent.parent / "results"
TABLES = RESULTS / "tables-h100.jsonl.xz"


def past(kind: str = "cuda") -> list[Workload]:
    """Layers of ResNet-50, BERT-base and Llama-3-8B: the history."""
    return suite("past" if kind == "cuda" else "past-cpu")


def held_out(kind: str = "cuda") -> list[Workload]:
    """Layers of VGG-16, GoogLeNet, GPT-2 medium and Qwen2-7B, which no history here holds."""
    return suite("held-out" if kind == "cuda" else "held-out-cpu")


def every_held_out() -> set[Workload]:
    """The held-out workloads of every operator and device."""
    return {workload for name in suite_names("held-out*") for workload in suite(name)}


def find_device(kind: str, arch: str | None = None) -> LocalDevice:
    """The first device of the kind: `cuda`, `cpu` or `auto`. With `arch`, a CPU uses that narrower vector set."""
    for local in local_devices():
        if kind in ("auto", local.device.kind):
            return local._replace(device=dataclasses.replace(local.device, arch=arch or local.device.arch))
    raise SystemExit(f"this host has no {kind} device")
