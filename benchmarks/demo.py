"""Starts the service on an empty store, and tunes a few ResNet-50 layers over REST, with history and without."""

import argparse
import json
import tempfile
from typing import Any

import httpx
from rich import box
from rich.console import Console
from rich.table import Table

from benchmarks.harness.processes import ROOT, Command, finished

LAYERS = 4


def layers(on_gpu: bool) -> list[dict[str, Any]]:
    """The network's first 3×3 convolutions. A CPU has no half-precision arithmetic to speak of, so it gets float32."""
    lines = (ROOT / "benchmarks/workloads/resnet50.jsonl").read_text().splitlines()
    chosen = [layer for layer in map(json.loads, lines) if layer.get("kernel") == [3, 3]][:LAYERS]
    return chosen if on_gpu else [layer | {"dtype": "float32"} for layer in chosen]


def tune(client: httpx.Client, request: dict[str, Any]) -> dict[str, Any]:
    job = finished(client, client.post("/v1/jobs", json=request).raise_for_status().json()["id"])
    if job["status"] != "succeeded":
        raise SystemExit(f"{job['label']} {job['status']}: {job['error']}")
    return job


def name(layer: dict[str, Any]) -> str:
    stride = f" /{layer['stride'][0]}" if layer["stride"][0] > 1 else ""
    return f"{layer['height']}×{layer['width']} {layer['in_channels']}→{layer['out_channels']}{stride}"


def cells(job: dict[str, Any]) -> tuple[str, str]:
    return f"{job['best']['latency_us']:,.1f} µs", f"{job['seconds']:.1f} s"


def demonstrate(client: httpx.Client, console: Console, max_seconds: float) -> None:
    devices = client.get("/v1/devices").raise_for_status().json()["items"]
    device = max(devices, key=lambda device: device["kind"] == "cuda")
    options = {"device": device["id"], "budget": {"max_seconds": max_seconds}}
    first, *rest = layers(device["kind"] == "cuda")
    console.print(f"Tuning on {device['model']}, for at most {max_seconds:.0f} s a search. Watch: {client.base_url}")

    table = Table(f"3×3 convolution\n{first['dtype']}", box=box.SIMPLE_HEAD)
    for heading in ("with history\nlatency", "search", "without\nlatency", "search", "saved*"):
        table.add_column(heading, justify="right")
    with console.status("The first layer starts the history"):
        job = tune(client, {"workload": first, "history": False, **options})
    table.add_row(name(first), "", "", *cells(job), "")
    for number, layer in enumerate(rest, 2):
        with console.status(f"Layer {number} of {LAYERS}, with history and then without"):
            job = tune(client, {"workload": layer, "compare": True, **options})
            control = finished(client, job["control_id"])
        if control["status"] != "succeeded":
            raise SystemExit(f"{control['label']} {control['status']}: {control['error']}")
        saving = finished(client, job["id"])["saving"]
        table.add_row(name(layer), *cells(job), *cells(control), f"{saving['saved_s']:.1f} s")
    console.print(table)
    console.print("* The difference in seconds until each came within 5% of the fastest trial.")
    if device["kind"] == "cpu":
        console.print("  It is small on a CPU, where each shape is compiled anew. See docs/search.md for a GPU's.")

    again = tune(client, {"workload": rest[-1], **options})
    console.print(f"Asked again, the last layer came from the store, with {again['trials']} trials.")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--max-seconds", type=float, default=15.0, help="the budget of each search")
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory(prefix="warmtune-demo-") as home:
        settings = {"home": home, "log_level": "warning"}
        with (
            Command("serve", "--port", "0", "--device", "auto", settings=settings) as server,
            server.client() as client,
        ):
            demonstrate(client, Console(highlight=False, markup=False), arguments.max_seconds)


if __name__ == "__main__":
    main()
