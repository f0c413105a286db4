"""PyTorch's side of `benchmarks.models.against_torch`. Each model lives in a process of its own, apart from TVM."""

import multiprocessing
import time
import traceback
import warnings
from collections.abc import Callable
from pathlib import Path
from typing import Any

MODELS = {"resnet50-1": ("resnet50", 1), "bert-base-128": ("bert", 128), "resnet50-32": ("resnet50", 32)}
"""Each has a batch size, or a number of tokens."""


def mean_us(launch: Callable[[], object], wait: Callable[[], object], repeats: int) -> float:
    """One sample. Both sides are timed by this."""
    launch()
    wait()
    start = time.perf_counter()
    for _ in range(repeats):
        launch()
    wait()
    return (time.perf_counter() - start) * 1e6 / repeats


class TorchModel:
    def __init__(self, name: str, kind: str) -> None:
        import torch

        warnings.simplefilter("ignore")
        torch.manual_seed(0)
        torch.set_grad_enabled(False)
        torch.backends.cudnn.benchmark = True
        self._torch, self._on_gpu = torch, kind == "cuda"
        self._family, size = MODELS[name]
        self._launches: dict[str, Callable[[], object]] = {}
        if self._family == "resnet50":
            import torchvision

            self._model, self._input = torchvision.models.resnet50().eval(), torch.randn(size, 3, 224, 224)
        else:
            self._model, self._input = _bert(), torch.randint(0, 30522, (1, size))

    def export(self, path: Path) -> None:
        """In float32, as it is saved; `warmtune` converts it."""
        self._attention("eager")
        self._torch.onnx.export(self._model, (self._input,), path, dynamo=False, do_constant_folding=False)

    def place(self) -> None:
        """PyTorch's best case: batch norms folded, channels last, fused attention, and float16 from the input on."""
        from torch.fx.experimental.optimization import fuse

        self._attention("sdpa")
        if self._family == "resnet50":
            self._model = fuse(self._model).to(memory_format=self._torch.channels_last)
            self._input = self._input.contiguous(memory_format=self._torch.channels_last)
        if self._on_gpu:
            self._model = self._model.half().cuda()
            self._input = (self._input.half() if self._input.is_floating_point() else self._input).cuda()

    def ready(self, side: str) -> None:
        """Warm up `eager` or `compiled`, and capture it in a CUDA graph."""
        torch = self._torch
        model = self._model if side == "eager" else torch.compile(self._model, dynamic=False)
        self._launches[side] = lambda: model(self._input)
        for _ in range(3):
            model(self._input)
        if self._on_gpu:
            torch.cuda.synchronize()
            graph = torch.cuda.CUDAGraph()
            with torch.cuda.graph(graph):
                self._output = model(self._input)
            self._launches[side] = graph.replay

    def fill_cache(self) -> None:
        """Compile while the device is busy, keeping the code but none of the choices made by timing."""
        import torch._inductor.config

        torch._inductor.config.autotune_local_cache = False
        torch.backends.cudnn.benchmark = False
        self.place()
        torch.compile(self._model, dynamic=False)(self._input)

    def sample(self, side: str, repeats: int) -> float:
        return mean_us(self._launches[side], self._torch.cuda.synchronize if self._on_gpu else tuple, repeats)

    def version(self) -> str:
        return f"PyTorch {self._torch.__version__}, cuDNN {self._torch.backends.cudnn.version()}"

    def _attention(self, implementation: str) -> None:
        if self._family == "bert":
            self._model.bert.set_attn_implementation(implementation)


def _bert() -> Any:
    import torch
    import transformers

    class Encoder(torch.nn.Module):  # type: ignore[misc]
        """With no mask, which would keep PyTorch from its fastest attention kernel."""

        def __init__(self) -> None:
            super().__init__()
            self.bert = transformers.BertModel(transformers.BertConfig(), add_pooling_layer=False)

        def forward(self, tokens: Any) -> Any:
            return self.bert.encoder(self.bert.embeddings(tokens))[0]

    return Encoder().eval()


class Peer:
    """A `TorchModel` in another process. Calls are answered in order."""

    def __init__(self, name: str, kind: str) -> None:
        context = multiprocessing.get_context("spawn")
        self._pipe, theirs = context.Pipe()
        self._process = context.Process(target=_serve, args=(theirs, name, kind))
        self._process.start()
        theirs.close()
        self._unanswered = 0

    def send(self, method: str, *arguments: object) -> None:
        self._pipe.send((method, arguments))
        self._unanswered += 1

    def wait(self, deadline: float) -> Any:
        """The answer to the last call. `deadline` is on the monotonic clock."""
        answer = None
        while self._unanswered:
            if not self._pipe.poll(max(deadline - time.monotonic(), 0)):
                raise TimeoutError("PyTorch was not ready in time")
            failure, answer = self._pipe.recv()
            self._unanswered -= 1
            if failure:
                raise RuntimeError(failure)
        return answer

    def call(self, deadline: float, method: str, *arguments: object) -> Any:
        self.send(method, *arguments)
        return self.wait(deadline)

    def close(self) -> None:
        self._process.kill()
        self._process.join()


def _serve(pipe: Any, name: str, kind: str) -> None:
    model = TorchModel(name, kind)
    while True:
        method, arguments = pipe.recv()
        try:
            pipe.send((None, getattr(model, method)(*arguments)))
        except Exception:
            pipe.send((traceback.format_exc()[-1500:], None))
