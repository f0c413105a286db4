"""CPU kernels against ONNX Runtime's: `python -m benchmarks.kernels.cpu [--max-seconds S] [--every N]`.

ResNet-50's layers at batch 1, in float32 with constant weights, are tuned as one model on a fresh store. Each winner is
checked, and timed in turns with ONNX Runtime on as many threads. ONNX Runtime gets its best case: its blocked layout
and fused epilogues, with its own profiler's time for the layer, which leaves out the changes of layout around it.
"""

import argparse
import json
import multiprocessing
import os
import statistics
import tempfile
import time
import timeit
from collections import defaultdict
from collections.abc import Callable
from concurrent.futures import Executor, ProcessPoolExecutor
from pathlib import Path
from typing import Any

import numpy as np
import onnx
import onnxruntime
from onnx import helper, numpy_helper

from service.cli.connection import connect
from service.cli.model_tuning import fetch_kernels
from tuner.arrays import Array
from tuner.models.compile.linking import Kernel
from tuner.ops import Workload, parse_workload
from tuner.ops.conv2d import Conv2d
from tuner.ops.lib import reference
from tuner.ops.matmul import Matmul
from warmtune._runtime.detect import local_devices

_ROUNDS, _RUNS = 5, 12
_SETTLE_S = 0.15
"""How long one side's threads are given to stop spinning before the other side's turn."""
_NOT_THE_LAYER = ("ReorderInput", "ReorderOutput", "MaxPool")


def resnet50_layers() -> list[Workload]:
    lines = map(json.loads, (Path(__file__).parents[1] / "workloads/resnet50.jsonl").read_text().splitlines())
    layers = [parse_workload(line | {"dtype": "float32", "constant_weights": True}) for line in lines]
    return [w for w in layers if (w.batch if isinstance(w, Conv2d) else w.features.rows) == 1]


def tune(layers: list[Workload], max_seconds: float, folder: Path) -> dict[Workload, Kernel]:
    body = {"layers": [{"workload": w.model_dump(mode="json")} for w in layers], "budget": {"max_seconds": max_seconds}}
    with connect(None, None) as connection:
        model = connection.call("POST", "/v1/models", json=body | {"device": connection.offer("cpu")})
        while model["status"] in ("queued", "running"):
            connection.need_worker()
            time.sleep(1)
            model = connection.call("GET", f"/v1/models/{model['id']}")
        if model["error"]:
            raise SystemExit(model["error"])
        print(f"{model['trials']} trials in {model['seconds']:.0f} s\n", flush=True)
        return fetch_kernels(connection, model, folder)


def ours(w: Workload, kernel: Kernel, inputs: list[Array]) -> tuple[Callable[[], None], Any]:
    import tvm

    library = tvm.runtime.load_module(str(kernel.library))
    a, b, *addends = map(tvm.runtime.tensor, inputs)
    packed, workspace = (tvm.runtime.empty((size,), "uint8") for size in (kernel.packed_bytes, kernel.workspace_bytes))
    out, main = tvm.runtime.empty(w.tensors[-1].shape, w.outputs[0].dtype), library["main"]
    library["prepare"](b, packed)
    return lambda: main(a, packed, *addends, out, workspace), out


def as_onnx(w: Workload, inputs: list[Array]) -> tuple[bytes, dict[str, Array]]:
    """The layer, channels first as ONNX has it, and what to feed it."""
    assert isinstance(w, Conv2d | Matmul)
    named = {
        t.name: x.transpose(0, 3, 1, 2).copy() if x.ndim == 4 else x for t, x in zip(w.tensors, inputs, strict=False)
    }
    if isinstance(w, Conv2d):
        nodes = [helper.make_node("Conv", ["a", "b", "bias"], ["0"], strides=w.stride, pads=w.padding)]
    else:
        nodes = [helper.make_node("Gemm", ["a", "b", "bias"], ["0"], transB=1)]
    for place, step in enumerate(w.epilogue[1:]):
        # A residual is fused only if it already has the blocked layout, as it does inside a model.
        if step == "residual":
            nodes.append(helper.make_node("MaxPool", ["residual"], ["blocked"], kernel_shape=[1, 1]))
            nodes.append(helper.make_node("Add", [str(place), "blocked"], [str(place + 1)]))
        else:
            nodes.append(helper.make_node({"relu": "Relu"}[step], [str(place)], [str(place + 1)]))
    weights = [numpy_helper.from_array(named.pop(name), name) for name in ("b", "bias")]
    fed = [helper.make_tensor_value_info(name, onnx.TensorProto.FLOAT, x.shape) for name, x in named.items()]
    out = helper.make_tensor_value_info(nodes[-1].output[0], onnx.TensorProto.FLOAT, None)
    graph = helper.make_graph(nodes, "layer", fed, [out], weights)
    return helper.make_model(
        graph, opset_imports=[helper.make_opsetid("", 17)], ir_version=8
    ).SerializeToString(), named


def theirs(w: Workload, threads: int, folder: Path) -> tuple[list[float], Array]:
    """One round of ONNX Runtime's times, and its output."""
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads, options.enable_profiling = threads, True
    options.profile_file_prefix = str(folder / "profile")
    model, feeds = as_onnx(w, reference.random_inputs(w, 0))
    session = onnxruntime.InferenceSession(model, options, providers=["CPUExecutionProvider"])
    for _ in range(2 * _RUNS):
        (out,) = session.run(None, feeds)
    by_node: dict[str, list[float]] = defaultdict(list)
    for event in json.loads(Path(session.end_profiling()).read_text()):
        if event["name"].endswith("_kernel_time") and event["args"]["op_name"] not in _NOT_THE_LAYER:
            by_node[event["name"]].append(event["dur"])
    return [sum(parts) for parts in zip(*by_node.values(), strict=True)][-_RUNS:], out


def race(w: Workload, kernel: Kernel, peer: Executor, threads: int, folder: Path) -> tuple[list[float], list[float]]:
    """Our times and ONNX Runtime's. The first half of each round warms up."""
    launch, out = ours(w, kernel, reference.random_inputs(w, 0))
    our_us, their_us = [], []
    for _ in range(_ROUNDS):
        samples, answer = peer.submit(theirs, w, threads, folder).result()
        their_us += samples
        time.sleep(_SETTLE_S)
        our_us += [1e6 * seconds for seconds in timeit.repeat(launch, number=1, repeat=2 * _RUNS)[-_RUNS:]]
        time.sleep(_SETTLE_S)
    np.testing.assert_allclose(out.numpy(), answer.transpose(0, 2, 3, 1) if answer.ndim == 4 else answer, atol=1e-3)
    return our_us, their_us


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--max-seconds", type=float, default=180, help="of tuning, for all the layers")
    parser.add_argument("--every", type=int, default=1, help="take every Nth layer")
    options = parser.parse_args()
    device = local_devices()[-1].device
    ratios = []
    with tempfile.TemporaryDirectory() as scratch, ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as peer:
        peer.submit(int).result()  # in one process with TVM's threads, ONNX Runtime takes several times as long
        os.environ.pop("WARMTUNE_DATABASE_URL", None)
        os.environ |= {"WARMTUNE_HOME": f"{scratch}/home", "TVM_NUM_THREADS": str(device.cores)}
        os.environ["TVM_BIND_THREADS"] = "0"  # as when the kernels were tuned
        kernels = tune(resnet50_layers()[:: options.every], options.max_seconds, Path(scratch))
        print("| layer | warmtune, µs | GFLOP/s | ONNX Runtime, µs | ratio | ratio of minima |\n" + "| --- " * 6 + "|")
        for w, kernel in kernels.items():
            our_us, their_us = race(w, kernel, peer, device.cores, Path(scratch))
            ours_median, theirs_median = statistics.median(our_us), statistics.median(their_us)
            ratios.append((theirs_median / ours_median, min(their_us) / min(our_us)))
            figures = f"{ours_median:,.0f} | {w.flops / ours_median / 1e3:.0f} | {theirs_median:,.0f}"
            print(f"| {w.label} | {figures} | {ratios[-1][0]:.2f} | {ratios[-1][1]:.2f} |", flush=True)
    medians, minima = map(statistics.geometric_mean, zip(*ratios, strict=True))
    print(f"\nONNX Runtime's time over ours, geometric mean: {medians:.2f} by medians, {minima:.2f} by minima")
    print(f"{device.id}; {device.toolchain}; ONNX Runtime {onnxruntime.__version__}")


if __name__ == "__main__":
    main()
