"""The object that `@warmtune.autotune` puts in a kernel's place."""

import contextlib
import hashlib
import inspect
import sys
import threading
import time
from collections.abc import Hashable, Mapping, Sequence
from typing import Any

import torch
import triton
from triton.runtime.autotuner import Autotuner

from warmtune._client import Client
from warmtune._studies.driver import run_study
from warmtune._studies.offline import sample
from warmtune._studies.question import Question, check_knobs
from warmtune._triton import tracing
from warmtune._triton.calls import Call, device_name
from warmtune._triton.checking import Check
from warmtune._triton.configs import Candidates, make_config, plain
from warmtune._triton.trials import Trials

BATCH = 16
_MOST_LISTED = 4096
"""Pruning needs a list, so a larger space that is pruned is first sampled."""
_FALLBACKS = 64
"""How many configs stand for a space that is not pruned, where Triton wants a list."""


class StudyAutotuner(Autotuner):  # type: ignore[misc]
    """Chooses the config for each key by a study. Its hooks and pruning are those of Triton's own tuner."""

    def __init__(
        self,
        fn: Any,
        configs: Sequence[Any] | None,
        space: Mapping[str, Sequence[Any]] | None,
        check: Check,
        name: str | None,
        client: Client | None,
        **options: Any,
    ) -> None:
        self._space = None
        if space is not None:
            check_knobs(configs, space)
            self._space = None if options["prune_configs_by"] else space
            configs = list(map(make_config, sample(space, _FALLBACKS if self._space else _MOST_LISTED)))
        super().__init__(fn, fn.arg_names, list(configs or ()), **options)
        if unknown := set(check.outputs or ()) - set(self.arg_names):
            raise ValueError(f"`outputs` names {min(unknown)!r}, which is not an argument of the kernel")
        self._check, self._name, self._client = check, name or self.base_fn.__name__, client
        self._lock = threading.RLock()
        self.traced_cache: dict[Hashable, Any] = {}
        """The winners that were chosen under `torch.compile`, on made-up inputs."""

    @property
    def configs(self) -> list[Any]:
        """PyTorch's tracer reads these before it calls a kernel. It is slow to import, so it is taken over only now."""
        if tracing.TRACER_MODULE in sys.modules:
            tracing.intercept(StudyAutotuner)
        return self._configs

    @configs.setter
    def configs(self, configs: list[Any]) -> None:
        self._configs = configs

    def run(self, *args: Any, **kwargs: Any) -> Any:
        named = dict(zip(self.arg_names, args, strict=False), **kwargs)
        key = self.key_of(named)
        if (config := self.cache.get(key)) is None:
            # After a graph break, Dynamo would trace the whole search.
            choose = torch.compiler.disable(self.choose) if "torch._dynamo" in sys.modules else self.choose
            config = self.cache[key] = choose(args, kwargs)
        self.best_config = config
        settings = config.all_kwargs()
        if config.pre_hook is not None:
            config.pre_hook({**named, **settings})
        return self.fn.run(*args, **kwargs, **settings)

    def key_of(self, named: Mapping[str, Any]) -> Hashable:
        values = [named[name] for name in self.keys if name in named]
        return (*values, *[value.dtype for value in named.values() if hasattr(value, "dtype")])

    def choose(self, args: Sequence[Any], kwargs: dict[str, Any], **notes: str) -> Any:
        """Give the config for a call. The `notes` are added to the study's shape."""
        with self._lock:
            began, call = time.perf_counter(), Call(self, args, kwargs)
            self.nargs: dict[str, Any] | None = dict(zip(self.arg_names, args, strict=False))
            candidates = Candidates(self.prune_configs(kwargs), self._space)
            config = candidates.listed[0]
            if conflicts := kwargs.keys() & config.kwargs.keys():
                raise ValueError(f"the call gives {', '.join(sorted(conflicts))}, which the configs also set")
            if len(candidates.listed) > 1 or self._check.reference is not None:
                shape = self._shape(call.named) | notes
                question = Question(self._name, self._version(), device_name(), shape, **candidates.fields())
                with contextlib.closing(Trials(call, candidates, self._check)) as trials:
                    config = candidates.config(run_study(question, trials.measure, self._client, BATCH).config)
                trials.warn_of_wrong_configs(self._name)
                self.pre_hook({**call.named, **config.all_kwargs()}, reset_only=True)
            self.nargs, self.bench_time = None, time.perf_counter() - began
            if triton.knobs.autotuning.print:
                print(f"warmtune chose {config} for {self._name} in {self.bench_time:.2f} s")
            return config

    def _shape(self, named: Mapping[str, Any]) -> dict[str, Any]:
        """Describe a call. Constants that are not keys count too, since another program may pass other ones."""
        annotations = self.base_fn.__annotations__
        shape = {name: plain(named[name]) for name in self.keys if name in named}
        given = [name for name in self.arg_names if name in named and name not in shape]
        dtypes = [str(named[name].dtype).removeprefix("torch.") for name in given if hasattr(named[name], "dtype")]
        constants = [f"{name}={named[name]}" for name in given if "constexpr" in str(annotations.get(name))]
        extras = {"dtypes": dtypes, "constants": constants}
        return {name: plain(" ".join(words)) for name, words in extras.items() if words} | shape

    def _version(self) -> str:
        """Name the kernel's code, its compiler and its check. A change to any of them calls for a new study."""
        kernel = self.fn
        while not inspect.isfunction(kernel.fn):
            kernel = kernel.fn
        # Triton's own key covers the functions that the kernel calls. An interpreted kernel has none.
        code = getattr(kernel, "cache_key", None) or inspect.getsource(self.base_fn)
        digest = hashlib.sha256(f"{code} {self._check.describe(self.configs[0])}".encode()).hexdigest()
        return f"{digest[:16]}, Triton {triton.__version__}"
