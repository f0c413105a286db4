"""The client needs nothing of the tuner, the service or TVM's compiler, and is a distribution of its own."""

import subprocess
import sys
import tomllib

import numpy as np

from benchmarks.harness.processes import ROOT, environment
from tests.client.served import Served, store_kernel
from tests.fixtures import matmul
from tests.tuner.models.small_models import Builder
from tests.tuner.models.test_compiled_models import any_kernels
from tuner.models.compile.compiler import compile_network
from tuner.models.network import read_network
from warmtune._runtime.detect import local_devices

HERE = local_devices()[-1]
SCRIPT = """
import pathlib, sys
import numpy as np
import warmtune

client, ones = warmtune.Client(sys.argv[1]), np.ones((64, 64), "float32")
workload = {"op": "matmul", "m": 64, "n": 64, "k": 64}
assert client.wait(client.submit(workload, device=sys.argv[2])).status == "succeeded"
client.kernel(workload, device="cpu").save("saved")
assert (warmtune.load("saved")(ones, ones) == 64).all()

model = warmtune.Model("model")
(answer,) = model(x=ones).values()
assert np.allclose(answer, np.tanh(1.0))
model.inputs["x"][:] = -ones
model.launch()
(output,) = model.outputs.values()
assert (np.from_dlpack(output) == -answer).all() and (output.numpy() == -answer).all()

assert "tvm" not in sys.modules and "libtvm_compiler" not in pathlib.Path("/proc/self/maps").read_text()
try:
    warmtune.relax_pass(client)
except warmtune.WarmtuneError as error:
    print(error)
"""


def test_a_script_beside_its_own_tuner_and_service_runs_a_kernel_and_a_model(sqlite_store, tmp_path):
    for name in ("tuner", "service", "history_db"):
        (tmp_path / f"{name}.py").write_text("raise SystemExit(f'{__name__}.py was imported')")
    (tmp_path / "script.py").write_text(SCRIPT)
    sqlite_store.add_worker(HERE.device)
    store_kernel(sqlite_store, HERE.device, matmul(), tmp_path)
    b = Builder()
    layers = b.Tanh(b.MatMul(b.input("x", (64, 64)), np.full((64, 32), 1 / 64, "float32")))
    network = read_network(b.save(tmp_path / "m.onnx", layers), {})
    compile_network(network, any_kernels(network, HERE.device, tmp_path), HERE, tmp_path / "model")

    with Served(sqlite_store) as served:
        settings = environment({"home": tmp_path / "client"}) | {"PYTHONPATH": str(ROOT)}
        command = [sys.executable, "script.py", served.url, HERE.device.id]
        done = subprocess.run(command, cwd=tmp_path, env=settings, capture_output=True, text=True)

    assert done.returncode == 0, done.stderr
    assert "tuner.py hides: rename that file" in done.stdout


def test_the_light_distribution_is_the_same_release_with_fewer_dependencies():
    full, light = (tomllib.loads((path / "pyproject.toml").read_text())["project"] for path in (ROOT, ROOT / "client"))
    assert (light["version"], light["requires-python"]) == (full["version"], full["requires-python"])
    assert {each.partition(">")[0] for each in {*light["dependencies"]} - {*full["dependencies"]}} == {"apache-tvm-ffi"}
