"""Compiles a network with its winners in place, and writes it as a folder."""

import shutil
import tempfile
from collections.abc import Mapping
from pathlib import Path

from tuner.models import ModelError, first_line
from tuner.models.compile import defaults
from tuner.models.compile.fusing import fuse_untuned
from tuner.models.compile.linking import Kernel, link
from tuner.models.compile.weights import WeightsFile, packed_on_loading
from tuner.models.inventory import product_flops
from tuner.models.layers import find_formulas
from tuner.models.network import Network
from tuner.ops import Workload
from warmtune._runtime.bundle import MANIFEST, WEIGHTS, LinkedSchedule, Manifest, Program, check_destination
from warmtune._runtime.detect import LocalDevice
from warmtune._runtime.registry import digest


def compile_network(
    network: Network, kernels: Mapping[Workload, Kernel], local: LocalDevice, out: Path, *other_shapes: Network
) -> Manifest:
    """Compile the network and write it to the folder `out`, which appears whole or not at all.

    `other_shapes` are the same model with other sizes. Each gets a program of its own, and all share the weights.
    """
    check_destination(out)
    out = out.resolve()
    with tempfile.TemporaryDirectory(prefix=f".{out.name}-", dir=out.parent) as scratch:
        folder = Path(scratch, "new")
        folder.mkdir()
        with (folder / WEIGHTS).open("wb") as file:
            writer = _Writer(folder, kernels, local, WeightsFile(file.write))
            programs = [writer.add(each) for each in (network, *other_shapes)]
        manifest = Manifest(
            device=local.device,
            outputs=network.output_names,
            weights=writer.weights.tensors,
            programs=programs,
            kernels={name: workload.label for workload, name in writer.libraries.items()},
            schedules=writer.schedules(),
        )
        (folder / MANIFEST).write_text(manifest.model_dump_json(indent=1))
        if out.exists():
            out.rename(Path(scratch, "old"))
        folder.rename(out)
    return manifest


class _Writer:
    """Puts programs into a folder, with the libraries and the weights that they use."""

    def __init__(
        self, folder: Path, kernels: Mapping[Workload, Kernel], local: LocalDevice, weights: WeightsFile
    ) -> None:
        self._folder, self._kernels, self._device, self.weights = folder, kernels, local.device, weights
        self.libraries: dict[Workload, str] = {}

    def add(self, network: Network) -> Program:
        module, used = link(network.module, self._kernels.get, packed_on_loading)
        untuned_flops = product_flops(module)
        module, arguments = fuse_untuned(module, defaults.target_for(self._device), self.weights)
        module, formulas = link(module, self._kernels.get, packed_on_loading, find_formulas)
        for workload in used + formulas:
            self.libraries[workload] = self.libraries.get(workload) or self._keep(self._kernels[workload].library)
        program = self._folder.with_name("program.so")
        try:
            defaults.build(module, self._device).export_library(program)
        except Exception as error:
            cause = first_line(error)
            raise ModelError(f"TVM could not compile the operators that have no tuned kernel: {cause}") from error
        return Program(
            inputs=list(network.file.inputs),
            library=self._keep(program),
            arguments=arguments,
            tuned_flops=product_flops(network.module) - untuned_flops,
            untuned_flops=untuned_flops,
        )

    def schedules(self) -> list[LinkedSchedule]:
        return [
            LinkedSchedule(
                id=kernel.schedule_id,
                workload=workload.model_dump(mode="json"),
                library=library,
                workspace_bytes=kernel.workspace_bytes,
                packed_bytes=kernel.packed_bytes,
            )
            for workload, library in self.libraries.items()
            if (kernel := self._kernels[workload]).schedule_id is not None
        ]

    def _keep(self, library: Path) -> str:
        return Path(shutil.copyfile(library, self._folder / f"{digest(library)}.so")).name
