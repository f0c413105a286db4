"""Builds a range's library in this process, and checks it on the CPU, on the emulator or on a GPU."""

import random
from concurrent.futures import Future
from types import SimpleNamespace

import tvm_ffi

from tests.ranges.scripted import tune
from tests.tuner.kernels.arguments import run_kernel
from tests.tuner.kernels.cuda_check import call_on_gpu, require
from tests.tuner.kernels.emulator import Emulated
from tuner.execution.compiling import cache
from tuner.execution.compiling.messages import Build
from tuner.kernels.nvrtc import overriding
from tuner.kernels.space import KernelSpace
from tuner.kernels.tir import tvm
from tuner.ops.lib import reference
from tuner.ranges import linking
from tuner.ranges.assembly import Assembly
from tuner.ranges.covering import Covering
from tuner.ranges.records import FAMILY, RangeConfig
from tuner.task import Result, Winner
from warmtune._runtime.views import view


def random_covering(ranged, device, rng, family=None):
    """Each piece has a random config that fits its first size, and takes all the other sizes that it fits."""
    covering = Covering(ranged, device)
    while (sizes := covering.first_open(ranged.most)) is not None:
        configs = KernelSpace(ranged.at(sizes), device).sample()
        covering.add(ranged.most, rng.choice([config for config in configs if config.family == family] or configs))
    return covering


def compile_library(covering, folder):
    """The library as the measuring process is told of it, and its bytes and source."""

    def compile_here(order, urgent):
        cache.publish(folder / "draft.so", order.write(covering.device, folder / "draft.so"), order.path)
        done = Future()
        done.set_result(Build("ok", 0.0))
        return done

    pools = SimpleNamespace(scratch=folder, compile=compile_here)
    return Assembly(covering.ranged, covering.device, pools, lambda: False).compile(covering)


def store_range(store, device, fields, folder):
    """Store a library of random configs as the range's winner, without a search."""

    def run(task, *callbacks):
        covering = random_covering(task.workload, device, random.Random(0))
        built, (library, source) = compile_library(covering, folder)
        config = RangeConfig(FAMILY, (), covering.stored_pieces(), ())
        return Result(
            Winner(config, 1, 10.0, built.workspace_bytes, built.packed_bytes, source, library), True, "converged", 1.0
        )

    assert tune(store, fields, SimpleNamespace(run=run), device=device.id)["status"] == "succeeded"


class Library:
    def __init__(self, covering, folder, *, gpu=False):
        self.ranged, (built, _) = covering.ranged, compile_library(covering, folder)
        self.signature = self.ranged.signature(built.workspace_bytes, built.packed_bytes)
        if covering.device.kind == "cuda" and not gpu:
            self._call = _EmulatedRange(built.path, covering).call
        else:
            self.module = tvm_ffi.load_module(built.path)
            self._call = call_on_gpu(self.module) if gpu else self._call_on_cpu

    def check(self, sizes):
        point, signature = self.ranged.at(sizes), self.signature.at(sizes)
        inputs = reference.random_inputs(point, sum(sizes))
        outputs = run_kernel(SimpleNamespace(signature=signature), lambda *given: self._call(*given, seed=0), inputs)
        shaped = (output.reshape(tensor.shape) for output, tensor in zip(outputs, point.outputs, strict=True))
        problem = reference.mismatch(point, inputs, *shaped)
        assert problem is None, f"{problem}: {self.ranged.key} at {sizes}"

    def _call_on_cpu(self, function, inputs, outputs, sizes, seed):
        self.module[function](*(view(a.ctypes.data, a.shape, a.dtype.name, "cpu", 0) for a in (*inputs, *outputs)))


class _EmulatedRange(Emulated):
    """The linked library's own host code, with the emulated kernels of all its binaries."""

    def __init__(self, path, covering):
        require("g++")
        orders = linking.binary_orders(covering, path.parent).values()
        parts = [Emulated(order.program(covering.device), covering.device) for order in orders]
        self._kernels = {name: part for part in parts for name in part._kernels}
        embedded = []

        def load(content):
            embedded.append(content)
            return tvm.get_global_func("runtime.CSourceModuleCreate")("", "c", [], [])

        with overriding({"ffi.Module.load_from_bytes.cuda": load}):
            self._host = tvm_ffi.load_module(path)
        assert all(
            name.encode() in content for part, content in zip(parts, embedded, strict=True) for name in part._kernels
        )
        self._host.clear_imports()

    def _launch(self, name, *arguments):
        self._kernels[name]._launch(name, *arguments)
