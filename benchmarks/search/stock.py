"""Stock MetaSchedule, set up to spend its time on searching.

Its compilers are warm and kept, where its own builder starts new ones each round. Its kernels are timed by warmtune's
timer, which is quicker than its own runner. On a GPU it has the tensor-core rules and the true shared-memory limit, and
half types accumulate in float16, since with float32 none of its tensor-core candidates builds.
"""

import concurrent.futures
import functools
import math
import multiprocessing
import secrets
import time
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import tvm
import tvm_ffi
from tvm.ir.utils import derived_object
from tvm.s_tir import meta_schedule
from tvm.s_tir.meta_schedule.runner.local_runner import LocalRunnerFuture

from benchmarks.search.expressions import function
from tuner.execution.measuring.buffers import DeviceBuffers, Hardware
from tuner.execution.measuring.messages import Case, Kernel, Launch
from tuner.execution.measuring.timing import race, take_turns
from tuner.ops import Workload
from warmtune._runtime.detect import LocalDevice, usable_cores

_BUILD_LIMIT_S = 10.0
_ROUGHLY_RIGHT = 0.05


class Effort(NamedTuple):
    trials: int
    per_round: int
    population: int
    seconds: float
    """No round starts after this."""


def _build(module: Any, target: str, path: Path) -> None:
    module = tvm.s_tir.transform.RemoveWeightLayoutRewriteBlock(skip_tensor_rewrite=True)(module)
    with tvm.target.Target(target) as current:
        library = tvm.driver.build(module, target=current)
    library.export_library(str(path))


def _build_in_time(module: Any, target: str, path: Path) -> str:
    """Build in a fork that can be killed, as stock's own builder does. Some schedules would compile for hours."""
    child = multiprocessing.get_context("fork").Process(target=_build, args=(module, target, path))
    child.start()
    child.join(_BUILD_LIMIT_S)
    if child.is_alive():
        child.kill()
        child.join()
        raise TimeoutError(f"the build took over {_BUILD_LIMIT_S:.0f} s")
    if child.exitcode:
        raise RuntimeError("the build failed")
    return str(path)


@functools.cache
def _hardware(local: LocalDevice) -> Hardware:
    if local.device.kind == "cpu":
        from tuner.execution.measuring.cpu import Cpu

        return Cpu(local.device)
    from tuner.execution.measuring.gpu import Gpu

    gpu = Gpu(local)
    gpu.warm_up()
    return gpu


@functools.cache
def _buffers(local: LocalDevice, workload: Workload) -> DeviceBuffers:
    return DeviceBuffers(_hardware(local), Case(workload, 0))


def _run_once(buffers: DeviceBuffers, path: str) -> list[Launch]:
    main = tvm_ffi.load_module(path)["main"]
    launches: list[Launch] = [
        functools.partial(main, *buffers.views(i, flat=False).values()) for i in range(buffers.copies)
    ]
    output = buffers.workload.outputs[0]
    buffers.hardware.set(buffers.address(0, output.name), 0, output.nbytes)
    launches[0]()
    return launches


def _latency_us(local: LocalDevice, workload: Workload, path: str, best_us: float | None) -> float:
    buffers = _buffers(local, workload)
    with buffers.hardware.sampler(_run_once(buffers, path)) as sample:
        return float(np.median(race(sample, best_us)))


def _ratio(local: LocalDevice, workload: Workload, path: str, ours: Kernel) -> float:
    """The kernel's latency over warmtune's, from taking turns."""
    buffers = _buffers(local, workload)
    hardware, (answers,), launches = buffers.hardware, buffers.answers, _run_once(buffers, path)
    error = buffers.sampled_outputs()[0].astype(np.float64) - answers.values
    if not np.linalg.norm(error) < _ROUGHLY_RIGHT * np.linalg.norm(answers.values):
        print(f"    stock's kernel for {workload.label} is wrong; it is timed all the same", flush=True)
    buffers.reserve([ours])
    rival = buffers.bind(tvm_ffi.load_module(ours.path), ours)
    if problem := rival.check():
        raise RuntimeError(f"warmtune's kernel for {workload.label} is wrong: {problem}")
    with hardware.sampler(launches) as theirs, hardware.sampler(rival.launches()) as mine:
        their_us, my_us = take_turns([theirs, mine])
    return float(np.median(np.divide(their_us, my_us)))


def _started(local: LocalDevice | None) -> None:
    if local:
        _hardware(local)


def _timer_process() -> concurrent.futures.Executor:
    """Start the process that times stock's kernels.

    It is not forked, since the fork server's imports wake the CUDA driver, which then refuses its children.
    """
    return concurrent.futures.ProcessPoolExecutor(1, multiprocessing.get_context("spawn"))


class Stock:
    def __init__(self, local: LocalDevice, folder: Path) -> None:
        self._local, self._folder = local, folder
        context = multiprocessing.get_context("forkserver")
        context.set_forkserver_preload([__name__])
        self._compilers = concurrent.futures.ProcessPoolExecutor(usable_cores(), context)
        self._timer = _timer_process()
        device = local.device
        if device.kind == "cuda":
            limits = {"max_shared_memory_per_block": device.shared_bytes, "max_threads_per_block": 1024}
            self._target = tvm.target.Target({"kind": "cuda", "arch": device.arch, "thread_warp_size": 32, **limits})
        else:
            self._target = tvm.target.Target(
                {**tvm.target.Target.from_device("cpu").export(), "num-cores": device.cores}
            )

    def warm_up(self) -> None:
        """Pay what is paid only once: the processes, the device's context and the slow import."""
        starting = [self._compilers.submit(time.sleep, 1) for _ in range(usable_cores())]
        starting.append(self._timer.submit(_started, self._local))
        __import__("tvm.s_tir.tensor_intrin")
        for future in starting:
            future.result()

    def close(self) -> None:
        self._compilers.shutdown(wait=False, cancel_futures=True)
        for process in multiprocessing.active_children():  # a build that overran is still running
            process.kill()

    def tune(self, workload: Workload, model: str, effort: Effort, deadline_s: float, ours: Kernel) -> dict[str, Any]:
        """Run stock's search, and give each time that its best changed, with that kernel's latency over ours.

        At the deadline, it ends with what it has.
        """
        steps: list[tuple[float, float, str]] = []
        errors: list[str] = []
        timed: list[str] = []

        def build(inputs: Sequence[Any]) -> list[Any]:
            if time.monotonic() > deadline_s:
                raise RuntimeError("out of time")
            return self._build_all(inputs, errors, deadline_s)

        def run_round(paths: Sequence[str]) -> list[Any]:
            results = [run(path) for path in paths]
            if time.monotonic() - start > effort.seconds:
                raise RuntimeError("out of time")
            return results

        def run(path: str) -> Any:
            timed.append(path)
            try:
                latency_us = self._timed(_latency_us, workload, path, steps[-1][1] if steps else None)
            except Exception as error:
                errors.append(str(error))
                return LocalRunnerFuture(error_message=str(error))
            if latency_us < (steps[-1][1] if steps else math.inf):
                steps.append((time.monotonic() - start, latency_us, path))
            return LocalRunnerFuture(res=[latency_us / 1e6])

        rules = "cuda-tensorcore" if self._local.device.kind == "cuda" else "from-target"
        callbacks, start = meta_schedule.measure_callback, time.monotonic()
        try:
            meta_schedule.tune_tir(
                function(workload),
                self._target,
                str(self._folder / secrets.token_hex(4)),
                effort.trials,
                num_trials_per_iter=effort.per_round,
                builder=_builder(build),
                runner=_runner(run_round),
                measure_callbacks=[
                    callbacks.AddToDatabase(),
                    callbacks.UpdateCostModel(),
                ],  # the binaries are kept
                database=meta_schedule.database.MemoryDatabase(),
                cost_model=_cost_model(model, effort.per_round),
                strategy=meta_schedule.search_strategy.EvolutionarySearch(
                    population_size=effort.population,
                    init_min_unmeasured=min(50, effort.per_round),
                ),
                space=meta_schedule.space_generator.PostOrderApply(
                    sch_rules=rules, postprocs=rules, mutator_probs=rules
                ),
                num_tuning_cores=usable_cores(),
                seed=1,
            )
        except RuntimeError:
            if time.monotonic() < min(deadline_s, start + effort.seconds):
                raise
        seconds = time.monotonic() - start
        retimed = [(at_s, self._timed(_ratio, workload, path, ours)) for at_s, _, path in steps]
        return {
            "steps": retimed,
            "seconds": seconds,
            "timed": len(timed),
            "failed": len(errors),
            "builds_timed_out": sum(error.startswith("TimeoutError") for error in errors),
            "error": errors[0][-300:] if errors else "",
        }

    def _build_all(self, inputs: Sequence[Any], errors: list[str], deadline_s: float) -> list[Any]:
        paths = (self._folder / f"{secrets.token_hex(8)}.so" for _ in inputs)
        builds = [
            self._compilers.submit(_build_in_time, x.mod, str(x.target), path)
            for x, path in zip(inputs, paths, strict=True)
        ]
        concurrent.futures.wait(builds, deadline_s - time.monotonic() if deadline_s < math.inf else None)
        results = []
        for build in builds:
            try:
                results.append(meta_schedule.builder.BuilderResult(build.result(0), None))
            except Exception as error:
                build.cancel()
                errors.append(f"{type(error).__name__}: {error}")
                results.append(meta_schedule.builder.BuilderResult(None, errors[-1]))
        return results

    def _timed(self, timing: Callable[..., float], *arguments: Any) -> float:
        try:
            return self._timer.submit(timing, self._local, *arguments).result()
        except Exception:
            if self._timer_is_broken():
                self._timer.shutdown(wait=False)
                self._timer = _timer_process()
            raise

    def _timer_is_broken(self) -> bool:
        try:
            return not self._timer.submit(_healthy, self._local).result()
        except concurrent.futures.BrokenExecutor:
            return True


def _healthy(local: LocalDevice) -> bool:
    return _hardware(local).healthy()


def _cost_model(name: str, per_round: int) -> Any:
    """Stock's cost model, with a short warm-up.

    XGBoost would otherwise go unused for the first 100 trials, which is all that a short run has.
    """
    if name == "random":
        return meta_schedule.cost_model.RandomModel()
    return meta_schedule.cost_model.XGBModel(num_warmup_samples=per_round // 2, num_tuning_cores=usable_cores())


def _builder(build: Callable[[Sequence[Any]], list[Any]]) -> Any:
    return derived_object(type("Builder", (meta_schedule.builder.PyBuilder,), {"build": lambda _, x: build(x)}))()


def _runner(run: Callable[[Sequence[str]], list[Any]]) -> Any:
    methods = {"run": lambda _, inputs: run([str(each.artifact_path) for each in inputs])}
    return derived_object(type("Runner", (meta_schedule.runner.PyRunner,), methods))()
