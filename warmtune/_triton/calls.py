"""One call of a kernel, which can be compiled, launched and timed with any config."""

import contextlib
import os
import time
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import triton
from triton.runtime import driver


def is_interpreted() -> bool:
    return bool(triton.knobs.runtime.interpret)


def device_name() -> str:
    if is_interpreted():
        return "Triton's interpreter"
    model = driver.active.get_device_interface().get_device_name(driver.active.get_current_device())
    return f"{model} ({driver.active.get_current_target().arch})"


def synchronize() -> None:
    if not is_interpreted():
        driver.active.get_device_interface().synchronize()


class Call:
    def __init__(self, tuner: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> None:
        self.tuner, self._args, self._kwargs = tuner, args, kwargs
        self.named = dict(zip(tuner.arg_names, args, strict=False), **kwargs)
        self._flushed: Any = None

    def compile(self, configs: Sequence[Any]) -> None:
        """Compile the configs side by side. One that fails raises its error when it is launched."""
        threads = min(len(configs), os.cpu_count() or 1)
        with ThreadPoolExecutor(threads) as pool, triton.AsyncCompileMode(pool, ignore_errors=True):
            for config in configs:
                with contextlib.suppress(Exception):
                    self._prepare(config)
                    self.tuner.fn.run(*self._args, **self._kwargs | {"warmup": True}, **config.all_kwargs())

    @contextlib.contextmanager
    def hooked(self, config: Any) -> Iterator[None]:
        """Run the hooks around a launch. Results must be read inside, since the last hook may restore them."""
        named = self._prepare(config)
        self.tuner.pre_hook(named)
        try:
            yield
        except Exception as error:
            self.tuner.post_hook(named, exception=error)
            raise
        self.tuner.post_hook(named, exception=None)

    def launch(self, config: Any) -> None:
        self.tuner.fn.run(*self._args, **self._kwargs, **config.all_kwargs())

    def time_us(self, configs: Sequence[Any]) -> list[float]:
        """Time one launch of each config in turn, without its hooks. On a GPU each starts with an empty L2 cache."""
        if is_interpreted():
            return list(map(self._time_on_host_us, configs))
        interface = driver.active.get_device_interface()
        if self._flushed is None:
            self._flushed = driver.active.get_empty_cache_for_benchmark()
        events = [(interface.Event(enable_timing=True), interface.Event(enable_timing=True)) for _ in configs]
        for config, (start, end) in zip(configs, events, strict=True):
            with self.hooked(config):
                # Emptying the cache twice keeps the device busy until the launch is queued, so Python is not timed.
                driver.active.clear_cache(self._flushed)
                driver.active.clear_cache(self._flushed)
                start.record()
                self.launch(config)
                end.record()
        interface.synchronize()
        return [1000 * start.elapsed_time(end) for start, end in events]

    def bench_us(self, config: Any) -> float:
        """Time a config with the user's `do_bench`, calling it as Triton does."""

        def launch() -> None:
            with self.hooked(config):
                self.launch(config)

        milliseconds = self.tuner.do_bench(launch, quantiles=(0.5, 0.2, 0.8))
        return 1000 * float(milliseconds[0] if isinstance(milliseconds, Sequence) else milliseconds)

    def _prepare(self, config: Any) -> dict[str, Any]:
        named = {**self.named, **config.all_kwargs()}
        if config.pre_hook is not None:
            config.pre_hook(named)
        return named

    def _time_on_host_us(self, config: Any) -> float:
        with self.hooked(config):
            began = time.perf_counter()
            self.launch(config)
            return 1e6 * (time.perf_counter() - began)
