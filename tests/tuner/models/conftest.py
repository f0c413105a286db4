import pytest

from tests.tuner.models.compiling import any_kernels, worst_error
from tuner.models.compile.compiler import compile_network
from tuner.models.network import read_network
from warmtune._runtime.detect import local_devices
from warmtune._runtime.model import CompiledModel


@pytest.fixture(params=["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def checked(request, tmp_path):
    """Give a function that returns a network, having compared it with ONNX Runtime with tuned kernels and without."""
    local = next((each for each in local_devices() if each.device.kind == request.param), None) or pytest.skip("no GPU")

    def check(builder, *outputs):
        network = read_network(builder.save(tmp_path / "m.onnx", *outputs, opset=17), {})
        for kernels in (any_kernels(network, local.device, tmp_path), {}):
            manifest = compile_network(network, kernels, local, tmp_path / "out")
            assert set(manifest.kernels.values()) == {workload.label for workload in kernels}
            assert worst_error(CompiledModel(tmp_path / "out"), network) < 1e-5
        return network

    return check
