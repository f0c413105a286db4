"""Whole models against PyTorch.

    python -m benchmarks.models.against_torch [--max-seconds S] [--deadline S] [--json FILE]

ResNet-50 and BERT-base are built with random weights, exported, and taken through the steps of `warmtune model` on one
fresh store: in float16 on a GPU, else in float32. Every side is replayed as a CUDA graph, in turns, after the tuning.
Meanwhile other processes fill torch.compile's cache; its choices of kernel, and cuDNN's, are made on the idle device.
"""

import argparse
import json
import os
import statistics
import sys
import tempfile
import time
import traceback
from collections.abc import Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import TYPE_CHECKING, Any

from benchmarks.models.torch_models import MODELS, Peer, mean_us
from warmtune._runtime.detect import LocalDevice, local_devices
from warmtune._runtime.libraries import load_runtime

if TYPE_CHECKING:
    from service.cli.connection import Connection
    from tuner.models.network import Network

_STARTED = time.monotonic()
_ROUNDS = 7


def say(text: str) -> None:
    """Print a line of progress. It bypasses `sys.stdout`, which the importer silences."""
    print(f"[{time.monotonic() - _STARTED:5.1f} s] {text}", file=sys.__stdout__, flush=True)


class Entry:
    """The steps of the benchmark for one model. `row` collects its figures."""

    def __init__(self, name: str, local: LocalDevice, folder: Path, deadline: float) -> None:
        self.name, self._local, self._deadline = name, local, deadline
        self._onnx, self._out = folder / f"{name}.onnx", folder / name
        self._on_gpu = local.device.kind == "cuda"
        self.row: dict[str, Any] = {"model": name}
        self.peer = Peer(name, local.device.kind)
        self.peer.send("export", self._onnx)

    @contextmanager
    def step(self, what: str) -> Iterator[None]:
        """Report a failure and go on, so that only the figures that depend on this step are lost."""
        try:
            yield
        except TimeoutError as error:
            say(f"{self.name}: {what}: {error}")
        except Exception:
            say(f"{self.name}: {what} failed\n{traceback.format_exc()[-2500:]}")

    def read(self) -> "Network":
        from tuner.models.network import read_network

        self.peer.wait(self._deadline)
        self.peer.send("place")
        network = read_network(self._onnx, {}, dtype="float16" if self._on_gpu else None)
        say(f"{self.name}: read, {len(network.workloads)} workloads")
        return network

    def tune(self, connection: "Connection", network: "Network", max_seconds: float) -> Any:
        from service.cli.model_build import fetch_kernels, tune

        tuned = tune(connection, network, self._local.device.id, {"max_seconds": max_seconds}, quiet=True)
        jobs = [connection.call("GET", f"/v1/jobs/{layer['job_ids'][0]}") for layer in tuned["layers"]]
        self.row |= {"tuning_s": tuned["seconds"], "trials": tuned["trials"], "workloads": len(jobs)}
        self.row["held"] = [job["label"] for job in jobs if job["repeat_of"] or _held_by_history(job)]
        say(f"{self.name}: {tuned['error'] or tuned['status']}, {tuned['trials']} trials, {tuned['seconds']:.0f} s")
        return fetch_kernels(connection, tuned, Path(tempfile.mkdtemp(dir=self._out.parent)))

    def compile(self, network: "Network", kernels: Any) -> None:
        from tuner.models.check import Check
        from tuner.models.compile.compiler import compile_network

        manifest = compile_network(network, kernels, self._local, self._out)
        self.row["tuned_flops"] = manifest.tuned_flops / (manifest.tuned_flops + manifest.untuned_flops)
        self._example = Check(network).examples[0]
        say(f"{self.name}: compiled")

    def load(self) -> None:
        from tuner.models.compile.profile import profile
        from warmtune._runtime.model import CompiledModel

        self._model = CompiledModel(self._out, self._local.ordinal)
        self.row["error"] = max(self._example.errors(self._model.run(dict(self._example.inputs))).values())
        self.row["warmtune_us"] = self._sample()
        say(f"{self.name}: {self.row['warmtune_us']:,.0f} µs, error {self.row['error']:.2g} against ONNX Runtime")
        self.row["layers"] = [row._asdict() for row in profile(self._model)]
        for row in sorted(self.row["layers"], key=lambda row: -row["total_us"])[:10]:
            print(f"    {row['total_us']:9,.1f} µs  {row['layers']:3} × {row['label']}", flush=True)

    def race(self, side: str) -> None:
        theirs, ours = [], []
        for _ in range(_ROUNDS):
            theirs.append(self.peer.call(self._deadline + 2, "sample", side, self._repeats))
            ours += [self._sample()] if "warmtune_us" in self.row else []
        self.row[f"{side}_us"] = statistics.median(theirs)
        if ours:
            self.row["warmtune_us"] = statistics.median(ours)
            self.row[f"{side}_ratio"] = statistics.median(theirs) / statistics.median(ours)
        say(f"{self.name}: {side} {self.row[f'{side}_us']:,.0f} µs, ratio {self.row.get(f'{side}_ratio', 0):.2f}")

    @property
    def _repeats(self) -> int:
        return 50 if self._on_gpu else 1

    def _sample(self) -> float:
        return mean_us(self._model.launch, self._model.device.sync, self._repeats)


def _held_by_history(job: Any) -> bool:
    """Return whether a seed came from this very shape, with or without constant weights."""
    loose = {"constant_weights": None}
    return any(seed["workload"] | loose == job["workload"] | loose for seed in job["seeds"])


def tune_all(entries: list[Entry], local: LocalDevice, max_seconds: float) -> None:
    """Models are read and compiled in another thread, while the device tunes."""
    from service.cli.connection import connect

    with ThreadPoolExecutor(1) as compiler:
        networks = [compiler.submit(entry.read) for entry in entries]
        compiled: list[tuple[Entry, Future[None]]] = []
        with connect(None, None) as connection:
            connection.offer(local.device.id)
            connection.need_worker()
            for entry, network in zip(entries, networks, strict=True):
                with entry.step("tuning"):
                    kernels = entry.tune(connection, network.result(), max_seconds)
                    compiled.append((entry, compiler.submit(entry.compile, network.result(), kernels)))
        for entry, future in compiled:
            with entry.step("compiling"):
                future.result()


def race_all(entries: list[Entry], deadline: float) -> None:
    for entry in entries:
        with entry.step("loading"):
            entry.load()
        with entry.step("PyTorch"):
            entry.row["peer"] = entry.peer.call(deadline, "version")
            entry.peer.call(deadline, "ready", "eager")
            entry.race("eager")
    ready = []
    for entry in entries:
        with entry.step("torch.compile"):
            entry.peer.send("ready", "compiled")
    for entry in entries:
        with entry.step("torch.compile"):
            entry.peer.wait(deadline)
            ready.append(entry)
    for entry in entries:
        if entry not in ready:
            entry.peer.close()  # It would disturb the other timings.
    for entry in ready:
        with entry.step("torch.compile"):
            entry.race("compiled")


def table(rows: list[dict[str, Any]]) -> str:
    columns = {
        "model": "{model}",
        "tuning": "{tuning_s:.0f} s, {trials} trials",
        "shapes in the history": "{in_history} of {workloads}",
        "FLOPs tuned": "{tuned_flops:.1%}",
        "error": "{error:.1e}",
        "warmtune, µs": "{warmtune_us:,.0f}",
        "PyTorch, µs (ratio)": "{eager_us:,.0f} ({eager_ratio:.2f})",
        "torch.compile, µs (ratio)": "{compiled_us:,.0f} ({compiled_ratio:.2f})",
    }

    def cell(form: str, row: dict[str, Any]) -> str:
        try:
            return form.format(**row, in_history=len(row.get("held", ())))
        except KeyError:
            return "–"

    lines = [columns, ["---"] * len(columns), *([cell(form, row) for form in columns.values()] for row in rows)]
    return "\n".join(f"| {' | '.join(line)} |" for line in lines)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--models", nargs="+", choices=MODELS, default=list(MODELS))
    parser.add_argument("--max-seconds", type=float, default=180, help="of tuning, for each model")
    parser.add_argument("--deadline", type=float, default=1800, help="seconds after which PyTorch is not waited for")
    parser.add_argument("--json", type=Path, help="write every figure here, with each layer's time")
    options = parser.parse_args()
    local, deadline = local_devices()[0], _STARTED + options.deadline
    with ExitStack() as stack:
        folder = Path(stack.enter_context(tempfile.TemporaryDirectory(ignore_cleanup_errors=True)))
        os.environ.pop("WARMTUNE_DATABASE_URL", None)
        os.environ |= {"WARMTUNE_HOME": str(folder / "home"), "TORCHINDUCTOR_COMPILE_THREADS": "1"}
        entries = [Entry(name, local, folder, deadline) for name in options.models]
        fillers = [Peer(name, local.device.kind) for name in options.models]
        for peer in (*fillers, *(entry.peer for entry in entries)):
            stack.callback(peer.close)
        for filler in fillers:
            filler.send("fill_cache")
        load_runtime()
        tune_all(entries, local, options.max_seconds)
        for entry, filler in zip(entries, fillers, strict=True):
            with entry.step("filling torch.compile's cache"):
                filler.wait(time.monotonic())
            filler.close()
        race_all(entries, deadline)
        rows = [entry.row for entry in entries]
        print(f"\n{local.device.id}; {local.device.toolchain}; {rows[0].get('peer')}\n\n{table(rows)}", flush=True)
        if options.json:
            options.json.write_text(json.dumps(rows, indent=1))


if __name__ == "__main__":
    main()
