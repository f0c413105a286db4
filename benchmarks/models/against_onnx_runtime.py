"""Pretrained models on a CPU against ONNX Runtime.

    python -m benchmarks.models.against_onnx_runtime [--models NAME...] [--max-seconds S] [--folder FOLDER]

Each model is downloaded from Hugging Face, exported, and built by `warmtune model` on a new store. Then both sides are
timed in turns, in separate processes, with a thread for each core. It needs torch and transformers.
"""

import argparse
import statistics
import tempfile
from contextlib import closing
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from benchmarks.models.building import build, table
from benchmarks.models.peers import Peer, in_turns, mean_us
from warmtune._runtime.detect import local_devices
from warmtune._runtime.model import CompiledModel

MODELS = {
    "resnet": ("microsoft/resnet-50", "", (1, 3, 224, 224)),
    "minilm": ("sentence-transformers/all-MiniLM-L6-v2", "", (1, 128)),
    "whisper": ("openai/whisper-tiny", "encoder", (1, 80, 3000)),
    "wav2vec2": ("facebook/wav2vec2-base-960h", "", (1, 80000)),
}
"""Each has a name on Hugging Face, the part of it that is taken, and an input's shape."""
_ROUNDS, _REPEATS, _SETTLE_S = 15, 2, 0.15
_COLUMNS = {
    "model": "{model}",
    "input": "{shape}",
    "warmtune, ms": "{ours_ms:,.1f}",
    "ONNX Runtime, ms": "{theirs_ms:,.1f}",
    "ratio": "{ratio:.2f}",
    "time tuned": "{tuned_time_share:.1%}",
    "error": "{worst_error:.1e}",
}


class Exporter:
    def export(self, name: str, path: Path) -> None:
        import torch
        import transformers

        from benchmarks.models.modules import LastHiddenState

        source, part, shape = MODELS[name]
        model = transformers.AutoModel.from_pretrained(source).get_submodule(part)
        example = torch.randint(1000, shape) if model.main_input_name == "input_ids" else torch.randn(shape)
        torch.onnx.export(LastHiddenState(model).eval(), (example,), path, verbose=False)


class OnnxRuntimeModel:
    def __init__(self, path: Path, threads: int, feeds: dict[str, Any]) -> None:
        import onnxruntime

        options = onnxruntime.SessionOptions()
        options.intra_op_num_threads = threads
        self._launch = partial(onnxruntime.InferenceSession(path, options, ["CPUExecutionProvider"]).run, None, feeds)

    def sample(self) -> float:
        return mean_us(self._launch, tuple, _REPEATS)


def measure(name: str, folder: Path, max_seconds: float) -> dict[str, Any]:
    path = folder / f"{name}.onnx"
    if not path.exists():
        with closing(Peer(Exporter)) as exporter:
            exporter.call("export", name, path)
    report = build(path, "--device", "cpu", "--max-seconds", max_seconds)
    model, rng = CompiledModel(path.with_suffix("")), np.random.default_rng(0)
    (x,) = model.programs[0].program.inputs
    feeds: dict[str, Any] = {
        x.name: (rng.standard_normal(x.shape) if "float" in x.dtype else rng.integers(1000, size=x.shape)).astype(
            x.dtype
        )
    }
    with closing(Peer(OnnxRuntimeModel, path, model.manifest.device.cores, feeds)) as peer:
        sides = {
            "ours": partial(mean_us, partial(model.run, feeds), tuple, _REPEATS),
            "theirs": partial(peer.call, "sample"),
        }
        times = in_turns(sides, _ROUNDS, _SETTLE_S)
    for layer in sorted(report["layers"], key=lambda layer: -layer["share"])[:12]:
        print(
            f"  {layer['share']:6.1%} {layer['count']:3} × {layer['latency_us']:9,.0f} µs  {layer['label']}", flush=True
        )
    return report | {
        "model": MODELS[name][0],
        "shape": "×".join(map(str, x.shape)),
        "ours_ms": times["ours"] / 1e3,
        "theirs_ms": times["theirs"] / 1e3,
        "ratio": times["theirs"] / times["ours"],
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--models", nargs="+", choices=MODELS, default=list(MODELS))
    parser.add_argument("--max-seconds", type=float, default=120, help="of tuning, for each model")
    parser.add_argument("--folder", type=Path, help="keep the exported files and the stores here, and use them again")
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch:
        rows = [measure(name, options.folder or Path(scratch), options.max_seconds) for name in options.models]
    ratios = [row["ratio"] for row in rows]
    print(f"\n{local_devices()[-1].device.id}\n\n{table(_COLUMNS, rows)}")
    print(f"\nGeometric mean {statistics.geometric_mean(ratios):.2f}, least {min(ratios):.2f}")


if __name__ == "__main__":
    main()
