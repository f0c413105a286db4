"""The README's examples, run as they are written but for the port."""

import json
import re
import shlex
import subprocess
import sys

import httpx

from benchmarks.harness.processes import ROOT, Command, environment, finished

README = (ROOT / "README.md").read_text()


def test_the_request_gives_a_winner_that_the_python_example_runs(tmp_path):
    (request,) = re.findall(r"^curl .*$", README, re.MULTILINE)
    (script,) = re.findall(r"```python\n(.*?)```", README, re.DOTALL)
    with Command("serve", "--port", "0", "--device", "cpu", settings={"home": tmp_path}) as server:
        command = [*shlex.split(request.replace("localhost:8000", server.url)), "--noproxy", "*"]
        job = json.loads(subprocess.run(command, capture_output=True, check=True).stdout)
        with server.client() as client:
            assert finished(client, job["id"])["status"] == "succeeded"
        settings = environment({"home": tmp_path, "server": server.url})
        settings["PYTHONPATH"] = str(ROOT)
        pages = ((ROOT / "docs" / name).read_text() for name in ("python.md", "formulas.md"))
        for example in (script, *(re.findall(r"```python\n(.*?)```", page, re.DOTALL)[0] for page in pages)):
            command = [sys.executable, "-c", example]
            done = subprocess.run(command, cwd=tmp_path, env=settings, capture_output=True, text=True)
            assert done.returncode == 0, done.stderr


def test_links_between_pages_lead_somewhere():
    for page in (ROOT / "README.md", *(ROOT / "docs").glob("*.md")):
        for link in re.findall(r"\]\(([^)]+)\)", page.read_text()):
            if httpx.URL(link).is_relative_url:
                path, _, anchor = link.partition("#")
                target = page.parent / path if path else page
                assert target.exists(), f"{page.name}: {link}"
                if anchor:
                    titles = re.findall(r"^#+ (.*)$", target.read_text(), re.MULTILINE)
                    anchors = {re.sub(r"[^\w -]", "", title.lower()).replace(" ", "-") for title in titles}
                    assert anchor in anchors, f"{page.name}: {link}"
