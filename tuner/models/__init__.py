"""Whole models: from an ONNX file to workloads, and from their winners to a compiled model."""

from warmtune._runtime.bundle import ModelError as ModelError


def first_line(error: Exception) -> str:
    """TVM's errors go on to print stack traces and whole modules."""
    return str(error).strip().split("\n")[0][:400]
