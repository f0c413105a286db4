"""Measures what the Python client costs: the time and memory until its first result, and the time of one call.

python -m benchmarks.service.client
"""

import argparse
import json
import statistics
import subprocess
import sys
import tempfile
from pathlib import Path

import warmtune
from benchmarks.harness.processes import ROOT, Command, environment

WORKLOAD = {"op": "matmul", "m": 8, "n": 16, "k": 16}
PROGRAM = """
import json, pathlib, re, time, timeit
began = time.perf_counter()
import numpy as np, warmtune
kernel = {load}
a, b = np.ones((8, 16), "float32"), np.ones((16, 16), "float32")
assert (kernel(a, b) == 16).all()
wall_s, cpu_s = time.perf_counter() - began, time.process_time()
peak_kib = int(re.search(r"VmHWM:\\s*(\\d+)", pathlib.Path("/proc/self/status").read_text())[1])
call_us = min(timeit.repeat(lambda: kernel(a, b), number=1000, repeat=10)) * 1000
print(json.dumps([wall_s, cpu_s, peak_kib * 1024 / 1e6, call_us]))
"""


def measure(load: str, source: Path, runs: int) -> list[float]:
    """Run a new interpreter with an empty cache several times, and give the median of each figure."""
    samples = []
    for _ in range(runs):
        with tempfile.TemporaryDirectory() as home:
            command = [sys.executable, "-c", PROGRAM.format(load=load)]
            samples.append(json.loads(subprocess.check_output(command, cwd=source, env=environment({"home": home}))))
    return [statistics.median(figures) for figures in zip(*samples, strict=True)]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--runs", type=int, default=7)
    parser.add_argument("--against", type=Path, help="another checkout, whose client is measured too")
    options = parser.parse_args()
    with (
        tempfile.TemporaryDirectory() as home,
        Command("serve", "--port", "0", "--device", "cpu", settings={"home": home}) as server,
        warmtune.Client(server.url, cache=home) as client,
    ):
        client.wait(client.submit(WORKLOAD, max_trials=2))
        client.kernel(WORKLOAD, device="cpu").save(saved := f"{home}/saved")
        fetch = f"warmtune.Client({server.url!r}).kernel({WORKLOAD}, device='cpu')"
        ways = [("`client.kernel`", fetch, ROOT), ("`warmtune.load`", f"warmtune.load({saved!r})", ROOT)]
        if options.against:
            ways.append((f"`client.kernel` in {options.against}", fetch, options.against))
        print("| way | first result, s | CPU, s | peak memory, MB | a call, µs |\n| --- | --- | --- | --- | --- |")
        for name, load, source in ways:
            wall_s, cpu_s, megabytes, call_us = measure(load, source, options.runs)
            print(f"| {name} | {wall_s:.2f} | {cpu_s:.2f} | {megabytes:.0f} | {call_us:.0f} |")


if __name__ == "__main__":
    main()
