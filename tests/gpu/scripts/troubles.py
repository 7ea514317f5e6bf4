"""Training runs that know nothing of devwatch, and each die on a 256 MiB GPU: `python troubles.py NAME...`.

Each prints a digest of its final weights. Activations are wide and the arithmetic is little, so that they are quick.
"""

import hashlib
import importlib
import multiprocessing
import subprocess
import sys
import warnings
from pathlib import Path

import torch
from torch import nn

STEPS, TROUBLED_STEP = 8, 4
WIDTH = 4096  # so 64 rows of activations take 1 MiB
warnings.simplefilter("ignore")


def rows(mib):
    return torch.randn(64 * mib, 8).cuda()


def network():
    return nn.Sequential(nn.Linear(8, WIDTH), nn.Tanh(), nn.Linear(WIDTH, 8)).cuda()


def train(
    model, batch_at, before_step=lambda step: None, loss_of=lambda output, step: output.square().mean()
):
    optimizer = torch.optim.Adam(model.parameters())
    for step in range(1, STEPS + 1):
        before_step(step)
        optimizer.zero_grad()
        loss_of(model(batch_at(step)), step).backward()
        optimizer.step()
    return model


def long_batch():
    return train(network(), lambda step: rows(80 if step == TROUBLED_STEP else 4))


def evaluation():
    model = network()

    def evaluate(step):
        if step == TROUBLED_STEP:
            with torch.no_grad():
                print("score", model(rows(120)).abs().mean().item())

    return train(model, lambda step: rows(4), evaluate)


def backward_spike():
    """The gradient of a lookup is as large as its table, and there is one for each lookup until they are added."""

    class Lookup(nn.Module):
        def __init__(self):
            super().__init__()
            self.scale = nn.Parameter(torch.ones(WIDTH))
            self.head = nn.Linear(WIDTH, 8)

        def forward(self, size):
            table = self.scale.expand(64 * size, WIDTH)  # a view, which takes no memory
            return self.head(table[:8] * torch.randn(8, WIDTH).cuda() + table[-8:])

    return train(Lookup().cuda(), lambda step: 120 if step == TROUBLED_STEP else 4)


def fragmentation():
    """Small tensors that stay are cut from large cached blocks, which torch can then not give back."""
    kept = []

    def scratch(mib):
        return torch.empty(mib << 20, dtype=torch.uint8, device="cuda")

    def fragment(step):
        if step == TROUBLED_STEP:
            torch.cuda.empty_cache()
            passing = []
            for _ in range(5):
                scratch(36)
                kept.append(scratch(2))
                passing.append(scratch(34))

    return train(network(), lambda step: rows(40 if step == TROUBLED_STEP else 4), fragment)


def never_fits():
    return train(network(), lambda step: rows(80))


def optimizer_state():
    """The weights and their gradients fit, and Adam's two moments do not."""
    return train(
        nn.Sequential(*[nn.Linear(1024, 1024) for _ in range(16)]).cuda(),
        lambda _: torch.randn(2, 1024).cuda(),
    )


def neighbour():
    """Another process takes all but 16 MiB of what is free, before a batch that would have fitted."""
    started = []

    def arrive(step):
        if step == TROUBLED_STEP and "--alone" not in sys.argv:
            ballast = [sys.executable, Path(__file__).parents[1] / "ballast.py", "16"]
            started.append(subprocess.Popen(ballast, stdout=subprocess.PIPE))
            assert started[0].stdout.readline() == b"full\n"

    try:
        return train(network(), lambda step: rows(24 if step >= TROUBLED_STEP else 4), arrive)
    finally:
        for process in started:
            process.kill()
            process.wait()


def trainer():
    """With `compute_metrics`, Trainer keeps every batch's logits on the GPU."""
    from transformers import Trainer, TrainingArguments

    class Tagger(nn.Module):
        def __init__(self):
            super().__init__()
            self.embedding, self.head = nn.Embedding(WIDTH, 8), nn.Linear(8, WIDTH)

        def forward(self, input_ids, labels):
            logits = self.head(self.embedding(input_ids))
            return {
                "loss": nn.functional.cross_entropy(logits.flatten(0, 1), labels.flatten()),
                "logits": logits,
            }

    def examples(count):  # each has 1 MiB of logits
        return [{"input_ids": tokens, "labels": tokens} for tokens in torch.randint(WIDTH, (count, 64))]

    arguments = TrainingArguments(
        "trainer-output",
        max_steps=STEPS,
        eval_strategy="steps",
        eval_steps=5,
        save_strategy="no",
        per_device_eval_batch_size=16,
        optim="adamw_torch",
        disable_tqdm=True,
        report_to=[],
    )
    model = Tagger()
    datasets = {"train_dataset": examples(64), "eval_dataset": examples(128)}
    Trainer(model, arguments, **datasets, compute_metrics=lambda seen: {"rows": len(seen.label_ids)}).train()
    return model


def run(name):
    torch.manual_seed(0)
    weights = torch.cat([weight.detach().cpu().flatten() for weight in globals()[name]().parameters()])
    print("weights", name, hashlib.sha256(weights.numpy().tobytes()).hexdigest())


if __name__ == "__main__":
    names = [word for word in sys.argv[1:] if not word.startswith("--")]
    if len(names) == 1:
        run(names[0])
    else:  # each in a process of its own, with the slow imports made once
        importlib.import_module("torch._dynamo")
        for name in names:
            child = multiprocessing.get_context("fork").Process(target=run, args=[name], name=name)
            child.start()
            child.join()
