"""Generates the code that a schedule's page offers for pasting."""

import json
import shlex
from collections.abc import Iterable, Sequence

from history_db.winners.schedules import Schedule
from warmtune._runtime.device import Device
from warmtune._runtime.signature import Argument, Tensor

_TAKEN_NAMES = ("np", "tvm", "kernel", "device", "print")


def download_command(schedule: Schedule, server: str, *, with_token: bool) -> str:
    header = ' -H "Authorization: Bearer $WARMTUNE_TOKEN"' if with_token else ""
    note = "# Set WARMTUNE_TOKEN to your token first.\n" if with_token else ""
    return f"{note}curl -fOJ{header} " + shlex.quote(f"{server}/v1/schedules/{schedule.id}/library")


def client_program(schedule: Schedule, server: str, *, with_token: bool) -> str:
    """Return a program that fetches the kernel with the client, and calls it on NumPy arrays."""
    inputs, outputs = schedule.workload.inputs, schedule.workload.outputs
    results = "; ".join(f"{each.shape} {each.dtype}" for each in outputs)
    fields = schedule.workload.model_dump(exclude_defaults=True)
    choice = f'device="{schedule.device}"' if schedule.standing == "current" else f'schedule="{schedule.id}"'
    lines = [
        *_type_imports(inputs),
        "import numpy as np",
        "import warmtune",
        "",
        "workload = {",
        *(f'    "{name}": {fields[name]!r},'.replace("'", '"') for name in sorted(fields, key=lambda n: n != "op")),
        "}",
        *(["# Set the environment variable WARMTUNE_TOKEN to your token."] if with_token else []),
        f"client = warmtune.Client({json.dumps(server)})",
        f"kernel = client.kernel(workload, {choice})",
        *_range_notes(schedule),
        *(f'{_variable(each)} = np.ones({each.shape}, "{each.dtype}")' for each in inputs),
        f"{_names(outputs)} = kernel({_names(inputs)})  # {results}",
    ]
    return "\n".join(lines)


def tvm_program(schedule: Schedule, device: Device) -> str:
    """Return a program that needs only TVM and the downloaded library."""
    signature = schedule.signature
    arguments = {each.name: each for each in (*signature.prepare, *signature.main)}.values()
    lines = [
        *_type_imports(arguments),
        "import numpy as np",
        "import tvm" + ("  # libcudart must be on the loader's path" if device.kind == "cuda" else ""),
        "",
        f'kernel = tvm.runtime.load_module("./{schedule.id}.so")',
        f"device = tvm.{device.kind}()",
        *_range_notes(schedule),
        *map(_allocation, arguments),
    ]
    if signature.prepare:
        lines.append(f'kernel["prepare"]({_names(signature.prepare)})  # once for each set of weights')
    lines.append(f'kernel["main"]({_names(signature.main)})')
    return "\n".join([*lines, *(f"print({_variable(each)}.numpy())" for each in signature.outputs)])


def _range_notes(schedule: Schedule) -> list[str]:
    return [f"# {each.name} may be anything from {each.min} to {each.max}." for each in schedule.signature.ranges]


def _type_imports(tensors: Iterable[Tensor]) -> list[str]:
    lacking = sorted({each.dtype for each in tensors} & {"bfloat16", "float8_e4m3fn"})
    return [f"import ml_dtypes  # gives NumPy {' and '.join(lacking)}"] if lacking else []


def _allocation(argument: Argument) -> str:
    if argument.role in ("input", "constant"):
        return f'{_variable(argument)} = tvm.runtime.tensor(np.ones({argument.shape}, "{argument.dtype}"), device)'
    return f'{_variable(argument)} = tvm.runtime.empty({argument.shape}, "{argument.dtype}", device)'


def _names(tensors: Sequence[Tensor]) -> str:
    return ", ".join(map(_variable, tensors))


def _variable(tensor: Tensor) -> str:
    """Return a name for the tensor that hides none of the program's own. A formula's author chooses the names."""
    return f"{tensor.name}_" if tensor.name.rstrip("_") in _TAKEN_NAMES else tensor.name
