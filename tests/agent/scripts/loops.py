"""`loops.py NAME` runs a training loop unchanged; after a file named `resume`, it goes on for 5 steps.

Each prints, after every step, a fingerprint of all its weights and buffers.
"""

import copy
import sys
from pathlib import Path

import torch
from parts import batch, fingerprint, network, paced, seed
from torch import nn, optim
from torch.optim import lr_scheduler


def plain(model=None, forward=None, compile_optimizer=False):
    model = model or network()
    optimizer = optim.AdamW(model.parameters(), lr=0.01)
    scheduler = lr_scheduler.ExponentialLR(optimizer, 0.999)
    update = torch.compile(optimizer.step, backend="eager") if compile_optimizer else optimizer.step

    def step():
        optimizer.zero_grad()
        (forward or model)(batch()).square().mean().backward()
        update()
        if not compile_optimizer:  # a changing rate would recompile it
            scheduler.step()

    return [model], [optimizer, scheduler], step


def accumulation_and_amp():
    model = network()
    optimizer = optim.SGD(model.parameters(), lr=0.01, momentum=0.9)
    stages = [
        lr_scheduler.LambdaLR(optimizer, lambda _: 0.5),
        lr_scheduler.MultiStepLR(optimizer, range(0, 9000, 3), 0.99),
    ]
    scheduler = lr_scheduler.SequentialLR(optimizer, stages, [1])
    scaler = torch.amp.GradScaler("cpu", init_scale=4, growth_factor=1.001, growth_interval=1)

    def step():
        for _ in range(3):
            with torch.autocast("cpu", torch.bfloat16):
                loss = model(batch()).float().square().mean()
            scaler.scale(loss).backward()
        scaler.step(optimizer)
        scaler.update()
        scheduler.step()
        optimizer.zero_grad()

    return [model], [optimizer, scheduler, scaler], step


def two_optimizers():
    critic, generator = network(), network()
    optimizers = [optim.Adam(critic.parameters()), optim.Adam(generator.parameters())]

    def step():
        for sign, optimizer in zip((1, -1), optimizers, strict=True):
            optimizer.zero_grad()
            (sign * critic(generator(batch())).tanh().mean()).backward()
            optimizer.step()

    return [critic, generator], optimizers, step


def validation_average_and_loose_parameter():
    model, gain, metric = network(), torch.ones(8, requires_grad=True), nn.L1Loss()
    average = copy.deepcopy(model).requires_grad_(False)
    optimizer = optim.Adam([*model.parameters(), gain])
    scheduler = lr_scheduler.ReduceLROnPlateau(optimizer, factor=0.99, patience=0)
    data = batch()

    def step():
        optimizer.zero_grad()
        (model.train()(data) * gain).square().mean().backward()
        optimizer.step()
        with torch.no_grad():
            prediction = model.eval()(batch())
            for slow, fast in zip(average.parameters(), model.parameters(), strict=True):
                slow.lerp_(fast, 0.1)
        scheduler.step(metric(prediction, data).numpy()[()])

    return [model, average], [optimizer, scheduler], step


def closure():
    model = network()
    optimizer = optim.LBFGS(model.parameters(), lr=0.01, max_iter=2, history_size=2)

    def loss():
        optimizer.zero_grad()
        (value := model(batch()).square().mean()).backward()
        return value

    return [model], [optimizer], lambda: optimizer.step(loss)


def nested_optimizer():
    class Clipped(optim.SGD):
        def step(self):
            nn.utils.clip_grad_norm_(model.parameters(), 1)
            super().step()

    model = network()
    optim.SGD(model.parameters())  # from now on torch hooks the base class too
    optimizer = Clipped(model.parameters(), momentum=0.9)

    def step():
        optimizer.zero_grad()
        model(batch()).square().mean().backward()
        optimizer.step()

    return [model], [optimizer], step


def compiled_model():
    return plain(torch.compile(network(), backend="eager"))


def compiled_function_and_optimizer():
    model = network(buffers=False)
    return plain(model, torch.compile(lambda x: model(x), backend="eager"), compile_optimizer=True)


def inductor():
    return plain(torch.compile(network()))


def accelerate():
    from accelerate import Accelerator

    accelerator, model = Accelerator(cpu=True, gradient_accumulation_steps=2), network()
    optimizer = optim.AdamW(model.parameters())
    model, optimizer, scheduler = accelerator.prepare(
        model, optimizer, lr_scheduler.StepLR(optimizer, 2, 0.99)
    )

    def step():
        for _ in range(2):
            with accelerator.accumulate(model):
                accelerator.backward(model(batch()).square().mean())
                optimizer.step()
                scheduler.step()
                optimizer.zero_grad()

    return [model], [optimizer, scheduler], step


seed()
models, others, take_step = globals()[sys.argv[1]]()
numbers = paced()
if Path("resume").exists():
    import devwatch

    seed(99)
    numbers = paced(devwatch.resume(*models, *others), 5)
for number in numbers:
    take_step()
    print(number + 1, fingerprint(*(model.state_dict() for model in models)))
