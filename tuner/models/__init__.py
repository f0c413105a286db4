"""Whole models: from an ONNX file to workloads, and from their winners to a compiled model."""


class ModelError(ValueError):
    """A model cannot be read, compiled or loaded. The message names the cause."""


def first_line(error: Exception) -> str:
    """TVM's errors go on to print stack traces and whole modules."""
    return str(error).strip().split("\n")[0][:400]
