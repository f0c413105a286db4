"""Finds the workloads in an ONNX file, and compiles the model with their winners in place."""

from warmtune._runtime.bundle import ModelError as ModelError


def first_line(error: Exception) -> str:
    """Return the first line of an error, because TVM's errors go on to print stack traces and whole modules."""
    return str(error).strip().split("\n")[0][:400]
