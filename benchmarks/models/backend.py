"""`torch.compile(backend="warmtune")` against Inductor, on one fresh store and one fresh cache for each compiler.

    python -m benchmarks.models.backend                                       # the eleven networks
    python -m benchmarks.models.backend whisper vit gpt2 --max-autotune --at-once 1
    python -m benchmarks.models.backend generate-1 generate-16 train          # Llama's `generate`, and GPT-2's training

Several tasks compile at once, each side in its own process. Only one process at a time tunes or autotunes on the
device, and the wait for that is left out of its compile time. The sides are then timed in turns, one task at a time.
Compile times share the host's cores, so compare them only with `--at-once 1`.
"""

import argparse
import json
import os
import statistics
import sys
import tempfile
import time
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from functools import partial
from pathlib import Path
from typing import Any

from benchmarks.harness.processes import Command
from benchmarks.models.backend_tasks import SIDES, TASKS, Contestant, Settings
from benchmarks.models.networks import NETWORKS
from benchmarks.models.peers import Peer, in_turns
from warmtune._runtime.detect import local_devices, usable_cores

Row = dict[str, Any]
_FAILURES = (RuntimeError, TimeoutError, EOFError, OSError)
_STARTED = time.monotonic()


def say(text: str) -> None:
    print(f"[{time.monotonic() - _STARTED:5.1f} s] {text}", flush=True)


def start(tasks: Sequence[str], sides: Sequence[str], kind: str, folder: Path) -> dict[tuple[str, str], Peer]:
    """Start a process for each task and side. It begins by importing PyTorch."""
    peers = {}
    for task in tasks:
        for side in sides:
            os.environ["TORCHINDUCTOR_CACHE_DIR"] = str(folder / side)
            os.environ["TORCHINDUCTOR_COMPILE_THREADS"] = str(max(usable_cores() // len(tasks) // len(sides), 1))
            peers[task, side] = Peer(Contestant, task, side, kind)
    return peers


def prepare(peers: dict[tuple[str, str], Peer], settings: Settings, deadline: float) -> dict[str, Row]:
    """Compile all at once. Give each task's figures, by side, for the sides that did not fail."""
    threads = ThreadPoolExecutor(len(peers))
    answers = {name: threads.submit(peer.call, "prepare", settings) for name, peer in peers.items()}
    rows: dict[str, Row] = {task: {} for task, _ in peers}
    for (task, side), peer in peers.items():
        try:
            rows[task][side] = figures = answers[task, side].result(max(deadline - time.monotonic(), 0))
        except _FAILURES as error:
            say(f"{task} under {side} failed: {error!r}".replace("\\n", "\n"))
            peer.close()  # It might disturb the timings.
        else:
            say(f"{task} under {side}: compiled in {figures['compile_s']:.0f} s, error {figures['error']:.1e}")
            print(figures.get("report", ""), end="\n" * ("report" in figures), flush=True)
    return rows


def race(row: Row, peers: dict[str, Peer], rounds: int, *, profiles: bool) -> None:
    """Time the sides in turns, and add each one's median to its figures."""
    for side, us in in_turns({side: partial(peer.call, "sample") for side, peer in peers.items()}, rounds).items():
        row[side]["us"] = us
    for side, peer in peers.items() if profiles else ():
        say(f"kernels under {side}:\n{peer.call('profile')}")


def ratio(row: Row, side: str) -> float | None:
    """Give that side's time over warmtune's."""
    theirs, ours = (row.get(name, {}).get("us") for name in (side, "warmtune"))
    return theirs / ours if theirs and ours else None


def line(task: str, row: Row) -> str:
    parts = []
    for side, figures in row.items():
        if "us" in figures:
            rate = f" ({1e6 * figures['tokens'] / figures['us']:,.0f} tokens/s)" if "tokens" in figures else ""
            parts.append(f"{side} {figures['us']:,.0f} µs{rate}, {figures['compile_s']:.0f} s to compile")
            parts[-1] += f", ratio {value:.2f}" if side != "warmtune" and (value := ratio(row, side)) else ""
    if ours := row.get("warmtune"):
        parts.append(f"{ours['swapped']} of {ours['layers']} layers swapped in {ours['tuning_s']:.0f} s")
        if "workloads_for_new_prompts" in ours:
            parts.append(f"{ours['workloads_for_new_prompts']} more workloads for new prompt lengths")
    return f"{task}: {'; '.join(parts)}"


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("tasks", nargs="*", default=list(NETWORKS), metavar="TASK", help=", ".join(TASKS))
    parser.add_argument("--max-autotune", action="store_true", help="also compile with Inductor's max-autotune")
    parser.add_argument("--at-once", type=int, default=6, help="how many tasks compile together")
    parser.add_argument("--max-seconds", type=float, help="of tuning, for each workload")
    parser.add_argument("--deadline", type=float, default=1800, help="seconds after which no compile is waited for")
    parser.add_argument("--server", help="a running service to use, with its history, in place of a fresh one")
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--layers", type=int, help="cut the Llama of `generate` and the GPT-2 of `train` to this many")
    parser.add_argument("--profile", action="store_true", help="list each side's slowest kernels, on a GPU")
    parser.add_argument("--tiny", action="store_true", help="rehearse: small sizes, one trial, and every swap kept")
    parser.add_argument("--jsonl", type=Path, help="add each task's figures to this file as soon as it is timed")
    arguments = parser.parse_args()
    if unknown := set(arguments.tasks) - set(TASKS):
        parser.error(f"there is no task {min(unknown)}")
    return arguments


def main() -> None:
    arguments = parse_arguments()
    device, sides = local_devices()[0].device, SIDES if arguments.max_autotune else SIDES[:2]
    options: dict[str, Any] = {"warmtune.max_trials": 1, "warmtune.always_swap": True} if arguments.tiny else {}
    if arguments.max_seconds:
        options["warmtune.max_seconds"] = arguments.max_seconds
    rows: dict[str, Row] = {}
    with ExitStack() as stack:
        folder = Path(stack.enter_context(tempfile.TemporaryDirectory(ignore_cleanup_errors=True)))
        os.environ["WARMTUNE_HOME"] = str(folder / "client")
        server, serve = arguments.server, ("serve", "--port", "0", "--device", device.id)
        for first in range(0, len(arguments.tasks), arguments.at_once):
            peers = start(arguments.tasks[first : first + arguments.at_once], sides, device.kind, folder)
            for peer in peers.values():
                stack.callback(peer.close)
            server = server or stack.enter_context(Command(*serve, settings={"home": folder, "log_level": "error"})).url
            settings = Settings(server, folder / "lock", options, arguments.tiny, arguments.layers)
            for task, row in prepare(peers, settings, _STARTED + arguments.deadline).items():
                try:
                    race(row, {side: peers[task, side] for side in row}, arguments.rounds, profiles=arguments.profile)
                except _FAILURES as error:
                    say(f"{task} could not be timed: {error!r}")
                rows[task] = row
                say(line(task, row))
                if arguments.jsonl:
                    with arguments.jsonl.open("a") as file:
                        print(json.dumps({"task": task, "device": device.id, **row}), file=file)
            for peer in peers.values():
                peer.close()
        for side in set(sides) - {"warmtune"}:
            if ratios := [value for row in rows.values() if (value := ratio(row, side))]:
                mean, least = statistics.geometric_mean(ratios), min(ratios)
                say(f"{device.id}, against {side}: {mean:.2f} over {len(ratios)} of {len(rows)}; least {least:.2f}")
    sys.exit(0 if all(ratio(row, "inductor") for row in rows.values()) else 1)


if __name__ == "__main__":
    main()
