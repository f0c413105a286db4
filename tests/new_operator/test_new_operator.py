"""An operator and its family are two new files, and everything else follows from them.

The service runs from a copy of the source that has only those two files more. The client runs from this tree, which
knows nothing of the operator.
"""

import json
import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np

import warmtune
from benchmarks.harness.processes import ROOT, Command, environment, finished, wait_for

BLEND = {"op": "blend", "lines": 37, "lanes": 21, "constant_weights": True}


def copy_with_the_toy(folder):
    for package in ("warmtune", "tuner", "history_db", "service", "alembic"):
        shutil.copytree(ROOT / package, folder / package)
    shutil.copy(Path(__file__).with_name("toy_operator.py"), folder / "tuner/ops/blend.py")
    shutil.copy(Path(__file__).with_name("toy_family.py"), folder / "tuner/kernels/cpu/blend.py")
    return folder


def check_a_call(url, cache):
    rng = np.random.default_rng(0)
    x, gain, y, offset = (rng.standard_normal(shape, np.float32) for shape in ((37, 21), 21, (37, 21), 21))
    count = rng.integers(1, 9, 37, np.int32)
    with warmtune.Client(url, cache=cache) as client:
        kernel = client.kernel(BLEND, device="cpu")
    for mixed, total in (kernel(x, gain, y, offset, count), kernel.bind(gain, offset)(x, y, count)):
        np.testing.assert_allclose(mixed, x * gain + y + offset, atol=1e-5)
        np.testing.assert_allclose(total, (x * gain + y + offset).sum(axis=1) * count, atol=1e-3)


def test_a_new_operator_needs_no_edit_elsewhere(tmp_path):
    source = copy_with_the_toy(tmp_path / "source")

    def serve(home):
        return Command("serve", "--port=0", "--device=cpu", settings={"home": tmp_path / home}, source=source)

    def command(*words):
        words = [sys.executable, "-m", "service", *map(str, words)]
        done = subprocess.run(words, cwd=source, env=environment({}), capture_output=True, text=True)
        assert done.returncode == 0, done.stderr
        return done.stdout

    with serve("first") as server, server.client() as http:
        job = finished(http, http.post("/v1/jobs", json={"workload": BLEND}).raise_for_status().json()["id"])
        assert (job["status"], job["stop_reason"]) == ("succeeded", "exhausted")
        for trial in http.get(f"/v1/jobs/{job['id']}/trials").json()["items"]:
            assert trial["status"] == ("wrong" if trial["config"]["knobs"]["faulty"] else "ok")
            assert trial["status"] == "ok" or trial["message"].startswith("total: ")

        (schedule,) = http.get("/v1/schedules", params={"op": "blend"}).json()["items"]
        names = [[each["name"] for each in schedule["signature"][function]] for function in ("main", "prepare")]
        assert names == [["x", "packed", "y", "count", "mixed", "total", "workspace"], ["gain", "offset", "packed"]]
        assert "mixed, total = kernel(x, gain, y, offset, count)" in http.get(f"/schedules/{schedule['id']}").text
        check_a_call(server.url, tmp_path / "cache")

        assert 'name="lanes"' in http.get("/jobs/new").text
        form = {"op": "blend", "lines": "30", "lanes": "21", "m": "512", "history": "on"}
        posted = http.post("/jobs/new", data=form, headers={"Origin": server.url})
        job = finished(http, posted.headers["location"].rpartition("/")[2])
        assert (job["status"], job["workload"]["lines"]) == ("succeeded", 30)
        assert job["seeds"][0]["workload"]["lines"] == 37

        (tmp_path / "shapes.csv").write_text("Op;Lines;Lanes;Constant Weights\nBlend;5;1 000;TRUE\n")
        assert json.loads(command("tune", tmp_path / "shapes.csv", "--dry-run", "--json"))["lanes"] == 1000
        assert "blend 5×1000 constant" in command("tune", tmp_path / "shapes.csv", "--server", server.url)
        command("export", tmp_path / "history.jsonl", "--server", server.url)

    with serve("second") as server, server.client() as http:
        command("import", tmp_path / "history.jsonl", "--server", server.url)
        assert len(http.get("/v1/schedules", params={"op": "blend"}).json()["items"]) == 3
        wait_for(lambda: http.get(f"/v1/schedules/{schedule['id']}").json()["has_library"])
        check_a_call(server.url, tmp_path / "other cache")
