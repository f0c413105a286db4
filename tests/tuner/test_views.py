import subprocess
import sys

import numpy as np

from benchmarks.harness.processes import ROOT
from warmtune._runtime.views import view


def test_a_view_shares_its_memory():
    array = np.zeros((2, 3, 4), np.float16)
    shown = np.from_dlpack(view(array.ctypes.data, array.shape, "float16", "cpu", 0))
    array[1, 2, 3] = 7
    assert shown.dtype == array.dtype and np.array_equal(shown, array)


def test_a_view_may_outlive_its_module_when_the_interpreter_ends():
    code = """
import os
from warmtune._runtime import views
os.cycle = [views.view(64, (16,), "float32", "cpu", 0)]
os.cycle.append(os.cycle)
"""
    done = subprocess.run([sys.executable, "-X", "dev", "-c", code], cwd=ROOT, capture_output=True)
    assert done.returncode == 0, done.stderr
