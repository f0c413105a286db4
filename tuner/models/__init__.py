"""Whole models: from an ONNX file to workloads, and from their winners to a compiled model."""


class ModelError(ValueError):
    """A model cannot be read, compiled or loaded. The message names the cause."""
