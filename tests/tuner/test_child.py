import site

from tuner.execution import child


def test_an_installed_package_does_not_put_its_neighbours_before_the_standard_library(monkeypatch, tmp_path):
    """Environments collect old backports, such as `dataclasses` and `typing`, which are harmless only further back."""
    packages, elsewhere = tmp_path / "site-packages", tmp_path / "elsewhere"
    for folder in (packages, elsewhere):
        folder.mkdir()
    (packages / "colorsys.py").write_text("raise SystemExit(3)")
    (elsewhere / "probe.py").write_text("import colorsys")
    monkeypatch.setattr(child, "__file__", str(packages / "tuner/execution/child.py"))
    monkeypatch.setattr(site, "getsitepackages", lambda: [str(packages)])
    monkeypatch.setenv("PYTHONPATH", str(elsewhere))
    process = child.Child("probe", {})
    with process.connection:
        assert process.kill(grace_s=600) == "exit status 0"
