"""What the other tests assume of their GPU. A real one is held to the same."""

import json
import sys

import pytest

from tests.support import MiB, write

SCRIPT = """
    import ctypes, json, torch
    from torch import nn

    def trained(device):
        torch.manual_seed(0)
        model = nn.Sequential(nn.Conv1d(2, 4, 3), nn.LayerNorm(6), nn.GELU(), nn.Linear(6, 1)).to(device)
        optimizer = torch.optim.AdamW(model.parameters(), foreach=False)
        for batch in torch.randn(3, 5, 2, 8):
            model(batch.to(device)).square().mean().backward()
            optimizer.step()
        return torch.cat([weight.detach().flatten().cpu() for weight in model.parameters()])

    seen = {"difference": (trained("cuda") - trained("cpu")).abs().max().item()}
    state = torch.cuda.get_rng_state()
    first, second = torch.rand(4, device="cuda"), torch.rand(4, device="cuda")
    torch.cuda.set_rng_state(state)
    seen["draws"] = [first.tolist(), second.tolist(), torch.rand(4, device="cuda").tolist()]
    seen["pinned"] = [torch.ones(4).is_pinned(), torch.ones(4).pin_memory().is_pinned()]
    held = []
    try:
        while True:
            held.append(torch.empty(16 << 20, dtype=torch.uint8, device="cuda"))
    except torch.OutOfMemoryError as error:
        seen |= {"error": str(error), "fitted": len(held) << 24}
    print(json.dumps(seen))
"""


def test_the_gpu_computes_draws_and_fills_up(gpu, start, tmp_path):
    gpu(256)
    job = start(sys.executable, write(tmp_path / "job.py", SCRIPT))
    assert job.wait() == 0, job.stderr
    seen = json.loads(job.stdout)
    assert seen["difference"] < 1e-3
    first, second, repeated = seen["draws"]
    assert first == repeated != second
    assert seen["pinned"] == [False, True]
    assert seen["fitted"] == pytest.approx(208 * MiB, abs=48 * MiB)
    assert "CUDA out of memory. Tried to allocate 16.00 MiB" in seen["error"]
