"""Builds each stand-in once, and puts it where every process that a test starts will find it."""

import subprocess
import tempfile
from functools import cache
from importlib import metadata
from pathlib import Path

import pytest

from tests.stand_ins import StandIn

SOURCES = Path(__file__).parent


@cache
def _build(source, library, base, *flags):
    folder = Path(tempfile.mkdtemp(prefix=f"stand-in-{source}-", dir=base))
    folder.chmod(0o755)
    subprocess.run(["cc", "-shared", "-fPIC", *flags, "-o", folder / library, SOURCES / source], check=True)
    return folder / library


def _install(source, library, request, *flags):
    monkeypatch, state = (
        request.getfixturevalue("monkeypatch"),
        request.getfixturevalue("tmp_path") / "driver",
    )
    built = _build(source, library, request.getfixturevalue("tmp_path_factory").getbasetemp(), *flags)
    monkeypatch.setenv("LD_LIBRARY_PATH", str(built.parent), prepend=":")
    monkeypatch.setenv("STAND_IN_STATE", str(state))
    for name in ("CUDA_VISIBLE_DEVICES", "ZE_AFFINITY_MASK"):
        monkeypatch.delenv(name, raising=False)
    return StandIn(built, state)


@pytest.fixture
def nvml(request):
    """With indirect parametrization, the library lacks the call of that name, as an older driver does."""
    without = [f"-D{request.param}=renamed"] if hasattr(request, "param") else []
    header = next(file for file in metadata.files("nvidia-nvml-dev") if file.name == "nvml.h")
    return _install("nvml.c", "libnvidia-ml.so.1", request, f"-I{header.locate().parent}", *without)


@pytest.fixture
def level_zero(request):
    return _install("level_zero.c", "libze_loader.so.1", request)


@pytest.fixture
def mach(request):
    return _install("mach.c", "libSystem.so", request)
