"""Compiles a range's binaries side by side, and links them with its dispatcher. The orders run in the compile pool.

A binary is built with every runtime parameter that is the same for all its sizes as a constant, so it is nearly as
fast as an exact build.
"""

import hashlib
import pickle
import struct
import tempfile
from collections.abc import Hashable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

from tvm_ffi import libinfo

from tuner.execution.compiling import cache
from tuner.kernels import compiler
from tuner.kernels.family import round_up
from tuner.kernels.space import KernelSpace
from tuner.kernels.tir import tvm
from tuner.ops import Workload
from tuner.ranges.covering import Covering
from tuner.ranges.dispatcher import Linked
from tuner.ranges.paths import packing
from tuner.records import Config
from warmtune._runtime.device import Device

_PACKED_ALIGNMENT = 256
_ROOT = struct.pack("<Q", 4) + b"_lib"
"""In TVM's list of a library's modules, the entry of the library's own code."""
_EMBEDDING = rb"""__asm__(".section .rodata; .globl __tvm_ffi__library_bin; .balign 8\n"
        "__tvm_ffi__library_bin: .incbin \"modules\"; .previous");
"""


class Compiled(NamedTuple):
    """One binary, not yet linked."""

    host_code: bytes
    device_module: bytes
    """Its entry in TVM's list of a library's modules. It is empty on a CPU."""


@dataclass(frozen=True)
class BinaryOrder:
    """Compiles one binary, whose functions get its `name` as a prefix."""

    workload: Workload
    config: Config
    constants: Mapping[str, int]
    folder: Path

    @property
    def name(self) -> str:
        described = repr((self.workload.key, self.config, self.constants))
        return f"{self.config.family}_{hashlib.sha256(described.encode()).hexdigest()[:8]}"

    @property
    def path(self) -> Path:
        return self.folder / self.name

    def program(self, device: Device) -> Any:
        """Its TIR module. `prepare` takes no parameters, since the packed weights serve every size."""
        kernel = KernelSpace(self.workload, device).kernel(self.config)
        main = compiler.write_program(kernel, generic=True, constants=self.constants)["main"]
        functions = {f"{self.name}_main": main.without_attr("tirx.is_entry_func")}
        if kernel.signature.prepare:
            exact = compiler.write_program(kernel, generic=True, constants=kernel.runtime_params)
            functions[f"{self.name}_prepare"] = exact["prepare"]
        return tvm.IRModule({name: each.with_attr("global_symbol", name) for name, each in functions.items()})

    def write(self, device: Device, draft: Path) -> str:
        program = self.program(device)
        module = compiler.build_module(program, device)
        module.write_to_file(str(host := draft.with_suffix(".o")))
        device_module = b""
        if device.kind == "cuda":
            listed = tvm.get_global_func("runtime.ModulePackImportsToTensor")(module).numpy().tobytes()
            device_module = listed.partition(_ROOT)[2]
        draft.write_bytes(pickle.dumps(Compiled(host.read_bytes(), device_module)))
        return str(module.imports[0].inspect_source("cuda") if device_module else program.script())

    def result(self) -> tuple[Compiled, str]:
        if (entry := cache.read(self.path)) is None:
            raise RuntimeError(f"{self.path} vanished")
        return pickle.loads(entry.library), entry.source


@dataclass(frozen=True)
class LinkOrder:
    """Compiles the dispatcher, and links it with the binaries, which must have been compiled."""

    dispatcher: str
    binaries: Sequence[BinaryOrder]
    path: Path

    def write(self, device: Device, draft: Path) -> str:
        compiled, sources = zip(*(binary.result() for binary in self.binaries), strict=True)
        with tempfile.TemporaryDirectory() as name:
            files = {"dispatcher.c": self.dispatcher.encode()}
            files |= {f"{place}.o": each.host_code for place, each in enumerate(compiled)}
            if device.kind == "cuda":
                Path(name, "modules").write_bytes(_module_list([each.device_module for each in compiled]))
                files["modules.c"] = _EMBEDDING
            for file, content in files.items():
                Path(name, file).write_bytes(content)
            includes = (f"-I{folder}" for folder in (libinfo.find_include_path(), libinfo.find_dlpack_include_path()))
            options = ("-O1", "-fPIC", "-fwrapv", "-ffp-contract=off", f"-Wa,-I{name}", *includes)
            compiler.link(str(draft), [*options, *(str(Path(name, file)) for file in files), "-lm"])
        return "\n".join((self.dispatcher, *sources))


def binary_orders(covering: Covering, folder: Path) -> dict[Hashable, BinaryOrder]:
    """An order for each of the covering's binaries."""
    orders: dict[Hashable, BinaryOrder] = {}
    for path in covering.paths:
        constants = {name: value for name, value in path.params.items() if isinstance(value, int)}
        if (earlier := orders.get(path.binary)) is None:
            orders[path.binary] = BinaryOrder(path.kernel.workload, path.config, constants, folder)
        else:
            shared = {name: value for name, value in earlier.constants.items() if constants.get(name) == value}
            orders[path.binary] = BinaryOrder(earlier.workload, earlier.config, shared, folder)
    return orders


def lay_out(covering: Covering, orders: Mapping[Hashable, BinaryOrder]) -> tuple[dict[Hashable, Linked], int]:
    """Describe the binaries for the dispatcher, and give the size of `packed`, which has each packing once."""
    paths = {path.binary: path for path in covering.paths}
    places: dict[Hashable, int] = {}
    linked, packed_bytes = {}, 0
    for key, order in orders.items():
        kernel = paths[key].kernel
        shared, size = packing(order.config, kernel), kernel.packed_bytes
        if prepares := size > 0 and shared not in places:
            places[shared] = round_up(packed_bytes, _PACKED_ALIGNMENT)
            packed_bytes = places[shared] + size
        params = tuple(name for name in paths[key].params if name not in order.constants)
        linked[key] = Linked(order.name, params, places.get(shared, 0), size, prepares)
    return linked, packed_bytes


def _module_list(modules: Sequence[bytes]) -> bytes:
    """What TVM reads as it loads a library: the tree of its modules, in compressed rows, and then each module."""
    count = len(modules)
    rows, children = [0, *[count] * (count + 1)], range(1, count + 1)
    tree = b"".join(struct.pack(f"<{len(numbers) + 1}Q", len(numbers), *numbers) for numbers in (rows, children))
    body = b"".join((tree, _ROOT, *modules))
    return struct.pack("<Q", len(body)) + body
