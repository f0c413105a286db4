"""The emulator is only worth trusting if it finds the faults that it claims to."""

import numpy as np
import pytest
from tvm import tirx

from tests.tuner.kernels.cuda_check import H100, require
from tests.tuner.kernels.emulator import Emulated, Fault
from tuner.kernels.cuda.lib import ptx
from tuner.kernels.cuda.lib.launch import launch
from tuner.kernels.program import Program

THREADS = 128
VALUES = np.arange(THREADS, dtype=np.float32)


def reversed_by_a_block(flaw=None):
    """Reverses VALUES through shared memory."""
    require("g++")
    p = Program(
        {"main": {n: tirx.decl_buffer((THREADS,), "float32", n, layout=None) for n in ("x", "out")}}, [], {}, 90
    )
    x, out = p.tensor("x"), p.tensor("out")
    with launch(p, 1, THREADS, 4 * THREADS, await_previous=flaw != "early") as at:
        ptx.copy_async(p, at.shared + 4 * at.thread + 2 * (flaw == "misaligned"), x.address(at.thread), 4)
        ptx.commit_copies(p)
        ptx.await_copies(p, int(flaw == "no wait"))
        if flaw == "deadlock":
            ptx.ptx(p, "bar.sync", ptx.u32(1), ptx.u32(2 * THREADS))
        if flaw != "no barrier":
            ptx.sync_block(p)
        value = p.array("float32", 1, "value")
        ptx.load_shared(p, [value[0]], at.shared + 4 * (THREADS - 1 - at.thread + (flaw == "past shared")))
        (x if flaw == "input" else out)[at.thread + (flaw == "past global")] = value[0]
    result = np.zeros(2 * THREADS, np.float32)[:THREADS]
    Emulated(p.module(), H100).call("main", [np.tile(VALUES, 2)[:THREADS]], [result])
    return result


def test_a_sound_kernel_gives_its_answer():
    assert np.array_equal(reversed_by_a_block(), VALUES[::-1])


@pytest.mark.parametrize("flaw", ["no wait", "no barrier"])
def test_a_race_spoils_the_output(flaw):
    assert np.isnan(reversed_by_a_block(flaw)).any()


@pytest.mark.parametrize(
    ("flaw", "message"),
    [
        ("past global", "global access out of bounds"),
        ("past shared", "shared access out of bounds"),
        ("misaligned", "misaligned shared access"),
        ("input", "is an input"),
        ("early", "before griddepcontrol.wait"),
        ("deadlock", "deadlock"),
    ],
)
def test_a_fault_is_named(flaw, message):
    with pytest.raises(Fault, match=message):
        reversed_by_a_block(flaw)
