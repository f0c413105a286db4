"""The quantised and grouped products as variations of a matmul, for the `simt` and `mma` families."""

from tuner.kernels.cuda.gemm.finish import Output, describe_output
from tuner.kernels.cuda.gemm.operands import Operand, describe_operands
from tuner.kernels.cuda.gemm.wgmma.suitability import can_be_shuffled, suits_wgmma
from tuner.kernels.encodings import can_scale_sums, encodings_of
from tuner.ops.dequant_matmul import DequantMatmul
from tuner.ops.grouped_matmul import GroupedMatmul
from tuner.ops.lib.linear import Linear
from tuner.ops.matmul import Matmul
from tuner.ops.scaled_matmul import ScaledMatmul
from warmtune._runtime.device import Device

_WGMMA_TILE = 64


def matmul_form(workload: Linear, *, tensor_cores: bool) -> Matmul:
    """The matmul that is left once the operands are decoded. Operands that carry their scales are float32."""
    if not isinstance(workload, ScaledMatmul):
        return workload.plain
    exact = "int8" if workload.operands == "int8" else "float16"
    return workload.plain.model_copy(
        update={"dtype": exact if tensor_cores and can_scale_sums(workload) else "float32"}
    )


def describe_form(workload: Linear, form: Matmul) -> tuple[list[Operand], Output, dict[str, int]]:
    """The operands, the output and the sizes with which a kernel for `form` computes the workload."""
    a, b, sizes = describe_operands(form)
    output, output_sizes = describe_output(workload.plain, None)
    operands = {"a": a, "b": b}
    if isinstance(workload, GroupedMatmul):
        sizes |= {"groups": workload.groups, "a_batch_stride": 0, "out_batch_stride": 0}
    if isinstance(workload, ScaledMatmul) and form.dtype != "float32":
        output = output._replace(scaling=workload.scaling, integer_sums=form.dtype == "int8")
    for name, (encoding, layout) in encodings_of(workload).items():
        if encoding.stored != form.dtype:
            encoding = encoding._replace(scale=None) if output.scaling else encoding
            operands[name] = operands[name]._replace(vector=1, encoding=encoding)
            sizes |= {f"{name}_{field}": size for field, size in layout._asdict().items()}
    return list(operands.values()), output, sizes | output_sizes


def is_left_to_wgmma(w: object, device: Device) -> bool:
    """Whether a variation of `wgmma` serves the workload, and is far faster than these families would be.

    That is so where they would decode an operand element by element, or where a group fills a tile of `wgmma`.
    """
    if device.sm != 90 or not isinstance(w, Linear) or min(w.n, w.k) < _WGMMA_TILE:
        return False
    if isinstance(w, ScaledMatmul):
        return w.k % 16 == 0 and (w.m > _WGMMA_TILE or matmul_form(w, tensor_cores=True).dtype != "int8")
    if isinstance(w, GroupedMatmul):
        return suits_wgmma(w) and w.m >= _WGMMA_TILE * w.groups
    return isinstance(w, DequantMatmul) and can_be_shuffled(w)
