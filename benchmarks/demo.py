"""Shows what history saves: it tunes three layers of one network, and then three of others with history and without."""

import argparse
import shlex
import statistics
import sys
import tempfile
import time
import timeit
from collections.abc import Callable
from pathlib import Path
from typing import Any

import httpx
import numpy as np
from rich import box
from rich.console import Console
from rich.table import Table

import warmtune
from benchmarks.harness.processes import Command, finished

Fields = dict[str, Any]
_SETTLE_S = 0.5
"""One side's threads get this long to stop spinning before the other side is timed."""


def convolution(size: int, in_channels: int, out_channels: int, kernel: int) -> Fields:
    sizes = {"height": size, "width": size, "in_channels": in_channels, "out_channels": out_channels, "kernel": kernel}
    return {"op": "conv2d", **sizes, "padding": kernel // 2, "layout": "NHWC", "epilogue": ["bias", "relu"]}


def linear(m: int, n: int, k: int) -> Fields:
    weights = {"transpose_b": True, "constant_weights": True}
    return {"op": "matmul", "m": m, "n": n, "k": k, **weights, "epilogue": ["bias"]}


PAST = {
    "ResNet-50 3×3 conv": convolution(28, 128, 128, 3),
    "ResNet-50 1×1 conv": convolution(56, 256, 64, 1),
    "BERT matmul": linear(128, 768, 768),
}
NEW = {
    "GoogLeNet 3×3 conv": convolution(14, 144, 288, 3),
    "GoogLeNet 1×1 conv": convolution(28, 256, 128, 1),
    "GPT-2 matmul": linear(96, 1024, 1024),
}


def ended(http: httpx.Client, job_id: str) -> Fields:
    job = finished(http, job_id, every_s=0.25)
    if job["status"] != "succeeded":
        raise SystemExit(f"{job['label']} {job['status']}: {job['error']}")
    return job


def tune(http: httpx.Client, **request: Any) -> Fields:
    return ended(http, http.post("/v1/jobs", json=request).raise_for_status().json()["id"])


def compare(http: httpx.Client, table: Table, name: str, **request: Any) -> None:
    """Tune a layer with history and without, and add a row for each."""
    job = tune(http, compare=True, **request)
    control = ended(http, job["control_id"])
    job = ended(http, job["id"])
    with_s, without_s, saved_s = (
        f"{job['saving'][field]:.2f} s" if job["saving"]["kind"] == "measured" else "busy"
        for field in ("with_history_s", "without_history_s", "saved_s")
    )
    for side, cells in ((job, (name, "with", with_s, saved_s)), (control, ("", "without", without_s, ""))):
        table.add_row(*cells, f"{side['seconds']:.1f} s", f"{side['best']['latency_us']:,.1f} µs")


def show_savings(http: httpx.Client, console: Console, max_seconds: float) -> None:
    devices = http.get("/v1/devices").raise_for_status().json()["items"]
    device = max(devices, key=lambda device: device["kind"] == "cuda")
    dtype = {"dtype": "float16" if device["kind"] == "cuda" else "float32"}
    options = {"device": device["id"], "budget": {"max_seconds": max_seconds}}
    console.print(f"Tuning {dtype['dtype']} layers on {device['model']}.\nWatch at {http.base_url}\n")
    for name, layer in PAST.items():
        job = tune(http, workload=layer | dtype, **options)
        console.print(f"  {name}: {job['best']['latency_us']:,.1f} µs, after {job['seconds']:.1f} s")
    console.print("\nThose are now history. Each new layer is tuned with it, and again without:")
    table = Table("layer", "history", box=box.SIMPLE_HEAD, pad_edge=False)
    for heading in ("to 5%*", "saved", "whole search", "winner"):
        table.add_column(heading, justify="right")
    for name, layer in NEW.items():
        compare(http, table, name, workload=layer | dtype, **options)
    console.print(table)
    console.print("* The time until a search came within 5% of the better winner.\n")


def median_us(call: Callable[[], object]) -> float:
    time.sleep(_SETTLE_S)
    return 1e6 * statistics.median(timeit.repeat(call, number=1, repeat=200))


def call_a_winner(client: warmtune.Client, console: Console, max_seconds: float) -> None:
    """It runs on the CPU even beside a GPU, since NumPy's arrays are there."""
    name, layer = list(NEW.items())[-1]
    job = client.wait(client.submit(layer, device="cpu", max_seconds=max_seconds))
    rng = np.random.default_rng(0)
    a, b, bias = (rng.standard_normal([layer[size] for size in sizes], np.float32) for sizes in ("mk", "nk", "n"))
    kernel = client.kernel(layer, device="cpu").bind(b)
    out, expected = kernel(a, bias), a @ b.T + bias
    error = np.abs(out - expected).max() / np.abs(expected).max()
    ours_us, numpy_us = median_us(lambda: kernel(a, bias, out=out)), median_us(lambda: a @ b.T + bias)
    console.print(f"Asked for the {name} on the CPU, the service ran {job.trials} more trials.")
    console.print(f"Its kernel takes {ours_us:,.0f} µs and NumPy {numpy_us:,.0f} µs. They differ by {error:.0e}.")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--max-seconds", type=float, default=15.0, help="the budget of each search")
    max_seconds = parser.parse_args().max_seconds
    home, console = tempfile.mkdtemp(prefix="warmtune-demo-"), Console(highlight=False, markup=False)
    with (
        Command("serve", "--port", "0", settings={"home": home, "log_level": "warning"}) as server,
        server.client() as http,
    ):
        show_savings(http, console, max_seconds)
        with warmtune.Client(server.url, cache=Path(home) / "client") as client:
            call_a_winner(client, console, max_seconds)
    command = shlex.quote(str(Path(sys.executable).with_name("warmtune")))
    console.print("\nThe store is kept. To see it at http://localhost:8000:")
    console.print(f"  WARMTUNE_HOME={shlex.quote(home)} {command} serve", soft_wrap=True)


if __name__ == "__main__":
    main()
