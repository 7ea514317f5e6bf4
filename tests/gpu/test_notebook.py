"""After a GPU error in a notebook, the verdict names what holds the memory, and its advice frees that."""

import pytest

pytest.importorskip("ipykernel")

from tests.support.kernel import Kernel

PRELUDE = """
    %load_ext devwatch
    import torch
    def take(mib):
        return torch.empty(mib << 20, dtype=torch.uint8, device="cuda")
    def evaluate():
        activations = take(100)
        take(1000)
    in_ram = torch.ones(150 << 20, dtype=torch.uint8)
"""


def test_what_still_holds_the_gpu_is_named_and_the_advice_frees_it(gpu, start, tmp_path):
    gpu(256)
    kernel = Kernel(start, tmp_path)
    kernel.quietly(PRELUDE)

    def verdict_after(*cells):
        for cell in cells[:-1]:
            kernel.quietly(cell)
        outcome = kernel.run(cells[-1])
        assert outcome.error == "OutOfMemoryError"
        assert "in_ram" not in outcome.stderr
        before = kernel.value("torch.cuda.memory_allocated() >> 20")
        kernel.quietly(outcome.advice)
        assert before - kernel.value("torch.cuda.memory_allocated() >> 20") >= 60, outcome.stderr
        print(outcome.stderr)
        return outcome

    outcome = verdict_after("evaluate()")
    assert "100.0 MiB in the last traceback, mostly `activations`" in outcome.stderr
    assert "In[1], line 4: return torch.empty(" in outcome.stderr
    assert outcome.advice == "%devwatch free"

    assert verdict_after("{1: take(100)}.values()", "take(1000)").advice == "%reset -f out"

    model = (
        "model = torch.nn.Linear(4096, 4096, device='cuda'); optimizer = torch.optim.SGD(model.parameters())"
    )
    assert verdict_after(model, "take(1000)").advice == "del model, optimizer"

    graphs = """
        weight, losses = torch.ones(1 << 20, device="cuda", requires_grad=True), []
        for _ in range(1000):
            losses.append(weight.exp().sum())
    """
    outcome = verdict_after(graphs)
    assert "autograd graphs (kept by losses)" in outcome.stderr
    assert outcome.advice == "del losses"
    assert kernel.run("1 / 0").stderr == ""
    kernel.client.stop_channels()
