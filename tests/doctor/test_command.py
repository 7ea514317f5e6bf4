"""`devwatch doctor`, as a user runs it."""

import json
import sys
import venv

import pytest

from devwatch.doctor import interpreter
from tests.support import GiB, write

pytest_plugins = ["tests.stand_ins.fixtures"]


@pytest.fixture(scope="module")
def bare_python(tmp_path_factory):
    """An interpreter with neither torch nor devwatch."""
    folder = tmp_path_factory.mktemp("bare")
    venv.create(folder, symlinks=True)
    return folder / "bin/python"


def test_it_reports_the_real_torch_and_every_source(devwatch, nvml):
    nvml.add(total=24 * GiB, free=20 * GiB)
    doctor = devwatch("doctor", "--json", env={"CUDA_MEMORY_FRACTION": "0.5"})
    assert doctor.wait() == 0, doctor.stderr
    report = json.loads(doctor.stdout)
    assert report["python"]["torch_version"].startswith("2.")
    assert report["python"]["capabilities"]["amp"]
    assert {reading["source"]: reading["usable"] for reading in report["readings"]}["cuda:0"] == 8 * GiB


def test_another_python_needs_neither_devwatch_nor_torch(devwatch, bare_python):
    doctor = devwatch("doctor", "--python", bare_python)
    assert doctor.wait() == 0, doctor.stderr
    assert "this Python has no torch" in doctor.stdout
    assert "free_memory()" in doctor.stdout


@pytest.mark.parametrize(
    ("torch", "finding"),
    [
        ("print('noise', end=''); raise ImportError('libcudnn.so.9')", "ImportError: libcudnn.so.9"),
        ("import os; os.kill(os.getpid(), 9)", "crashed (Killed"),
    ],
)
def test_a_broken_torch_is_a_finding(devwatch, bare_python, tmp_path, torch, finding):
    site = write(tmp_path / "site/torch.py", torch).parent
    doctor = devwatch("doctor", "--python", bare_python, env={"PYTHONPATH": str(site)})
    assert doctor.wait() == 1
    assert finding in doctor.stdout
    assert "RAM class" in doctor.stdout


def test_a_torch_that_hangs_is_given_up_on(tmp_path, monkeypatch):
    monkeypatch.setenv(
        "PYTHONPATH", str(write(tmp_path / "torch.py", "import signal; signal.pause()").parent)
    )
    monkeypatch.setattr(interpreter, "TIMEOUT_SECONDS", 2)
    assert "hung" in interpreter.ask(sys.executable)["error"]


@pytest.mark.parametrize("python", ["/no/such/python", "true", ""])
def test_what_is_not_a_python_is_a_usage_error(devwatch, python):
    doctor = devwatch("doctor", "--python", python)
    assert doctor.wait() == 2
    assert "--python" in doctor.stderr
    assert "Traceback" not in doctor.stderr
