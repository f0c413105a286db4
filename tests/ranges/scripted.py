"""Runs a range's job and its points with tuners that compile nothing."""

from tests.fixtures import Scripted, matmul
from tuner.ranges.records import FAMILY, Piece, RangeConfig, Timing
from tuner.records import Config
from tuner.task import Result, Winner

RANGE = matmul(m={"min": 1, "max": 64})


class Assembled:
    """A tuner that gives a range one piece."""

    def __init__(self, latency_us=20.0):
        self.latency_us = latency_us

    def run(self, task, *callbacks):
        self.task, most = task, tuple(task.workload.named(task.workload.most).items())
        config = RangeConfig(FAMILY, (), (Piece(most, Config.of("scripted", {"a": 1})),), (Timing(most, 30.0),))
        improved = task.incumbent is None or self.latency_us < task.incumbent.latency_us
        return Result(Winner(config, 1, self.latency_us, 64, 0, "// source", b"library"), improved, "converged", 1.0)


def open_points(store):
    listed = store.get("/v1/jobs", status="queued")["items"]
    return [job for job in listed if ".." not in job["label"]]


def finish(store, job, assembler=None):
    while points := open_points(store):
        store.run(points[0], Scripted([(1.0, 10.0), (2.0, 9.0)]))
    return store.run(job, assembler or Assembled())


def tune(store, workload=RANGE, assembler=None, **fields):
    return finish(store, store.submit(workload, **fields), assembler)
