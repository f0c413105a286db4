"""The seconds from starting a new install's service until the library of its first winner has been fetched."""

import argparse
import tempfile
import time

from benchmarks.harness.processes import Command, finished


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", default="cuda", choices=("cuda", "cpu"))
    parser.add_argument("--runs", type=int, default=3)
    options = parser.parse_args()
    dtype = "float16" if options.device == "cuda" else "float32"
    request = {"workload": {"op": "matmul", "m": 256, "n": 3072, "k": 1024, "transpose_b": True, "dtype": dtype}}
    for _ in range(options.runs):
        with tempfile.TemporaryDirectory() as home:
            start, settings = time.monotonic(), {"home": home, "log_level": "warning"}
            with (
                Command("serve", "--port=0", f"--device={options.device}", settings=settings) as server,
                server.client() as http,
            ):
                listening_s = time.monotonic() - start
                job = finished(http, http.post("/v1/jobs", json=request).raise_for_status().json()["id"])
                http.get(f"/v1/schedules/{job['best']['schedule_id']}/library").raise_for_status()
                parts = f"the service listened after {listening_s:.1f} s, and the search took {job['seconds']:.1f} s"
                print(f"{time.monotonic() - start:.1f} s: {parts}", flush=True)


if __name__ == "__main__":
    main()
