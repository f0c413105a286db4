"""PyTorch's side of `benchmarks.models.against_torch`, set up for its best case."""

import contextlib
import copy
import os
import tempfile
import warnings
from collections.abc import Callable
from pathlib import Path
from typing import Any

from benchmarks.models.networks import NETWORKS
from benchmarks.models.peers import mean_us

MAX_AUTOTUNE = "max-autotune"
_UNMASKED = "unmasked"
"""The name of an attention for which transformers builds no mask, so that a causal model can use the fused kernels."""


class _CompiledError(Exception):
    """Ends a first call once the model is compiled, before any kernel is chosen by timing it on a busy device."""


class TorchModel:
    """One network, and the forms of it that are timed."""

    def __init__(self, name: str, kind: str, folder: Path, compile_threads: int = 1) -> None:
        os.environ["TRITON_CACHE_DIR"] = str(folder / "triton")
        os.environ["TORCHINDUCTOR_CACHE_DIR"] = tempfile.mkdtemp(dir=folder)
        os.environ["TORCHINDUCTOR_COMPILE_THREADS"] = str(compile_threads)
        import torch
        import torch._inductor.config

        warnings.simplefilter("ignore")
        torch.set_grad_enabled(False)
        torch.set_num_threads(1 if kind == "cuda" else torch.get_num_threads())
        torch.backends.cudnn.benchmark = True
        torch._inductor.config.freezing = True
        self._torch, self._on_gpu = torch, kind == "cuda"
        self._model, self._input = NETWORKS[name].example()
        self._example = self._input.numpy()
        self._launches: dict[str, Callable[[], object]] = {}
        self._may_run = False

    def export(self, path: Path) -> None:
        """Save it in float32, with the exporter's defaults."""
        self._torch.onnx.export(self._model, (self._input,), path, verbose=False)

    def input(self) -> Any:
        """Return the input as the exported model takes it."""
        return self._example

    def place(self) -> list[str]:
        """Give it channels last, float16 from the input on and its fastest attention. Return the forms to compile."""
        torch = self._torch
        if self._input.ndim == 4:
            self._model = self._model.to(memory_format=torch.channels_last)
            self._input = self._input.contiguous(memory_format=torch.channels_last)
        if self._on_gpu:
            self._model = self._model.half().cuda()
            self._input = (self._input.half() if self._input.is_floating_point() else self._input).cuda()
        drop_masks(self._model)
        self._forms = {"default": self._model}
        if not all(getattr(module, "fused_attn", True) for module in self._model.modules()):
            self._forms["fused attention"] = fused = copy.deepcopy(self._model)  # timm leaves it off for some models.
            for module in fused.modules():
                module.fused_attn = True
        return list(self._forms)

    def compile(self, form: str) -> None:
        """Compile one form, and run none of its kernels. Only max-autotune times anything while it compiles."""
        torch, model = self._torch, self._forms.get(form, self._model)
        options = torch._inductor.list_mode_options("max-autotune-no-cudagraphs") if form == MAX_AUTOTUNE else {}

        def backend(graph: Any, inputs: list[Any]) -> Callable[..., Any]:
            from torch._inductor.compile_fx import compile_fx

            compiled = compile_fx(graph, inputs, config_patches=options)

            def run(*arguments: Any) -> Any:
                if not self._may_run:
                    raise _CompiledError
                return compiled(*arguments)

            return run

        compiled = torch.compile(model, backend=backend, dynamic=False, fullgraph=True)
        self._launches[form], self._may_run = lambda: compiled(self._input), False
        with contextlib.suppress(_CompiledError), fastest_attention(self._on_gpu):
            self._launches[form]()

    def ready(self, form: str) -> None:
        """Run a compiled form, which is when Inductor and cuDNN choose their kernels, and capture it."""
        torch, self._may_run = self._torch, True
        with fastest_attention(self._on_gpu):
            for _ in range(3):
                self._launches[form]()
            if self._on_gpu:
                torch.cuda.synchronize()
                with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
                    self._launches[form]()
                self._launches[form] = graph.replay

    def sample(self, form: str, repeats: int) -> float:
        return mean_us(self._launches[form], self._torch.cuda.synchronize if self._on_gpu else tuple, repeats)

    def version(self) -> str:
        return f"PyTorch {self._torch.__version__}, cuDNN {self._torch.backends.cudnn.version()}"


def fastest_attention(on_gpu: bool) -> Any:
    """Return a context in which PyTorch prefers cuDNN's attention."""
    from torch.nn.attention import SDPBackend, sdpa_kernel

    order = ("CUDNN_ATTENTION", "FLASH_ATTENTION", "EFFICIENT_ATTENTION", "MATH")
    backends = [getattr(SDPBackend, name) for name in order]
    return sdpa_kernel(backends, set_priority=True) if on_gpu else contextlib.nullcontext()


def drop_masks(model: Any) -> None:
    """While it is traced, transformers builds a mask even for a model that has no padding."""
    for module in model.modules():
        if hasattr(getattr(module, "config", None), "_attn_implementation"):
            from transformers import AttentionInterface
            from transformers.integrations.sdpa_attention import sdpa_attention_forward

            AttentionInterface.register(_UNMASKED, sdpa_attention_forward)
            module.config._attn_implementation = _UNMASKED
