"""Runs `warmtune serve` and `warmtune worker` as processes, the way that a user does."""

import json
import os
import signal
import subprocess
import sys
import time
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import IO, Any, Self, TypeVar

import httpx

ROOT = Path(__file__).parents[2]
Found = TypeVar("Found")


def environment(settings: Mapping[str, object]) -> dict[str, str]:
    """This process's environment with only the given `WARMTUNE_*` settings, so that no real store is touched.

    Unless they say otherwise, idle workers compile nothing ahead, since that would disturb what is being measured.
    """
    settings = {"precompile": False, **settings}
    inherited = {name: value for name, value in os.environ.items() if not name.startswith("WARMTUNE_")}
    return inherited | {f"WARMTUNE_{name.upper()}": str(value) for name, value in settings.items()}


def wait_for(look: Callable[[], Found | None], timeout_s: float = 120.0, every_s: float = 0.05) -> Found:
    """The first true value that `look` gives."""
    deadline = time.monotonic() + timeout_s
    while not (found := look()):
        if time.monotonic() > deadline:
            raise TimeoutError(f"it did not happen within {timeout_s:.0f} s")
        time.sleep(every_s)
    return found


class Command:
    """A long-running command. Entering waits until it is ready; leaving interrupts it and waits for its end."""

    def __init__(
        self,
        *arguments: str,
        settings: Mapping[str, object],
        module: str = "service",
        log: IO[Any] | None = None,
        source: Path = ROOT,
    ) -> None:
        """`source` is the tree that it runs from."""
        command = [sys.executable, "-m", module, *arguments, "--json"]
        self.process = subprocess.Popen(
            command, cwd=source, env=environment(settings), stdin=subprocess.DEVNULL, stdout=subprocess.PIPE, stderr=log
        )
        self.url = ""

    def __enter__(self) -> Self:
        assert self.process.stdout is not None
        announced = json.loads(self.process.stdout.readline() or '{"error": "it ended without a word"}')
        if "error" in announced:
            self.__exit__()
            raise RuntimeError(f"warmtune did not start: {announced['error']}")
        self.url = announced.get("url", "")
        return self

    def __exit__(self, *_: object) -> None:
        self.process.send_signal(signal.SIGINT)
        try:
            self.process.communicate(timeout=60)
        finally:
            self.process.kill()

    def client(self, token: str | None = None) -> httpx.Client:
        headers = {"Authorization": f"Bearer {token}"} if token else {}
        return httpx.Client(base_url=self.url, headers=headers, timeout=60, trust_env=False)


def finished(client: httpx.Client, job_id: str, timeout_s: float = 600.0, every_s: float = 0.1) -> dict[str, Any]:
    """The job, once it has ended."""

    def look() -> dict[str, Any] | None:
        job: dict[str, Any] = client.get(f"/v1/jobs/{job_id}").raise_for_status().json()
        return job if job["status"] not in ("queued", "running") else None

    return wait_for(look, timeout_s, every_s)
