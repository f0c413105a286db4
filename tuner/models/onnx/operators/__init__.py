"""Translations to Relax of the ONNX operators that TVM lacks, gets wrong or would hide from the passes."""

from tuner.models.onnx.operators import arithmetic, indexing, quantised, reductions, resize, windows  # noqa: F401
from tuner.models.onnx.operators.guards import GUARDS
from tuner.models.onnx.operators.node import TRANSLATIONS, Node, UnsupportedError

__all__ = ["GUARDS", "TRANSLATIONS", "Node", "UnsupportedError"]
