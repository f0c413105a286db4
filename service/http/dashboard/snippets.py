"""Code to paste, which runs one schedule."""

import json
import shlex

from history_db.winners.schedules import Schedule
from warmtune._runtime.device import Device


def download_command(schedule: Schedule, server: str, *, with_token: bool) -> str:
    header = ' -H "Authorization: Bearer $WARMTUNE_TOKEN"' if with_token else ""
    return f"curl -fOJ{header} " + shlex.quote(f"{server}/v1/schedules/{schedule.id}/library")


def client_program(schedule: Schedule, server: str) -> str:
    *inputs, out = schedule.workload.tensors
    fields = schedule.workload.model_dump(exclude_defaults=True)
    lines = [
        "import warmtune",
        "",
        "workload = {",
        *(f'    "{name}": {fields[name]!r},'.replace("'", '"') for name in sorted(fields, key=lambda n: n != "op")),
        "}",
        f"client = warmtune.Client({json.dumps(server)})",
        f'kernel = client.kernel(workload, device="{schedule.device}")',
        f"out = kernel({', '.join(tensor.name for tensor in inputs)})  # {out.shape} {out.dtype}",
    ]
    return "\n".join(lines)


def tvm_program(schedule: Schedule, device: Device) -> str:
    """It needs only TVM and the downloaded library."""
    *inputs, out = schedule.workload.tensors
    arguments = [tensor.name for tensor in (*inputs, out)]
    lines = [
        *(["import ml_dtypes  # gives NumPy bfloat16"] if out.dtype == "bfloat16" else []),
        "import numpy as np",
        "import tvm" + ("  # libcudart must be on the loader's path" if device.kind == "cuda" else ""),
        "",
        f'kernel = tvm.runtime.load_module("./{schedule.id}.so")',
        f"device = tvm.{device.kind}()",
        *(f'{t.name} = tvm.runtime.tensor(np.ones({t.shape}, "{t.dtype}"), device)' for t in inputs),
        f'out = tvm.runtime.empty({out.shape}, "{out.dtype}", device)',
        f'workspace = tvm.runtime.empty(({schedule.workspace_bytes},), "uint8", device)',
    ]
    if schedule.packed_bytes:
        lines.append(f'packed = tvm.runtime.empty(({schedule.packed_bytes},), "uint8", device)')
        lines.append('kernel["prepare"](b, packed)  # once for each set of weights')
        arguments[1] = "packed"
    return "\n".join([*lines, f'kernel["main"]({", ".join(arguments)}, workspace)', "print(out.numpy())"])
