"""The `formula` operator: any operator that index notation can express.

A request is parsed into `equations`. `reference` evaluates them in NumPy. `stages` groups them into kernels, and
`lowering` turns each into one of the `nests` that kernel families are given: loops and addresses, with no name or size.
"""

from tuner.ops.formula.workload import Formula

__all__ = ["OPERATOR", "Formula"]

OPERATOR = Formula
