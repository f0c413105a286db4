"""A workload's tensors on the device, and the checks that a kernel has to pass on them."""

import functools
import itertools
from collections.abc import Sequence
from contextlib import AbstractContextManager
from typing import Any, NamedTuple, Protocol

import numpy as np

from tuner import reference
from tuner.execution.measuring.messages import Case, Kernel, Launch, Sampler
from tuner.kernels.family import round_up
from tuner.workload import ITEM_BYTES, Tensor, Workload
from warmtune._runtime.device import Device
from warmtune._runtime.views import view

_ALIGNMENT = 1024
_GUARD_BYTES = 256
_NAN = 0xFF
"""As every byte, a NaN in each float type. It fills the workspace and the gaps between tensors."""
_UNWRITTEN = 0x7F
"""As every byte, a value that no right output has, even in int32."""
_UNWRITTEN_BITS = {
    "float16": (0x7C00, 0x7C00),
    "bfloat16": (0x7F00, 0x7F00),
    "float32": (0x7F000000, 0x7F000000),
    "int32": (0xFFFFFFFF, 0x7F7F7F7F),
}
"""A mask, and what it leaves of an element that is poison, infinite or NaN."""


class Hardware(Protocol):
    """A device's memory, by address, and its clock. Operations take effect in the order of their calls."""

    device: Device
    ordinal: int
    lock_name: str

    def copies(self, workload: Workload) -> int:
        """How many sets of tensors one timing goes through."""

    def allocate(self, nbytes: int) -> int: ...
    def free(self, address: int) -> None: ...
    def set(self, address: int, byte: int, nbytes: int) -> None: ...
    def copy(self, target: int, source: int, nbytes: int) -> None: ...
    def write(self, address: int, values: reference.Array) -> None: ...
    def read(self, address: int, nbytes: int) -> bytes: ...

    def gather(self, address: int, item_bytes: int, indices: int, count: int) -> bytes:
        """The elements named by `count` uint32 indices, which lie on the device too."""

    def scan(self, address: int, item_bytes: int, count: int, mask: int, bits: int) -> tuple[int, int]:
        """How many elements have these bits under the mask, and a checksum of all."""

    def sampler(self, launches: Sequence[Launch]) -> AbstractContextManager[Sampler]: ...
    def warm_up(self) -> None: ...
    def canary_us(self) -> float: ...
    def contended(self) -> bool: ...
    def healthy(self) -> bool: ...


class _Region(NamedTuple):
    address: int = 0
    nbytes: int = 0


class DeviceBuffers:
    """Equal copies of the tensors lie one after another, so that a timing never reads what it has just cached."""

    def __init__(self, hardware: Hardware, case: Case) -> None:
        self.hardware, self.tensors = hardware, case.workload.tensors
        self._blocks, self.answers = reference.sampled_case(case.workload, case.seed, thorough=case.thorough)
        self.copies = hardware.copies(case.workload)
        *self._offsets, self._stride = itertools.accumulate((_padded(t.nbytes) for t in self.tensors), initial=0)
        self._arena = hardware.allocate(self.copies * self._stride + 4 * self.answers.indices.size)
        self.indices = self._arena + self.copies * self._stride
        self.workspace = _Region()
        self._packed = _Region()
        self.packed: dict[Kernel, list[int]] = {}
        self._views: dict[tuple[int, bool], list[Any]] = {}
        self.fill()

    def fill(self) -> None:
        self.hardware.set(self._arena, _NAN, self._stride)
        for index, block in enumerate(self._blocks):
            self.hardware.write(self.address(0, index), block)
            self._repeat(self.address(0, index), block.nbytes, self.tensors[index].nbytes)
        self._repeat(self._arena, self._stride, self.copies * self._stride)
        self.hardware.write(self.indices, self.answers.indices.astype(np.uint32))

    def reserve(self, kernels: Sequence[Kernel]) -> None:
        """Make room for kernels that will take turns: one workspace for all, and packed weights for each."""
        if (needed := _padded(max(kernel.workspace_bytes for kernel in kernels))) > self.workspace.nbytes:
            self.workspace = self._release(self.workspace)
            self.workspace = _Region(self.hardware.allocate(needed), needed)
        sizes = [_padded(kernel.packed_bytes) for kernel in kernels if kernel.packed_bytes for _ in range(self.copies)]
        if sum(sizes) > self._packed.nbytes:
            self._packed = self._release(self._packed)
            self._packed = _Region(self.hardware.allocate(sum(sizes)), sum(sizes))
        starts = itertools.accumulate(sizes, initial=self._packed.address)
        self.packed = {kernel: list(itertools.islice(starts, self.copies)) for kernel in kernels if kernel.packed_bytes}

    def bind(self, module: Any, kernel: Kernel) -> "BoundKernel":
        return BoundKernel(self, module, kernel)

    def address(self, copy: int, index: int) -> int:
        return self._arena + copy * self._stride + self._offsets[index]

    def arguments(self, copy: int, *, flat: bool) -> list[Any]:
        if (copy, flat) not in self._views:
            self._views[copy, flat] = [
                self.view(self.address(copy, index), (tensor.size,) if flat else tensor.shape, tensor.dtype)
                for index, tensor in enumerate(self.tensors)
            ]
        return list(self._views[copy, flat])

    def view(self, address: int, shape: Sequence[int], dtype: str = "uint8") -> Any:
        return view(address, shape, dtype, self.hardware.device.kind, self.hardware.ordinal)

    def close(self) -> None:
        self.hardware.free(self._arena)
        self.workspace, self._packed = self._release(self.workspace), self._release(self._packed)

    def _release(self, region: _Region) -> _Region:
        if region.nbytes:
            self.hardware.free(region.address)
        return _Region()

    def _repeat(self, address: int, filled: int, nbytes: int) -> None:
        while filled < nbytes:
            self.hardware.copy(address + filled, address, min(filled, nbytes - filled))
            filled *= 2


class BoundKernel:
    """One kernel on one fixture."""

    def __init__(self, buffers: DeviceBuffers, module: Any, kernel: Kernel) -> None:
        self._buffers, self._hardware, self._module, self._kernel = buffers, buffers.hardware, module, kernel
        self._main = module["main"]
        self._workspace = buffers.view(buffers.workspace.address, (kernel.workspace_bytes,))
        self._out: Tensor = buffers.tensors[-1]
        self._out_address = buffers.address(0, -1)
        self._checksum = 0

    def check(self) -> str | None:
        """Run once, over poison. What is wrong, or None."""
        hardware, answers, workspace = self._hardware, self._buffers.answers, self._buffers.workspace.address
        hardware.set(self._out_address, _UNWRITTEN, self._out.nbytes)
        hardware.set(workspace, _NAN, self._kernel.workspace_bytes + _GUARD_BYTES)
        self._first = self._launch(0)
        self._first()
        unwritten, self._checksum = self._scan()
        if unwritten:
            return f"{unwritten:,} of {self._out.size:,} outputs are unwritten or not finite"
        ends = {"out": self._out_address + self._out.nbytes, "workspace": workspace + self._kernel.workspace_bytes}
        for name, end in ends.items():
            if hardware.read(end, _GUARD_BYTES) != bytes([_NAN]) * _GUARD_BYTES:
                return f"the kernel wrote past the end of {name}"
        found = hardware.gather(
            self._out_address, ITEM_BYTES[self._out.dtype], self._buffers.indices, answers.values.size
        )
        return answers.mismatch(np.frombuffer(found, reference.numpy_dtype(self._out.dtype)))

    def launches(self) -> list[Launch]:
        """One for each copy of the tensors. The checked copy comes last, so its output is the one that remains."""
        return [*(self._launch(copy) for copy in range(1, self._buffers.copies)), self._first]

    def check_again(self, *, rerun: bool) -> str | None:
        """After the timing, with a used workspace, and a rerun if another kernel ran last. A race changes bits."""
        if rerun:
            self._first()
        return None if self._scan()[1] == self._checksum else "the output changed from one run to the next"

    def _launch(self, copy: int) -> Launch:
        sizes = self._kernel.sizes
        arguments = self._buffers.arguments(copy, flat=sizes is not None)
        if nbytes := self._kernel.packed_bytes:
            address = self._buffers.packed[self._kernel][copy]
            self._hardware.set(address, _NAN, nbytes)
            weights, arguments[1] = arguments[1], self._buffers.view(address, (nbytes,))
            self._module["prepare"](weights, arguments[1], *sizes or ())
        return functools.partial(self._main, *arguments, self._workspace, *sizes or ())

    def _scan(self) -> tuple[int, int]:
        dtype = self._out.dtype
        return self._hardware.scan(self._out_address, ITEM_BYTES[dtype], self._out.size, *_UNWRITTEN_BITS[dtype])


def _padded(nbytes: int) -> int:
    return round_up(nbytes + _GUARD_BYTES, _ALIGNMENT)
