"""Random graphs of the operators that become formulas compute what ONNX Runtime does, however they are grouped.

Set GRAPH_CASES to run more than the quick sample.
"""

import os
import random

import numpy as np
import pytest

from tests.tuner.models.small_models import Builder

SHAPE = [2, 8, 8, 16]


def rolled(b, x, axis, by):
    return b.Concat(b.Slice(x, [by], [99], [axis]), b.Slice(x, [0], [by], [axis]), axis=axis)


def steps(b, rng, x, y):
    """Each keeps the shape."""
    axis = rng.randrange(4)
    axes = rng.sample(range(4), rng.choice((1, 2)))
    return [
        lambda: b.Add(x, y),
        lambda: b.Mul(b.Tanh(x), y),
        lambda: b.Relu(x),
        lambda: b.Where(b.Greater(b.random(*SHAPE[1:]), 0.0), x, y),
        lambda: b.Transpose(x, perm=[0, 2, 1, 3]),
        lambda: b.Reshape(b.Transpose(b.Reshape(x, [4, 32, 16]), perm=[1, 0, 2]), SHAPE),
        lambda: b.Sub(x, b.ReduceMean(y, axes=axes)),
        lambda: b.Mul(x, b.Sigmoid(b.ReduceMax(x, axes=axes))),
        lambda: b.Softmax(x, axis=axis),
        lambda: rolled(b, x, axis, 1),
        lambda: b.Gather(x, [rng.randrange(SHAPE[axis]) for _ in range(SHAPE[axis])], axis=axis),
        lambda: b.MaxPool(x, kernel_shape=[3, 3], pads=[1] * 4),
        lambda: b.Resize(b.AveragePool(x, kernel_shape=[2, 2], strides=[2, 2]), "", np.float32([1, 1, 2, 2])),
        lambda: b.Pad(b.Slice(x, [1], [-1], [3]), [0, 0, 0, 2, 0, 0, 0, 0], 0.5),
        lambda: b.InstanceNormalization(b.Add(x, b.random(*SHAPE)), b.random(8), b.random(8)),
        lambda: b.Conv(x, b.random(8, 8, 1, 1, scale=0.3)),
    ]


@pytest.mark.parametrize("seed", range(int(os.environ.get("GRAPH_CASES", 2))))
def test_a_random_graph_matches_onnx_runtime(checked, seed):
    b, rng = Builder(), random.Random(seed)
    values = [b.input("x", SHAPE)]
    for _ in range(rng.randint(4, 12)):
        values.append(rng.choice(steps(b, rng, rng.choice(values[-2:]), rng.choice(values)))())
    assert checked(b, *dict.fromkeys([values[-1], rng.choice(values[1:])])).workloads
