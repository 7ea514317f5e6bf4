import sys
from types import ModuleType

import pytest
import torch

from devwatch.api.detection import detect
from tests.stand_ins import torch_gpus
from tests.stand_ins.torch_gpus import Gpu
from tests.support import write

IPEX = "intel_extension_for_pytorch"


@pytest.fixture(autouse=True)
def no_gpu(monkeypatch):
    for module in (torch.cuda, torch.xpu, torch.backends.mps, torch.accelerator):
        monkeypatch.setattr(module, "is_available", lambda: False)
    monkeypatch.setattr(torch.accelerator, "current_accelerator", lambda: None)


def test_cpu():
    found = detect()
    assert (found.system, found.device_type, found.device_count, found.problem) == ("cpu", "cpu", 1, None)
    assert (found.ipex, found.capabilities.amp, found.capabilities.attention) == (False, True, "sdpa")


@pytest.mark.parametrize(("system", "device_type"), [("rocm", "cuda"), ("cuda", "cuda"), ("xpu", "xpu")])
def test_each_system_comes_before_the_later_ones(system, device_type, monkeypatch):
    torch_gpus.install_mps(Gpu(), patch=monkeypatch.setattr)
    assert detect().system == "mps"
    torch_gpus.install("xpu", Gpu(), patch=monkeypatch.setattr)
    torch_gpus.install(system, Gpu(), Gpu(), patch=monkeypatch.setattr)
    found = detect()
    assert (found.system, found.device_type, found.device_count) == (system, device_type, 2)
    assert (found.capabilities.compute_capability is not None) == (system == "cuda")


@pytest.mark.parametrize(
    ("oldest", "compiles", "fp8", "attention"),
    [
        ((7, 5), False, False, "sdpa"),
        ((8, 6), True, False, "flash_attention_2"),
        ((8, 9), True, True, "flash_attention_2"),
        ((10, 0), True, True, "flash_attention_2"),
    ],
)
def test_the_oldest_nvidia_gpu_decides(oldest, compiles, fp8, attention, monkeypatch):
    monkeypatch.setitem(sys.modules, "flash_attn", ModuleType("flash_attn"))
    torch_gpus.install("cuda", Gpu(capability=(12, 0)), Gpu(capability=oldest), patch=monkeypatch.setattr)
    can = detect().capabilities
    assert (can.compute_capability, can.compile, can.fp8, can.attention) == (oldest, compiles, fp8, attention)


def test_on_mps_torch_is_asked_about_amp_and_attention_is_sdpa(monkeypatch):
    monkeypatch.setitem(sys.modules, "flash_attn", ModuleType("flash_attn"))
    torch_gpus.install_mps(Gpu(), patch=monkeypatch.setattr)
    monkeypatch.setattr(torch.amp, "is_autocast_available", lambda device_type: device_type != "mps")
    assert (detect().capabilities.amp, detect().capabilities.attention) == (False, "sdpa")


@pytest.mark.parametrize(
    ("source", "system"),
    [("import torch; torch.xpu.is_available = lambda: True", "xpu"), ("raise SystemExit(127)", "cpu")],
)
def test_ipex_may_bring_the_xpu_or_be_broken(source, system, tmp_path, monkeypatch):
    monkeypatch.syspath_prepend(write(tmp_path / f"{IPEX}.py", source).parent)
    found = detect()
    sys.modules.pop(IPEX, None)
    assert (found.system, found.ipex) == (system, True)


def test_a_torch_that_contradicts_itself_is_called_broken(monkeypatch):
    monkeypatch.setattr(torch.accelerator, "current_accelerator", lambda: torch.device("cuda"))
    assert "reinstall" in detect().problem  # a CUDA wheel on a machine with no GPU still runs
    monkeypatch.setattr(torch.accelerator, "is_available", lambda: True)
    with pytest.raises(RuntimeError, match="broken, so reinstall it"):
        detect()
