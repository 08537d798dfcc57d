"""The Makefile's virtual environments, made from tiny stand-ins for the real packages."""

import zipfile

import environment
import pytest
from ranks import run


def write_wheel(folder, name, version, requirement=None):
    metadata = f"Metadata-Version: 2.1\nName: {name}\nVersion: {version}\n"
    if requirement:
        metadata += f"Requires-Dist: {requirement}\n"
    with zipfile.ZipFile(folder / f"{name}-{version}-py3-none-any.whl", "w") as wheel:
        info = f"{name}-{version}.dist-info"
        wheel.writestr(f"{name}/__init__.py", f"__version__ = {version!r}")
        wheel.writestr(f"{info}/METADATA", metadata)
        wheel.writestr(f"{info}/WHEEL", "Wheel-Version: 1.0\nRoot-Is-Purelib: true\n")
        wheel.writestr(f"{info}/RECORD", "")


@pytest.fixture
def requirements(tmp_path, monkeypatch):
    for version in ("2.11.0", "2.13.0", "2.16.0"):
        write_wheel(tmp_path, "torch", version)
    write_wheel(tmp_path, "needs_any_torch", "1", "torch")
    write_wheel(tmp_path, "needs_new_torch", "1", "torch>=2.16")
    write_wheel(tmp_path, "chakra", "1")
    monkeypatch.setenv("PIP_NO_INDEX", "1")
    monkeypatch.setenv("PIP_FIND_LINKS", str(tmp_path))
    monkeypatch.setattr(environment, "CHAKRA", "chakra")
    monkeypatch.setattr(environment, "DOWNLOADS", tmp_path / "downloads")
    monkeypatch.setattr(environment, "REQUIREMENTS", tmp_path / "requirements.txt")
    return environment.REQUIREMENTS


def test_a_tool_that_depends_on_pytorch_leaves_the_release_that_was_asked_for(
    requirements, tmp_path
):
    requirements.write_text("needs_any_torch")
    for release in ("2.11", "2.13"):
        environment.make_environment(tmp_path / "venv", release)
        done = run(tmp_path / "venv/bin/python", "-Ic", "import torch; print(torch.__version__)")
        assert done.stdout == f"{release}.0\n", done.stderr


def test_a_release_that_another_would_hide_is_refused(requirements, tmp_path):
    requirements.write_text("needs_new_torch")
    with pytest.raises(SystemExit, match=r"would hide PyTorch 2\.11\.0"):
        environment.make_environment(tmp_path / "venv", "2.11")
    assert not (tmp_path / "venv/ready").exists()
