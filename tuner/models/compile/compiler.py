"""Compiles a network with its winners in place, and writes it as a folder."""

import shutil
import tempfile
from collections.abc import Mapping
from pathlib import Path

from tuner.models import ModelError, first_line
from tuner.models.compile import defaults
from tuner.models.compile.fusing import fuse_untuned
from tuner.models.compile.linking import Kernel, link
from tuner.models.inventory import product_flops
from tuner.models.layers import find_formulas
from tuner.models.network import Network
from tuner.ops import Workload
from warmtune._runtime.bundle import MANIFEST, WEIGHTS, LinkedSchedule, Manifest, check_destination
from warmtune._runtime.detect import LocalDevice
from warmtune._runtime.registry import digest


def compile_network(network: Network, kernels: Mapping[Workload, Kernel], local: LocalDevice, out: Path) -> Manifest:
    """Compile the network and write it to the folder `out`, which appears whole or not at all."""
    check_destination(out)
    out = out.resolve()
    module, used = link(network.module, kernels.get, local)
    untuned_flops = product_flops(module)
    with tempfile.TemporaryDirectory(prefix=f".{out.name}-", dir=out.parent) as scratch:
        folder = Path(scratch, "new")
        folder.mkdir()
        with (folder / WEIGHTS).open("wb") as file:
            module, weights = fuse_untuned(module, defaults.target_for(local.device), file.write)
        module, formulas = link(module, kernels.get, local, find_formulas)
        try:
            defaults.build(module, local.device).export_library(Path(scratch, "program.so"))
        except Exception as error:
            cause = first_line(error)
            raise ModelError(f"TVM could not compile the operators that have no tuned kernel: {cause}") from error

        def keep(library: Path) -> str:
            return Path(shutil.copyfile(library, folder / f"{digest(library)}.so")).name

        manifest = Manifest(
            device=local.device,
            inputs=list(network.file.inputs),
            outputs=network.output_names,
            weights=weights,
            program=keep(Path(scratch, "program.so")),
            kernels={keep(kernels[workload].library): workload.label for workload in (used | formulas).values()},
            schedules=_linked_schedules(kernels),
            tuned_flops=product_flops(network.module) - untuned_flops,
            untuned_flops=untuned_flops,
        )
        (folder / MANIFEST).write_text(manifest.model_dump_json(indent=1))
        if out.exists():
            out.rename(Path(scratch, "old"))
        folder.rename(out)
    return manifest


def _linked_schedules(kernels: Mapping[Workload, Kernel]) -> list[LinkedSchedule]:
    return [
        LinkedSchedule(
            id=kernel.schedule_id,
            workload=workload.model_dump(mode="json"),
            library=f"{digest(kernel.library)}.so",
            workspace_bytes=kernel.workspace_bytes,
            packed_bytes=kernel.packed_bytes,
        )
        for workload, kernel in kernels.items()
        if kernel.schedule_id is not None
    ]
