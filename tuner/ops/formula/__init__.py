"""The `formula` operator: any operator that index notation can express.

A request is parsed into `equations`. `reference` evaluates them in NumPy. `stages` groups them into kernels, and
`nests` turns each stage into loops and addresses without names or sizes, which is what the kernel families are given.
"""

from tuner.ops.formula.workload import Formula

__all__ = ["OPERATOR", "Formula"]

OPERATOR = Formula
