"""What small random cases seldom reach: the largest transforms, the longest rows and awkward values."""

import numpy as np
import pytest

from tests.tuner.kernels.cuda_check import A100, H100, check, local_gpu
from tuner import reference
from tuner.records import Config
from tuner.space import Space
from tuner.workload import parse_workload


@pytest.fixture(params=["emulated", pytest.param("gpu", marks=pytest.mark.gpu)])
def gpu(request):
    if request.param == "gpu" and local_gpu() is None:
        pytest.skip("there is no GPU")
    return request.param == "gpu"


def conv(side, channels, **fields):
    shape = {"height": side, "width": side, "in_channels": channels, "out_channels": channels}
    return parse_workload({"op": "conv2d", **shape, **fields})


@pytest.mark.parametrize(("size", "kernel"), [(8, 5), (24, 7), (36, 9), (48, 11), (64, 13), (72, 21)])
def test_an_image_fills_one_transform_when_its_paddings_overlap(size, kernel, gpu):
    workload = conv(size - kernel // 2, 2, groups=2, kernel=kernel, padding=kernel // 2)
    config = Config.of("fft_depthwise", {"transform": size, "planes": 8 if size < 32 else 2})
    assert Space(workload, H100).plan(config).footprint.blocks == 1
    check(workload, config, gpu=gpu)


@pytest.mark.parametrize(
    ("workload", "config"),
    [
        (conv(58, 4, kernel=7, batch=2), Config.of("fft", {"transform": 64, "planes": 4, "tile_m": 32, "tile_n": 32})),
        (conv(6, 1024, kernel=3, out_channels=8), Config.of("winograd", {"transform": 6, "tile_m": 32, "tile_n": 32})),
    ],
    ids=["large transform", "many channels"],
)
def test_split_tf32_products_keep_float32_accuracy(workload, config, gpu):
    check(workload, config, gpu=gpu)


@pytest.mark.parametrize("device", [H100, A100], ids=lambda device: device.arch)
@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
def test_every_row_length_has_a_kernel(device, dtype):
    lengths = {*range(1, 34), *(2**power + step for power in range(6, 31, 2) for step in (-1, 0, 2, 8))}
    for cols in lengths:
        for rows in (1, 2**30 // cols or 1):
            workload = parse_workload({"op": "layer_norm", "rows": rows, "cols": cols, "dtype": dtype})
            assert Space(workload, device).configs, workload.label


@pytest.mark.parametrize("op", ["softmax", "layer_norm", "rms_norm"])
@pytest.mark.parametrize("blocks", [1, 2])
def test_a_row_too_long_for_registers_is_streamed(op, blocks, gpu):
    workload = parse_workload({"op": op, "rows": 2, "cols": 70_002, "dtype": "float16"})
    config = Config.of("rowwise", {"threads": 512, "row_threads": 512, "split_k": blocks})
    assert Space(workload, H100).plan(config).form.streams
    check(workload, config, gpu=gpu)


def test_softmax_gives_masked_scores_no_weight(gpu):
    workload = parse_workload({"op": "softmax", "rows": 200, "cols": 200, "dtype": "float16"})
    (scores,) = reference.random_inputs(workload, 0)
    scores[np.triu_indices(200, 1)] = -np.inf
    check(workload, Config.of("rowwise", {"threads": 64, "row_threads": 16, "split_k": 1}), gpu=gpu, inputs=[scores])


def test_layer_norm_survives_a_mean_far_larger_than_the_spread(gpu):
    workload = parse_workload({"op": "layer_norm", "rows": 4, "cols": 512})
    x, gamma, beta = reference.random_inputs(workload, 0)
    inputs = [np.round(x * 4) + np.float32(4096), gamma, beta]
    check(workload, Config.of("rowwise", {"threads": 64, "row_threads": 64, "split_k": 1}), gpu=gpu, inputs=inputs)
