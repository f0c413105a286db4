"""The workloads, tables and device that the search benchmarks run on."""

import json
from pathlib import Path

from tuner.detect import LocalDevice, local_devices
from tuner.workload import Workload, parse_workload

_ROOT = Path(__file__).parent.parent
TABLES = _ROOT / "results" / "tables-h100.jsonl.xz"


def read_workloads(*paths: Path) -> list[Workload]:
    return [parse_workload(json.loads(line)) for path in paths for line in path.read_text().splitlines() if line]


def past(kind: str = "cuda") -> list[Workload]:
    """Layers of ResNet-50, BERT-base and Llama-3-8B: the history."""
    return read_workloads(_ROOT / "workloads" / ("past.jsonl" if kind == "cuda" else "past-cpu.jsonl"))


def held_out(kind: str = "cuda") -> list[Workload]:
    """Layers of VGG-16, GoogLeNet, GPT-2 medium and Qwen2-7B, which no history here holds."""
    return read_workloads(_ROOT / "workloads" / ("held-out.jsonl" if kind == "cuda" else "held-out-cpu.jsonl"))


def find_device(kind: str) -> LocalDevice:
    """The first device of the kind: `cuda`, `cpu` or `auto`."""
    for local in local_devices():
        if kind in ("auto", local.device.kind):
            return local
    raise SystemExit(f"this host has no {kind} device")
