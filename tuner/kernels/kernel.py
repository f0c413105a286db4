"""One planned config: what its library takes, and the key under which its binary is cached."""

import hashlib
import itertools
from collections.abc import Sequence
from dataclasses import dataclass

from tuner.kernels.family import Family, Plan, round_up
from tuner.kernels.sources import source_digest
from tuner.ops import Workload
from warmtune._runtime.device import Device
from warmtune._runtime.signature import Argument, Signature

_PACKED_ALIGNMENT = 256


@dataclass(frozen=True)
class PlannedKernel:
    workload: Workload
    device: Device
    family: Family
    plan: Plan

    @property
    def served(self) -> Workload:
        """The workload as the family sees it."""
        return self.family.served(self.workload) or self.workload

    @property
    def packed_bytes(self) -> int:
        """The size of what `prepare` writes; 0 unless some inputs are constant."""
        constants = [each for each in self.served.inputs if each.constant]
        if not constants:
            return 0
        return self.plan.packed_bytes or self.packed_offsets[constants[-1].name] + constants[-1].nbytes

    @property
    def packed_offsets(self) -> dict[str, int]:
        """Where each constant input starts in `packed`. A family that packs for itself is told only of the first."""
        constants = [each for each in self.served.inputs if each.constant][: 1 if self.plan.packed_bytes else None]
        starts = itertools.accumulate((round_up(each.nbytes, _PACKED_ALIGNMENT) for each in constants), initial=0)
        return {each.name: start for each, start in zip(constants, starts, strict=False)}

    @property
    def runtime_params(self) -> dict[str, int]:
        """What a generic build takes after its workspace: the plan's parameters, then the offsets that can vary."""
        offsets = {f"{name}_packed_at": offset for name, offset in self.packed_offsets.items() if offset}
        return {**self.plan.runtime_params, **offsets}

    @property
    def signature(self) -> Signature:
        return self.workload.signature(self.plan.workspace_bytes, self.packed_bytes)

    def names_in_code(self, arguments: Sequence[Argument]) -> list[str]:
        """What the generated code calls these arguments. A name that a user chose never reaches it."""
        given = (tensor.name for tensor in self.workload.tensors)
        names = dict(zip(given, self.workload.names_in_code(self.served), strict=True))
        return [names.get(argument.name, argument.name) for argument in arguments]

    def binary_key(self, *, generic: bool) -> str:
        """A digest of everything that the binary depends on, which includes no other family's code."""
        family, device = self.family, self.device
        code = source_digest(family.emit.__module__), source_digest("tuner.kernels.compiler")
        parts: tuple[object, ...] = (*code, family.name, family.version, device.arch, device.toolchain)
        signature = self.signature
        arguments = (*signature.main, *signature.prepare)
        parts += (self.plan.static_params, bool(self.plan.packed_bytes), self.names_in_code(arguments))
        if generic and family.generic:
            parts += (list(self.runtime_params), [each.dtype for each in arguments])
        else:
            parts += (device.id, self.runtime_params, signature)
        return hashlib.sha256(repr(parts).encode()).hexdigest()[:32]
