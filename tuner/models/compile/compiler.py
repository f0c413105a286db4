"""Compiles a network with its winners in place, and writes it as a folder."""

import hashlib
import math
import shutil
import tempfile
from collections.abc import Mapping
from pathlib import Path
from typing import Any, BinaryIO

from tvm import relax

from tuner.models import ModelError, first_line
from tuner.models.compile import defaults
from tuner.models.compile.linking import Kernel, link
from tuner.models.compile.lowering import lower_untuned
from tuner.models.network import Network, product_flops, without_repeats
from tuner.models.passes.graph import Expr, array_of, dtype_of, is_constant, rewrite, shape_of
from tuner.models.passes.sharing import remove_markers
from tuner.ops import Workload
from warmtune._runtime.bundle import MANIFEST, WEIGHTS, LinkedSchedule, Manifest, check_destination
from warmtune._runtime.detect import LocalDevice
from warmtune._runtime.registry import digest
from warmtune._runtime.signature import Tensor

_LARGEST_BUILT_IN = 1024
"""The most elements that a constant inside the program may have.

Larger constants go to the weights file, because a library cannot hold 2 GiB and every pass would hash them.
"""


def compile_network(network: Network, kernels: Mapping[Workload, Kernel], local: LocalDevice, out: Path) -> Manifest:
    """Compile the network and write it to the folder `out`, which appears whole or not at all."""
    check_destination(out)
    out = out.resolve()
    module, used = link(network.module, kernels.get, local)
    untuned_flops = product_flops(module)
    module = lower_untuned(rewrite(module, remove_markers))
    with tempfile.TemporaryDirectory(prefix=f".{out.name}-", dir=out.parent) as scratch:
        folder = Path(scratch, "new")
        folder.mkdir()
        with (folder / WEIGHTS).open("wb") as file:
            module, weights = _lift_weights(module, file)
        try:
            defaults.build(without_repeats(module), local.device).export_library(Path(scratch, "program.so"))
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
            kernels={keep(kernels[workload].library): workload.label for workload in used.values()},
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


def _lift_weights(module: Any, file: BinaryIO) -> tuple[Any, list[Tensor]]:
    """Turn large constants into parameters of `main`, and write each distinct one to `file` once."""
    parameters: dict[tuple[Any, ...], Expr] = {}

    @relax.expr_functor.mutator
    class Lift(relax.PyExprMutator):  # type: ignore[misc]
        def visit_call_(self, call: Expr) -> Expr:
            call = self.visit_expr_post_order(call)
            return relax.Call(call.op, [lifted(arg) for arg in call.args], call.attrs, call.ty_args)

    def lifted(expr: Expr) -> Expr:
        if isinstance(expr, relax.Tuple):
            return relax.Tuple([lifted(field) for field in expr.fields])
        if (
            not is_constant(expr) or 0 < math.prod(shape_of(expr)) <= _LARGEST_BUILT_IN
        ):  # TVM cannot load a library that holds an empty one.
            return expr
        content = array_of(expr).reshape(-1).view("uint8").data
        key = (shape_of(expr), dtype_of(expr), hashlib.sha256(content).digest())
        if key not in parameters:
            parameters[key] = relax.Var(f"weight{len(parameters)}", expr.ty)
            file.write(content)
        return parameters[key]

    main = Lift(module).visit_expr(module["main"])
    module = module.clone()
    module["main"] = relax.Function([*main.params, *parameters.values()], main.body, main.ret_ty, attrs=main.attrs)
    return module, [Tensor(var.name, shape_of(var), dtype_of(var)) for var in parameters.values()]
