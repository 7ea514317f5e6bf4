"""The checks of torch, run on the real one with pretend GPUs."""

import sys

import pytest

from devwatch.doctor.torch_checks import collect
from tests.stand_ins import torch_gpus
from tests.stand_ins.torch_gpus import Gpu
from tests.support import GiB, write


def ask():
    facts = {}
    collect(lambda **more: facts.update(more))
    return facts


def test_on_nvidia_no_context_is_opened(monkeypatch):
    runtime = torch_gpus.install("cuda", Gpu(capability=(8, 9)), patch=monkeypatch.setattr)
    facts = ask()
    assert (facts["capabilities"]["fp8"], facts["devices"][0]["total"]) == (True, 80 * GiB)
    assert "bitsandbytes" not in facts
    assert runtime.calls == [("properties", 0)]


@pytest.mark.parametrize(
    ("version", "block_size", "usable", "prequantized"),
    [
        ("0.48.1", 128, False, None),
        ("0.48.2.dev0", 128, False, None),
        ("0.48.2.dev0+abc", 128, False, None),
        ("0.48.2", 128, True, False),
        ("0.49.0.dev0", 128, True, False),
        ("0.50.2", 64, True, True),
        ("0.100.0rc1", "1 / 0", False, None),
    ],
)
def test_bitsandbytes_on_rocm(version, block_size, usable, prequantized, tmp_path, monkeypatch):
    write(tmp_path / "bitsandbytes-0.dist-info/METADATA", f"Name: bitsandbytes\nVersion: {version}\n")
    write(tmp_path / "bitsandbytes/__init__.py", "")
    write(tmp_path / "bitsandbytes/nn.py", f"class Params4bit: blocksize = {block_size}")
    monkeypatch.syspath_prepend(tmp_path)
    torch_gpus.install("rocm", Gpu(), patch=monkeypatch.setattr)
    facts = ask()
    for name in ("bitsandbytes", "bitsandbytes.nn"):
        sys.modules.pop(name, None)
    library = facts["bitsandbytes"]
    assert (library["usable"], library["prequantized"]) == (usable, prequantized)
    assert (library["problem"] is None) == bool(prequantized)
    assert facts["capabilities"]["compute_capability"] is None
