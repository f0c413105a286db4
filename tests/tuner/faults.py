"""Kernels that go wrong, and ways to watch processes."""

import subprocess
import time
from pathlib import Path

import pytest
from tvm_ffi import libinfo

from tuner.ops.matmul import Matmul
from warmtune._runtime.detect import local_devices

SMALL = Matmul(op="matmul", m=24, n=40, k=32)
CPU = local_devices()[-1]


def local_gpu():
    if (local := local_devices()[0]).device.kind != "cuda":
        pytest.skip("there is no GPU")
    return local


def faulty_library(folder, fault):
    path = folder / f"{fault.partition('=')[0]}.so"
    includes = [f"-I{libinfo.find_include_path()}", f"-I{libinfo.find_dlpack_include_path()}"]
    source = Path(__file__).with_name("faulty.c")
    subprocess.run(["cc", "-shared", "-fPIC", f"-D{fault}", *includes, source, "-o", path], check=True)
    return path


def alive(pid):
    try:
        return Path(f"/proc/{pid}/stat").read_text().rpartition(")")[2].split()[0] != "Z"
    except OSError:
        return False


def descendants(pid):
    parents = {}
    for stat in Path("/proc").glob("[0-9]*/stat"):
        try:
            parents[int(stat.parent.name)] = int(stat.read_text().rpartition(")")[2].split()[1])
        except OSError:
            continue
    found = [pid]
    for ancestor in found:
        found += [child for child, parent in parents.items() if parent == ancestor]
    return found[1:]


def eventually(condition):
    deadline = time.monotonic() + 60
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.02)
