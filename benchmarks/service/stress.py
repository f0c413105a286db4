"""The API under stress: large bad bodies, many idle event streams, and a model of many layers.

    python -m benchmarks.service.stress [--streams 1000]

It runs `warmtune serve --no-worker` on a new SQLite store, and reads that process's own CPU time and peak memory.
"""

import argparse
import json
import re
import socket
import tempfile
import time
from contextlib import ExitStack
from pathlib import Path
from typing import Any

import httpx
import numpy as np
import psutil

from benchmarks.harness.processes import Command
from history_db import workers
from service.context import open_service
from service.settings import Settings
from warmtune._runtime.detect import local_devices

MATMUL = {"op": "matmul", "m": 64, "n": 64, "k": 64}
LOOKUPS = 1000
_HEADER = '{"format":"warmtune-history","version":1}\n'


def bad_bodies() -> dict[str, tuple[str, str]]:
    """Return the path and the body of each bad request, by name."""

    def compact(value: Any) -> str:
        return json.dumps(value, separators=(",", ":"))

    def job_line(points: int) -> str:
        return _HEADER + compact({"type": "job", "curve": [[]] * points})

    layer = {"workload": MATMUL | {"epilogue": [0] * 450}}
    return {
        "an epilogue of 520,000 zeros": (
            "/v1/schedules/lookup",
            compact({"workload": MATMUL | {"epilogue": [0] * 520_000}}),
        ),
        "90,000 unknown fields": ("/v1/jobs", compact(dict.fromkeys(range(90_000), 0))),
        "340,000 empty layers": ("/v1/models", compact({"layers": [[]] * 340_000})),
        "1,000 layers of 450 bad values": ("/v1/models", compact({"layers": [layer] * 1000})),
        "an import of 240,000 empty points": ("/v1/import", job_line(240_000)),
        "an import of 31 MiB of empty points": ("/v1/import", job_line(31 * 2**20 // 3)),
        "an import of 31 MiB of blank lines": ("/v1/import", _HEADER + "\n" * 31 * 2**20),
    }


def cpu_s(process: psutil.Process) -> float:
    return float(sum(process.cpu_times()[:2]))


def lookup_p99_ms(client: httpx.Client) -> float:
    answers = (client.post("/v1/schedules/lookup", json={"workload": MATMUL}) for _ in range(LOOKUPS))
    return 1e3 * float(np.percentile([answer.elapsed.total_seconds() for answer in answers], 99))


def measure_streams(client: httpx.Client, process: psutil.Process, streams: int) -> None:
    job = client.post("/v1/jobs", json={"workload": MATMUL}).raise_for_status().json()
    print(f"a lookup's p99 with no streams: {lookup_p99_ms(client):.1f} ms")
    with ExitStack() as stack:
        for _ in range(streams):
            stream = stack.enter_context(socket.create_connection((client.base_url.host, client.base_url.port)))
            stream.sendall(f"GET /v1/jobs/{job['id']}/events HTTP/1.1\r\nHost: localhost\r\n\r\n".encode())
            assert stream.recv(4096).startswith(b"HTTP/1.1 200")
        before_s = cpu_s(process)
        time.sleep(20)
        print(f"{streams:,} idle streams: {(cpu_s(process) - before_s) / 20:.1%} of a core")
        print(f"a lookup's p99 with those streams: {lookup_p99_ms(client):.1f} ms")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--streams", type=int, default=1000)
    streams = parser.parse_args().streams
    with tempfile.TemporaryDirectory() as home:
        with open_service(Settings(home=Path(home), database_url=None)).database.write() as connection:
            workers.register(connection, local_devices()[-1].device, 0, 1, 3600)
        with Command("serve", "--port=0", "--no-worker", settings={"home": home}) as server, server.client() as client:
            process = psutil.Process(server.process.pid)
            measure_streams(client, process, streams)
            layers = [{"workload": MATMUL | {"m": m}} for m in range(1, 1001)]
            requests = bad_bodies() | {"a valid model of 1,000 layers": ("/v1/models", json.dumps({"layers": layers}))}
            for name, (path, body) in requests.items():
                before_s = cpu_s(process)
                status = client.post(path, content=body).status_code
                print(f"{name}: {status} after {cpu_s(process) - before_s:.2f} s of CPU")
            peak_kib = re.findall(r"VmHWM:\s*(\d+)", Path(f"/proc/{process.pid}/status").read_text())[0]
            print(f"the API's peak memory: {int(peak_kib) * 1024 / 1e6:.0f} MB")


if __name__ == "__main__":
    main()
