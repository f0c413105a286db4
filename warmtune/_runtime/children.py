"""Lets a child process import the same copy of warmtune as its parent."""

import os
import site
from pathlib import Path

ROOT = Path(__file__).parents[2]


def python_path() -> str:
    """Give the PYTHONPATH for a child that is started with `python -P`."""
    # Named in PYTHONPATH, a folder of installed packages would come before the standard library.
    is_installed = str(ROOT) in (*site.getsitepackages(), site.getusersitepackages())
    return os.pathsep.join(filter(None, [None if is_installed else str(ROOT), os.environ.get("PYTHONPATH")]))
