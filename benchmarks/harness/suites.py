"""The named lists of workloads that benchmarks tune."""

import json
from pathlib import Path
from typing import Any

from tuner.ops import Workload, parse_workload

_FOLDER = Path(__file__).parents[1] / "workloads"
_DEEPBENCH_LINES = 41


def _lines(path: Path) -> list[dict[str, Any]]:
    return [json.loads(line) for line in path.read_text().splitlines()]


def suite_names(pattern: str) -> list[str]:
    return sorted(path.stem for path in _FOLDER.glob(f"{pattern}.jsonl"))


def suite(name: str) -> list[Workload]:
    """A list in `workloads/`, one derived from them, or a path. `NAME:3` takes every third; `NAME:3:1` skips one."""
    name, *numbers = name.split(":")
    step, start = (*map(int, numbers), *(1, 0)[len(numbers) :])
    if name == "resnet50-plain":
        plain = ({**line, "epilogue": []} for line in _lines(_FOLDER / "resnet50.jsonl"))
        lines = list({json.dumps(line): line for line in plain}.values())
    elif name == "deepbench-sample":
        every = _lines(_FOLDER / "deepbench.jsonl")
        lines = [every[(2 * at + 1) * len(every) // (2 * _DEEPBENCH_LINES)] for at in range(_DEEPBENCH_LINES)]
    elif name == "int8-tf32":
        bert = [
            line for line in _lines(_FOLDER / "transformers.jsonl") if (line["m"], line["dtype"]) == (4096, "float16")
        ]
        types = ({"dtype": "int8"}, {"dtype": "float32", "allow_tf32": True})
        lines = [{**line, **kind, "epilogue": []} for kind in types for line in bert]
    elif name == "rowwise":
        ops = ("softmax", "layer_norm", "rms_norm")
        lines = [{"op": op, "rows": 4096, "cols": cols, "dtype": "float16"} for op in ops for cols in (1024, 8192)]
    else:
        lines = _lines(Path(name) if Path(name).is_file() else _FOLDER / f"{name}.jsonl")
    return [parse_workload(line) for line in lines[start::step]]
