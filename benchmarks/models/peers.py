"""Runs a rival in a process of its own, apart from TVM, and times it in turns with a compiled model."""

import multiprocessing
import statistics
import time
import traceback
from collections.abc import Callable, Mapping
from typing import Any


def mean_us(launch: Callable[[], object], wait: Callable[[], object], repeats: int) -> float:
    """Take one sample. Every side is timed by this."""
    launch()
    wait()
    start = time.perf_counter()
    for _ in range(repeats):
        launch()
    wait()
    return (time.perf_counter() - start) * 1e6 / repeats


def in_turns(samplers: Mapping[str, Callable[[], float]], rounds: int, pause_s: float = 0.0) -> dict[str, float]:
    """Return each side's median. The pause lets one side's threads stop spinning before the next side's turn."""
    samples: dict[str, list[float]] = {side: [] for side in samplers}
    for _ in range(rounds):
        for side, sample in samplers.items():
            time.sleep(pause_s)
            samples[side].append(sample())
    return {side: statistics.median(each) for side, each in samples.items()}


class Peer:
    """An object in another process, made by `kind(*arguments)`. Calls are answered in order."""

    def __init__(self, kind: Callable[..., Any], *arguments: object) -> None:
        context = multiprocessing.get_context("spawn")
        self._pipe, theirs = context.Pipe()
        self._process = context.Process(target=_serve, args=(theirs, kind, arguments))
        self._process.start()
        theirs.close()

    def call(self, method: str, *arguments: object) -> Any:
        self._pipe.send((method, arguments))
        failure, answer = self._pipe.recv()
        if failure:
            raise RuntimeError(failure)
        return answer

    def close(self) -> None:
        self._process.kill()
        self._process.join()


def _serve(pipe: Any, kind: Callable[..., Any], arguments: tuple[object, ...]) -> None:
    served = kind(*arguments)
    while True:
        method, arguments = pipe.recv()
        try:
            pipe.send((None, getattr(served, method)(*arguments)))
        except Exception:
            pipe.send((traceback.format_exc()[-1500:], None))
