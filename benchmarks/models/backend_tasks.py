"""What `benchmarks.models.backend` compiles and times. Each task and compiler has a process of its own."""

import contextlib
import fcntl
import os
import time
import warnings
from collections import defaultdict
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any, NamedTuple

import warmtune
from benchmarks.models.networks import NETWORKS
from benchmarks.models.peers import mean_us
from benchmarks.models.torch_models import drop_masks, fastest_attention

TASKS = (*NETWORKS, "generate-1", "generate-16", "train")
SIDES = ("inductor", "warmtune", "max-autotune")

_LLAMA_1B = {"hidden_size": 2048, "intermediate_size": 8192, "num_hidden_layers": 16, "vocab_size": 128256}
_TINY_LLAMA = {"hidden_size": 256, "intermediate_size": 64, "num_hidden_layers": 1, "vocab_size": 512}


class Settings(NamedTuple):
    server: str
    lock: Path
    """A file that a process locks while it times anything on the device."""
    options: dict[str, Any]
    """warmtune's options for `torch.compile`."""
    tiny: bool
    layers: int | None
    """How many layers the language models have, in place of their own number."""


class Contestant:
    """One task under one compiler."""

    def __init__(self, task: str, side: str, kind: str) -> None:
        import torch
        import torch._inductor.compile_fx

        warnings.simplefilter("ignore")
        self._torch, self._device, self._on_gpu = torch, kind, kind == "cuda"
        self._task, self._side = task, side
        self._seconds: defaultdict[str, float] = defaultdict(float)
        self._launch: Callable[[], object]
        self._repeats = 1

    def prepare(self, settings: Settings) -> dict[str, Any]:
        """Compile, check against eager PyTorch, and warm up. Give the figures that this yields."""
        from torch._inductor.runtime.benchmarking import benchmarker

        from warmtune._inductor.compiling import Compiler

        os.environ["WARMTUNE_SERVER"] = settings.server
        self._settings = settings
        benchmarker.benchmark_gpu = self._alone("autotuning")(benchmarker.benchmark_gpu)
        Compiler._choose_swaps = self._alone("tuning")(Compiler._choose_swaps)  # type: ignore[method-assign]
        self._torch.manual_seed(0)
        if self._task in NETWORKS:
            with fastest_attention(self._on_gpu):
                figures = self._prepare_network()
        else:
            figures = self._prepare_training() if self._task == "train" else self._prepare_generation()
        figures["compile_s"] = self._seconds["compiling"] - self._seconds["waiting"]
        if self._side == "warmtune":
            report = warmtune.compile_report()
            figures |= {"tuning_s": self._seconds["tuning"], "report": str(report)}
            figures["swapped"] = sum(row.count for row in report.rows if row.swapped)
            figures["layers"] = sum(row.count for row in report.rows)
        return figures

    def sample(self) -> float:
        """Give the time of one run, in microseconds."""
        return mean_us(self._launch, self._torch.cuda.synchronize if self._on_gpu else tuple, self._repeats)

    def profile(self) -> str:
        """List the kernels that take most of a run's time on a GPU."""
        with self._torch.profiler.profile(activities=[self._torch.profiler.ProfilerActivity.CUDA]) as profile:
            self._launch()
            self._torch.cuda.synchronize()
        events = sorted(profile.key_averages(), key=lambda event: -event.self_device_time_total)
        lines = [f"{each.self_device_time_total:12,.1f} µs {each.count:5} × {each.key[:140]}" for each in events[:24]]
        return "\n".join([*lines, f"{sum(each.self_device_time_total for each in events):12,.1f} µs in all"])

    def _prepare_network(self) -> dict[str, Any]:
        """Inference with frozen weights and channels last, replayed as a CUDA graph."""
        torch = self._torch
        torch.set_grad_enabled(False)
        torch._inductor.config.freezing = True
        model, x = NETWORKS[self._task].example(1 if self._settings.tiny else None)
        dtype = torch.float16 if self._on_gpu else torch.float32
        model, x = model.to(self._device, dtype), x.to(self._device, dtype if x.is_floating_point() else None)
        if x.ndim == 4:
            model, x = model.to(memory_format=torch.channels_last), x.contiguous(memory_format=torch.channels_last)
        drop_masks(model)
        wanted, compiled = model(x), torch.compile(model, dynamic=False, **self._compiler(cuda_graphs=False))
        with self._timing("compiling"):
            error = _error([compiled(x)], [wanted])
        self._launch = lambda: compiled(x)
        if self._on_gpu:
            with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
                self._kept = compiled, x, compiled(x)
            self._launch, self._repeats = graph.replay, 20
        return {"error": error}

    def _prepare_generation(self) -> dict[str, Any]:
        """Greedy decoding with a static cache. `generate` compiles the decoding step, and runs the prompt eagerly."""
        import transformers

        torch, tiny, batch = self._torch, self._settings.tiny, int(self._task.partition("-")[2])
        sizes = _TINY_LLAMA if tiny else _LLAMA_1B
        config = transformers.LlamaConfig(**sizes, num_attention_heads=32, num_key_value_heads=8)
        config.num_hidden_layers = self._settings.layers or config.num_hidden_layers
        with torch.device(self._device):
            dtype = torch.bfloat16 if self._on_gpu else torch.float32
            model = transformers.AutoModelForCausalLM.from_config(config, dtype=dtype).eval()
        cache, new_tokens = transformers.StaticCache(config, max_cache_len=512), 4 if tiny else 128
        compile_config = transformers.CompileConfig(mode=None, **self._compiler(cuda_graphs=True))
        compile_config._compile_all_devices = True
        prompts = torch.randint(config.vocab_size, (batch, 256), device=self._device)

        def generate(length: int, tokens: int, **options: Any) -> Any:
            cache.reset()
            options |= {"max_new_tokens": tokens, "min_new_tokens": tokens, "do_sample": False, "pad_token_id": 0}
            prompt = prompts[:, :length].contiguous()
            return model.generate(prompt, attention_mask=torch.ones_like(prompt), past_key_values=cache, **options)

        # The second token's logits are the first that come from compiled code. Later ones may follow other tokens.
        logits = {"output_logits": True, "return_dict_in_generate": True}
        wanted = generate(64, 2, disable_compile=True, **logits).logits[1]
        with self._timing("compiling"):
            error = _error([generate(64, 4, compile_config=compile_config, **logits).logits[1]], [wanted])
        rows = len(warmtune.compile_report().rows)
        for length in (37, 150, 256):
            generate(length, 4, compile_config=compile_config)
        self._launch = lambda: generate(64, new_tokens, compile_config=compile_config)
        new_rows = len(warmtune.compile_report().rows) - rows
        return {"error": error, "tokens": batch * new_tokens, "workloads_for_new_prompts": new_rows}

    def _prepare_training(self) -> dict[str, Any]:
        """A step of AdamW on GPT-2, under autocast. It has no dropout, so that the gradients can be compared."""
        import transformers

        torch, tiny = self._torch, self._settings.tiny
        sizes = {"n_layer": 1, "n_embd": 48, "vocab_size": 512} if tiny else {"n_layer": self._settings.layers or 12}
        config = transformers.GPT2Config(**sizes, resid_pdrop=0, embd_pdrop=0, attn_pdrop=0, use_cache=False)
        with torch.device(self._device):
            model = transformers.GPT2LMHeadModel(config).train()
            tokens = torch.randint(config.vocab_size, (2, 16) if tiny else (8, 1024))
        compiled = torch.compile(model, dynamic=False, **self._compiler(cuda_graphs=True))
        optimiser = torch.optim.AdamW(model.parameters(), lr=1e-5, fused=True)

        def gradients(run: Any) -> list[Any]:
            torch.compiler.cudagraph_mark_step_begin()
            optimiser.zero_grad()
            with torch.autocast(self._device, torch.bfloat16, enabled=self._on_gpu):
                loss = run(tokens, labels=tokens).loss
            loss.backward()
            return [parameter.grad for parameter in model.parameters()]

        def step() -> None:
            gradients(compiled)
            optimiser.step()

        wanted = gradients(model)
        with self._timing("compiling"):
            error = _error(gradients(compiled), wanted)
        for _ in range(3):
            step()
        self._launch, self._repeats = step, 3
        return {"error": error}

    def _compiler(self, *, cuda_graphs: bool) -> dict[str, Any]:
        """Give the arguments of `torch.compile` for this side."""
        options = {"triton.cudagraphs": cuda_graphs and self._on_gpu}
        if self._side == "warmtune":
            return {"backend": warmtune.torch_backend, "options": options | self._settings.options}
        if self._side == "max-autotune":
            options |= self._torch._inductor.list_mode_options("max-autotune-no-cudagraphs")
        return {"backend": "inductor", "options": options}

    @contextlib.contextmanager
    def _alone(self, phase: str) -> Iterator[None]:
        """Keep the other processes from timing anything meanwhile."""
        with self._settings.lock.open("a") as lock:
            with self._timing("waiting"):
                fcntl.flock(lock, fcntl.LOCK_EX)
            with self._timing(phase):
                yield

    @contextlib.contextmanager
    def _timing(self, phase: str) -> Iterator[None]:
        began = time.monotonic()
        yield
        self._seconds[phase] += time.monotonic() - began


def _error(got: list[Any], wanted: list[Any]) -> float:
    """Give the largest distance of a tensor from eager PyTorch's, relative to its norm."""
    pairs = ((each.float(), other.float()) for each, other in zip(got, wanted, strict=True))
    return max(float((each - other).norm() / other.norm()) for each, other in pairs)
