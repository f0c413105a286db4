"""Attention on a CPU against PyTorch's: `python -m benchmarks.kernels.cpu_attention [--max-seconds S]`.

Each workload is tuned over REST on one new store, checked against PyTorch, and timed in turns with it. PyTorch runs in
a process of its own with as many threads, and each side's threads stop spinning before the other's turn.
"""

import argparse
import json
import multiprocessing
import statistics
import tempfile
import time
import timeit
from collections.abc import Callable
from concurrent.futures import Executor, ProcessPoolExecutor

import numpy as np

import warmtune
from benchmarks.harness.processes import Command
from benchmarks.harness.suites import suite
from tuner.arrays import Array
from tuner.ops.attention import Attention
from tuner.ops.lib.reference import random_inputs
from warmtune._runtime.detect import local_devices

_ROUNDS, _RUNS = 7, 6
_SETTLE_S = 0.15


def times_us(run: Callable[[], object]) -> list[float]:
    """One round of samples, after as many runs to warm up."""
    time.sleep(_SETTLE_S)
    return [1e6 * seconds for seconds in timeit.repeat(run, number=1, repeat=2 * _RUNS)[_RUNS:]]


def theirs(w: Attention, threads: int) -> tuple[list[float], Array]:
    """One round of PyTorch's times, and its output."""
    import torch

    torch.set_num_threads(threads)
    given = [torch.from_numpy(array) for array in random_inputs(w, 0)]
    q, k, v = (each.transpose(1, 2) if w.layout == "BSHD" else each for each in given[:3])
    options = {"attn_mask": given[3] if w.mask else None, "is_causal": w.causal, "enable_gqa": w.group_size > 1}

    def run() -> Array:
        out = torch.nn.functional.scaled_dot_product_attention(q, k, v, **options)
        return np.asarray(out.transpose(1, 2) if w.layout == "BSHD" else out)

    return times_us(run), run()


def race(w: Attention, kernel: warmtune.Kernel, peer: Executor, threads: int) -> tuple[list[float], list[float]]:
    """Our times and PyTorch's. Both include the call from Python and the allocation of the output."""
    inputs, our_us, their_us = random_inputs(w, 0), [], []
    for _ in range(_ROUNDS):
        samples, answer = peer.submit(theirs, w, threads).result()
        their_us += samples
        our_us += times_us(lambda: kernel(*inputs))
    np.testing.assert_allclose(kernel(*inputs), answer, atol=1e-4)
    return our_us, their_us


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--max-seconds", type=float, default=15, help="of tuning, for each workload")
    max_seconds, device, ratios = parser.parse_args().max_seconds, local_devices()[-1].device, []
    print("| workload | warmtune, µs | PyTorch, µs | ratio | ratio of minima |\n" + "| --- " * 5 + "|")
    with (
        tempfile.TemporaryDirectory() as home,
        ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as peer,
        Command("serve", "--port=0", "--device=cpu", settings={"home": home, "log_level": "warning"}) as server,
        warmtune.Client(server.url, cache=home) as client,
    ):
        for w in suite("attention-cpu"):
            assert isinstance(w, Attention)
            client.wait(client.submit(json.loads(w.key), device="cpu", max_seconds=max_seconds))
            our_us, their_us = race(w, client.kernel(json.loads(w.key), device="cpu"), peer, device.cores)
            medians = statistics.median(our_us), statistics.median(their_us)
            ratios.append((medians[1] / medians[0], min(their_us) / min(our_us)))
            print(
                f"| {w.label} | {medians[0]:,.0f} | {medians[1]:,.0f} | {ratios[-1][0]:.2f} | {ratios[-1][1]:.2f} |",
                flush=True,
            )
    by_medians, by_minima = map(statistics.geometric_mean, zip(*ratios, strict=True))
    print(f"\nPyTorch's time over ours on {device.id}: {by_medians:.2f} by medians, {by_minima:.2f} by minima")


if __name__ == "__main__":
    main()
