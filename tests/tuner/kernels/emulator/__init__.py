"""Runs a CUDA family's library on the CPU: the real host code, with each kernel compiled as C++.

It is stricter than a GPU. Accesses out of bounds or misaligned, deadlocks and divergent warps raise `Fault`. Registers
and shared memory start as NaNs, warps and blocks run in random order, and asynchronous work lands as late as it may.
"""

import ctypes
import functools
import hashlib
import subprocess
import tempfile
from pathlib import Path

import tvm_ffi

from tests.tuner.kernels.emulator import tensor_map
from tests.tuner.kernels.emulator.translate import to_cpp
from tuner.kernels.compiler import build_module
from tuner.kernels.nvrtc import overriding
from tuner.kernels.tir import tvm
from warmtune._runtime.views import view

_HERE = Path(__file__).parent


@tvm_ffi.register_error  # so that it keeps its type on the way through the host code
class Fault(Exception):
    """A kernel did what a GPU would refuse, or what would give an undefined result there."""


class Emulated:
    """A TIR module, as `write_program` gives it, ready to be called with NumPy arrays."""

    def __init__(self, program, device):
        self._device = device
        self._host = build_module(program, device)
        self.source = self._host.imports[0].inspect_source("cuda")
        self._host.clear_imports()  # so that the host code looks for its kernels among the global functions
        split = tvm.tirx.transform.SplitHostDevice()(
            tvm.tirx.transform.BindTarget(tvm.target.Target({"kind": "cuda", "arch": device.arch}, "llvm"))(program)
        )
        self._kernels = {
            name.name_hint: (len(function.params), [str(tag) for tag in function.attrs["tirx.kernel_launch_params"]])
            for name, function in split.functions.items()
            if not name.name_hint.endswith(("main", "prepare"))
        }
        _machine()
        with tempfile.TemporaryDirectory() as folder:
            path = Path(folder) / f"{hashlib.sha256(self.source.encode()).hexdigest()}.so"
            _compile(path, "-Og", "-nostdlib", "-fno-threadsafe-statics", "-xc++", "-", text=to_cpp(self.source))
            self._library = ctypes.CDLL(path)

    def call(self, function, inputs, outputs, sizes=(), seed=0):
        """Run `main` or `prepare`. The seed picks the order of blocks and warps."""
        tensors = [*inputs, *outputs]
        memory = [n for at, array in enumerate(tensors) for n in (array.ctypes.data, array.nbytes, at >= len(inputs))]
        _machine().set_memory((ctypes.c_long * len(memory))(*memory), len(tensors), seed)
        stand_ins = {name: functools.partial(self._launch, name) for name in self._kernels}
        stand_ins |= {"__tvm_set_device": lambda *_: None, "runtime.cuTensorMapEncodeTiled": tensor_map.encode_tiled}
        with overriding(stand_ins):
            views = (view(array.ctypes.data, array.shape, array.dtype.name, "cuda", 0) for array in tensors)
            self._host[function](*views, *sizes)

    def _launch(self, name, *arguments):
        count, tags = self._kernels[name]
        overlaps = "tirx.use_programtic_dependent_launch" in tags
        shape = dict(zip((tag for tag in tags if "dependent_launch" not in tag), arguments[count:], strict=True))
        blocks, threads, cluster = (shape.get(f"{axis}Idx.x", 1) for axis in ("block", "thread", "clusterCta"))
        shared_bytes = shape.get("tirx.use_dyn_shared_memory", 0)
        fits = blocks > 0 and 0 < threads <= 1024 and shared_bytes <= self._device.shared_bytes
        if not (fits and 0 < cluster <= 8 and blocks % cluster == 0):
            raise Fault(f"{name} cannot be launched with {shape}")
        words = [value if isinstance(value, int) else value.value for value in arguments[:count]]
        entry, values = self._library[f"enter_{name}"], (ctypes.c_uint64 * count)(*words)
        if message := _machine().launch(entry, values, blocks, threads, cluster, shared_bytes, overlaps):
            raise Fault(f"{name}: {message.decode()}")


@functools.cache
def _machine():
    """The emulator's own library, built once for each state of its source."""
    digest = hashlib.sha256(b"".join(file.read_bytes() for file in sorted(_HERE.glob("*.[ch]*")))).hexdigest()
    path = _HERE / "__pycache__" / f"machine-{digest[:16]}.so"
    if not path.exists():
        path.parent.mkdir(exist_ok=True)
        with tempfile.TemporaryDirectory(dir=path.parent) as folder:
            unit = "".join(f'#include "{file.name}"\n' for file in sorted(_HERE.glob("*.cc")))
            _compile(Path(folder) / path.name, "-O2", "-march=native", "-U_FORTIFY_SOURCE", "-xc++", "-", text=unit)
            (Path(folder) / path.name).replace(path)
    machine = ctypes.CDLL(path, ctypes.RTLD_GLOBAL)
    machine.launch.restype = ctypes.c_char_p
    return machine


def _compile(path, *options, text):
    flags = ("-std=c++17", "-shared", "-fPIC", "-fwrapv", "-fno-strict-aliasing", "-fno-gnu-unique", "-w", f"-I{_HERE}")
    done = subprocess.run(["g++", *flags, *options, "-o", path], input=text, capture_output=True, text=True)
    if done.returncode:
        raise RuntimeError(f"g++: {done.stderr[:3000]}")
