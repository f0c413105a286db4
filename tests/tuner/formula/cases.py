"""Small formulas of every kind, each with the same function in plain NumPy, and ways to run a kernel for one."""

import random

import numpy as np
import tvm

from tests.tuner.kernels.arguments import run_kernel
from tuner.kernels.compiler import build_module, write_program
from tuner.kernels.space import KernelSpace
from tuner.ops import parse_workload
from warmtune._runtime.detect import local_devices
from warmtune._runtime.views import view

CPU = local_devices()[-1].device


def formula(inputs, *define, **fields):
    return parse_workload({"op": "formula", "inputs": inputs, "define": define, **fields})


def integers(*shape, dtype="int32"):
    return {"shape": shape, "dtype": dtype}


def any_kernel(workload, device, seed=0, **knobs):
    """A random kernel that has these knobs, and its config."""
    space = KernelSpace(workload, device)
    configs = [config for config in space.sample() if knobs.items() <= config.knobs.items()]
    return space.kernel(config := random.Random(seed).choice(configs)), config


def run_on_cpu(kernel, inputs):
    """The outputs. Whichever vector set the kernel is written for, it is compiled for this host's."""
    library = tvm.runtime.Executable(build_module(write_program(kernel, generic=False), CPU)).jit()

    def call(function, inputs, outputs, _sizes):
        library[function](*(view(x.ctypes.data, x.shape, x.dtype.name, "cpu", 0) for x in (*inputs, *outputs)))

    return run_kernel(kernel, call, inputs)


def _rms_norm(x, r, g):
    h = x + r
    return h / np.sqrt((h * h).mean(1, keepdims=True) + 1e-6) * g, h


def _group_norm(x, g):
    y = (x - x.mean((1, 3), keepdims=True)) / np.sqrt(x.var((1, 3), keepdims=True) + 1e-5) * g
    return [y / (1 + np.exp(-y))]


def _max_pool(x):
    padded = np.pad(x, ((0, 0), (1, 1), (1, 1), (0, 0)), constant_values=-np.inf)
    return [np.lib.stride_tricks.sliding_window_view(padded, (3, 3), (1, 2))[:, ::2, ::2].max((-1, -2))]


def _rope(x, sine):
    return [x + np.concatenate([-x[:, 16:], x[:, :16]], 1) * np.tile(sine, 2)]


def _gather(table, ids):
    inside = (ids >= 0) & (ids < len(table))
    return [np.where(inside[:, None], table[np.where(inside, ids, 0)], 0)]


def _attention(q, k, v):
    weights = np.exp(np.where(np.tri(len(q)), q @ k.T, -np.inf))
    return [weights / weights.sum(1, keepdims=True) @ v]


CASES = {
    "residual and norm": (
        formula(
            {"x": [5, 1536], "r": [5, 1536], "g": [1536]},
            "h[i,c] = x[i,c] + r[i,c]",
            "s[i] = mean(h[i,k] * h[i,k])",
            "y[i,c] = h[i,c] * rsqrt(s[i] + 1e-6) * g[c]",
            outputs=["y", "h"],
            dtype="float16",
        ),
        _rms_norm,
    ),
    "group norm": (
        formula(
            {"x": [2, 131, 8, 4], "g": [8, 4]},
            "m[n,k] = mean(x[n,p,k,c])",
            "v[n,k] = mean((x[n,p,k,c] - m[n,k]) ** 2)",
            "y[n,p,k,c] = silu((x[n,p,k,c] - m[n,k]) * rsqrt(v[n,k] + 1e-5) * g[k,c])",
            dtype="bfloat16",
        ),
        _group_norm,
    ),
    "column sums": (formula({"d": [1031, 40]}, "y[c] = sum(d[i,c])"), lambda d: [d.sum(0)]),
    "one number": (formula({"a": [30011], "s": []}, "y = mean((a[i] - s) ** 2)"), lambda a, s: [np.mean((a - s) ** 2)]),
    "max pool": (
        formula(
            {"x": [2, 10, 12, 16]},
            "y[n,p,q,c] = max(x[n, 2*p+i-1, 2*q+j-1, c])",
            extents={"p": 5, "q": 6, "i": 3, "j": 3},
            fill={"x": "-inf"},
            dtype="float16",
        ),
        _max_pool,
    ),
    "transpose": (formula({"x": [2, 40, 67]}, "y[n,p,c] = x[n,c,p]", dtype="float16"), lambda x: [x.mT]),
    "rotary": (
        formula(
            {"x": [9, 32], "sine": [9, 16]},
            "y[s,d] = x[s,d] + where(d < 16, -x[s,d+16], x[s,d-16]) * sine[s, d % 16]",
            dtype="bfloat16",
        ),
        _rope,
    ),
    "pixel shuffle": (
        formula(
            {"x": [12, 4, 8]},
            "y[c,p,q] = x[c*4 + p % 2 * 2 + q % 2, p//2, q//2]",
            extents={"c": 3, "p": 8, "q": 16},
            dtype="float16",
        ),
        lambda x: [x.reshape(3, 2, 2, 4, 8).transpose(0, 3, 1, 4, 2).reshape(3, 8, 16)],
    ),
    "gather": (formula({"ids": integers(50), "table": [7, 24]}, "y[t,c] = table[ids[t], c]"), _gather),
    "argmax": (
        formula(
            {"x": [6, 700]},
            "top[i] = max(x[i,j])",
            "at[i] = min(where(x[i,j] == top[i], j, 700))",
            outputs=[{"name": "at", "dtype": "int64"}],
        ),
        lambda x: [x.argmax(1)],
    ),
    "distances": (
        formula({"a": [37, 20], "b": [72, 20]}, "y[i,j] = sum(abs(a[i,d] - b[j,d]))"),
        lambda a, b: [np.abs(a[:, None] - b).sum(2)],
    ),
    "attention": (
        formula(
            {"q": [19, 8], "k": [19, 8], "v": [19, 12]},
            "s[i,j] = where(j <= i, sum(q[i,d] * k[j,d]), -inf)",
            "e[i,j] = exp(s[i,j] - max(s[i,l]))",
            "y[i,c] = sum(e[i,j] * v[j,c]) / sum(e[i,j])",
        ),
        _attention,
    ),
}
