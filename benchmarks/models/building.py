"""Runs `warmtune model` as a user does, and times it."""

import json
import math
import os
import subprocess
import sys
import time
from pathlib import Path
from typing import Any


def build(onnx: Path, *options: object) -> dict[str, Any]:
    """Compile a file into the folder of its name, and return the command's report with its `wall_s`.

    Each file has a store of its own beside it, so its first build is a new install's. The stores share their locks,
    so that builds which run side by side take turns on the device.
    """
    home, locks = onnx.with_suffix(".home"), onnx.with_name("locks")
    if not home.exists():
        locks.mkdir(exist_ok=True)
        home.mkdir()
        (home / "locks").symlink_to(locks)
    environment = {name: value for name, value in os.environ.items() if not name.startswith("WARMTUNE_")}
    command = [sys.executable, "-m", "service", "model", onnx, "--json", "-o", onnx.with_suffix(""), *options]
    start = time.monotonic()
    done = subprocess.run(
        list(map(str, command)),
        env=environment | {"WARMTUNE_HOME": str(home)},
        capture_output=True,
        text=True,
        check=False,
    )
    if done.returncode not in (0, 1) or not done.stdout:
        raise RuntimeError(done.stderr[-2000:])
    report = json.loads(done.stdout)
    errors = (math.inf if error is None else error for error in report["errors"].values())
    return {**report, "wall_s": time.monotonic() - start, "worst_error": max(errors)}


def table(columns: dict[str, str], rows: list[dict[str, Any]]) -> str:
    """Return a table in Markdown. Each column is a format, and has a dash where a row lacks its figures."""

    def cell(form: str, row: dict[str, Any]) -> str:
        try:
            return form.format(**row)
        except KeyError:
            return "–"

    lines = [columns, ["---"] * len(columns), *([cell(form, row) for form in columns.values()] for row in rows)]
    return "\n".join(f"| {' | '.join(line)} |" for line in lines)
