"""Measures what a call of a `Kernel` on PyTorch tensors costs, against `torch.matmul` on the same tiny shape.

    python -m benchmarks.service.calls

The calls are queued without waiting, so on a GPU this is the host's time to launch one.
"""

import os
import tempfile
import timeit

import torch

from warmtune._local import LocalClient
from warmtune._runtime.detect import local_devices


def main() -> None:
    device = local_devices()[0].device
    dtype, size = ("float16", 768) if device.kind == "cuda" else ("float32", 16)
    workload = {"op": "matmul", "m": 16, "n": size, "k": size, "dtype": dtype}
    with tempfile.TemporaryDirectory() as home:
        os.environ.pop("WARMTUNE_DATABASE_URL", None)
        os.environ["WARMTUNE_HOME"] = home
        with LocalClient([device.id]) as client:
            client.wait(client.submit(workload, max_trials=8))
            kernel = client.kernel(workload)
    a, b = (torch.randn(rows, size, dtype=getattr(torch, dtype), device=device.kind) for rows in (16, size))
    calls = {"torch.matmul": lambda: torch.matmul(a, b), "Kernel": lambda: kernel(a, b)}
    rounds = [[timeit.timeit(call, number=200) * 1e6 / 200 for call in calls.values()] for _ in range(25)]
    theirs_us, ours_us = map(min, zip(*rounds, strict=True))
    print(f"{device.id}, PyTorch {torch.__version__}, 16×{size}×{size} {dtype}")
    print(f"torch.matmul {theirs_us:.1f} µs, Kernel {ours_us:.1f} µs, ratio {ours_us / theirs_us:.2f}")


if __name__ == "__main__":
    main()
