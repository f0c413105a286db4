"""A workload's tensors on the device, and the checks that a kernel has to pass on them."""

import functools
import itertools
from collections.abc import Sequence
from contextlib import AbstractContextManager
from typing import Any, NamedTuple, Protocol

import numpy as np

from tuner.arrays import Array
from tuner.execution.measuring.messages import Case, Kernel, Launch, Sampler
from tuner.kernels.family import round_up
from tuner.ops import Workload
from tuner.ops.lib import reference
from warmtune._runtime.device import Device
from warmtune._runtime.dtypes import DTYPES, numpy_dtype, size_in_bytes
from warmtune._runtime.signature import Tensor, in_order
from warmtune._runtime.views import view

_ALIGNMENT = 1024
_GUARD_BYTES = 256
_NAN = 0xFF
"""A byte that, repeated, is a NaN in every float type. It fills the workspace and the gaps between tensors."""
_UNWRITTEN = 0x7F
"""A byte that, repeated, is a value that no right output has, even in int32."""


class Hardware(Protocol):
    """A device's memory, by address, and its clock. Operations take effect in the order of their calls."""

    device: Device
    ordinal: int
    lock_name: str
    scatter: float
    """How many times the lower quartile of a kernel's samples their median may be, on a quiet device."""

    def copies(self, workload: Workload) -> int:
        """How many sets of tensors one timing goes through."""

    def allocate(self, nbytes: int) -> int: ...
    def free(self, address: int) -> None: ...
    def set(self, address: int, byte: int, nbytes: int) -> None: ...
    def copy(self, target: int, source: int, nbytes: int) -> None: ...
    def write(self, address: int, values: Array) -> None: ...
    def read(self, address: int, nbytes: int) -> bytes: ...

    def gather(self, address: int, item_bytes: int, indices: int, count: int) -> bytes:
        """Read the elements named by `count` uint32 indices, which lie on the device too."""

    def scan(self, address: int, item_bytes: int, count: int, mask: int, bits: int) -> tuple[int, int]:
        """How many elements have these bits under the mask, and a checksum of all."""

    def sampler(self, launches: Sequence[Launch]) -> AbstractContextManager[Sampler]: ...
    def warm_up(self) -> None: ...
    def healthy(self) -> bool: ...

    def contended(self) -> bool:
        """Whether something else is using the device, or slowing it."""


class _Region(NamedTuple):
    address: int = 0
    nbytes: int = 0


class DeviceBuffers:
    """A workload's tensors on the device, in several equal copies so that a timing never reads what it just cached."""

    def __init__(self, hardware: Hardware, case: Case) -> None:
        self.hardware, self.workload, tensors = hardware, case.workload, case.workload.tensors
        self._blocks, self.answers = reference.sampled_case(case.workload, case.seed, thorough=case.thorough)
        self.copies = hardware.copies(case.workload)
        *offsets, self._stride = itertools.accumulate((_padded(tensor.nbytes) for tensor in tensors), initial=0)
        self._offsets = {tensor.name: offset for tensor, offset in zip(tensors, offsets, strict=True)}
        self._sampled = np.concatenate([answers.indices for answers in self.answers]).astype(np.uint32)
        self._arena = hardware.allocate(self.copies * self._stride + self._sampled.nbytes)
        self._sampled_address = self._arena + self.copies * self._stride
        self.workspace = _Region()
        self._packed = _Region()
        self.packed: dict[Kernel, list[int]] = {}
        self._views: dict[tuple[int, bool], dict[str, Any]] = {}
        self.fill()

    def fill(self) -> None:
        self.hardware.set(self._arena, _NAN, self._stride)
        for tensor, block in zip(self.workload.inputs, self._blocks, strict=True):
            self.hardware.write(self.address(0, tensor.name), block)
            self._repeat(self.address(0, tensor.name), block.nbytes, tensor.nbytes)
        self._repeat(self._arena, self._stride, self.copies * self._stride)
        self.hardware.write(self._sampled_address, self._sampled)

    def sampled_outputs(self) -> list[Array]:
        """The values of the first copy's outputs at the places for which there are answers."""
        found, indices = [], self._sampled_address
        for output, answers in zip(self.workload.outputs, self.answers, strict=True):
            count, item_bytes = answers.indices.size, size_in_bytes(output.dtype)
            raw = self.hardware.gather(self.address(0, output.name), item_bytes, indices, count)
            found.append(np.frombuffer(raw, numpy_dtype(output.dtype)))
            indices += self._sampled.itemsize * count
        return found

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

    def address(self, copy: int, name: str) -> int:
        return self._arena + copy * self._stride + self._offsets[name]

    def views(self, copy: int, *, flat: bool) -> dict[str, Any]:
        """One copy's tensors by name, as a TVM function takes them. A generic binary takes them flat."""
        if (copy, flat) not in self._views:
            self._views[copy, flat] = {
                each.name: self.view(self.address(copy, each.name), (each.size,) if flat else each.shape, each.dtype)
                for each in self.workload.tensors
            }
        return self._views[copy, flat]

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
    """One kernel with its arguments on the device, ready to be checked and timed."""

    def __init__(self, buffers: DeviceBuffers, module: Any, kernel: Kernel) -> None:
        self._buffers, self._hardware, self._module, self._kernel = buffers, buffers.hardware, module, kernel
        self._main = module["main"]
        self._signature = buffers.workload.signature(kernel.workspace_bytes, kernel.packed_bytes)
        self._workspace = buffers.view(buffers.workspace.address, (kernel.workspace_bytes,))
        self._checksums: list[int] = []

    def check(self) -> str | None:
        """Run once, with the outputs and the workspace poisoned. It gives what is wrong, or None."""
        buffers, hardware, outputs = self._buffers, self._hardware, self._signature.outputs
        for output in outputs:
            hardware.set(buffers.address(0, output.name), _UNWRITTEN, output.nbytes)
        hardware.set(buffers.workspace.address, _NAN, self._kernel.workspace_bytes + _GUARD_BYTES)
        self._first = self._launch(0)
        self._first()
        self._checksums = []
        for output in outputs:
            unwritten, checksum = self._scan(output)
            if unwritten:
                where = f" in {output.name}" if len(outputs) > 1 else ""
                return f"{unwritten:,} of {output.size:,} outputs{where} are unwritten or not finite"
            self._checksums.append(checksum)
        ends = {output.name: buffers.address(0, output.name) + output.nbytes for output in outputs}
        for name, end in {**ends, "workspace": buffers.workspace.address + self._kernel.workspace_bytes}.items():
            if hardware.read(end, _GUARD_BYTES) != bytes([_NAN]) * _GUARD_BYTES:
                return f"the kernel wrote past the end of {name}"
        return reference.first_mismatch(buffers.workload, buffers.answers, buffers.sampled_outputs())

    def launches(self) -> list[Launch]:
        """A launch for each copy of the tensors. The checked copy comes last, so its output is the one that remains."""
        return [*(self._launch(copy) for copy in range(1, self._buffers.copies)), self._first]

    def check_again(self, *, rerun: bool) -> str | None:
        """Check that the timed runs, with a used workspace, gave the same bits. A race would change them.

        `rerun` is needed if another kernel has written the outputs since.
        """
        if rerun:
            self._first()
        unchanged = [self._scan(output)[1] for output in self._signature.outputs] == self._checksums
        return None if unchanged else "the output changed from one run to the next"

    def _launch(self, copy: int) -> Launch:
        sizes = self._kernel.sizes
        arguments = {**self._buffers.views(copy, flat=sizes is not None), "workspace": self._workspace}
        for each in self._kernel.reshaped:
            arguments[each.name] = self._buffers.view(self._buffers.address(copy, each.name), each.shape, each.dtype)
        if packed := self._signature.packed:
            address = self._buffers.packed[self._kernel][copy]
            self._hardware.set(address, _NAN, packed.nbytes)
            arguments["packed"] = self._buffers.view(address, packed.shape)
            self._module["prepare"](*in_order(self._signature.prepare, arguments), *sizes or ())
        return functools.partial(self._main, *in_order(self._signature.main, arguments), *sizes or ())

    def _scan(self, output: Tensor) -> tuple[int, int]:
        address, item_bytes = self._buffers.address(0, output.name), size_in_bytes(output.dtype)
        unwritten = _unwritten_bits(output.dtype, finite=self._buffers.workload.has_finite_outputs)
        return self._hardware.scan(address, item_bytes, output.size, *unwritten)


def _unwritten_bits(dtype: str, *, finite: bool) -> tuple[int, int]:
    """A mask, and what it leaves of an element that is still poison or, where floats should be `finite`, is not."""
    info = DTYPES[dtype]
    poison = int.from_bytes(bytes([_UNWRITTEN]) * size_in_bytes(dtype))
    exponent = (2**info.exponent_bits - 1) << info.mantissa_bits
    return (poison & exponent, poison & exponent) if info.is_float and finite else (2**info.bits - 1, poison)


def _padded(nbytes: int) -> int:
    return round_up(nbytes + _GUARD_BYTES, _ALIGNMENT)
