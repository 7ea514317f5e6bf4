"""Trains a small model for a few steps: models.py mlp|resnet|gpt2 BATCH [ACCUMULATION]."""

import json
import sys

import torch
from torch import nn


class Residual(nn.Module):
    def __init__(self, width):
        super().__init__()
        layers = [(nn.Conv2d(width, width, 3, padding=1), nn.BatchNorm2d(width), nn.ReLU()) for _ in range(2)]
        self.body = nn.Sequential(*layers[0], *layers[1][:2])

    def forward(self, images):
        return torch.relu(images + self.body(images))


def mlp(batch):
    model = nn.Sequential(*(part for _ in range(8) for part in (nn.Linear(256, 256), nn.GELU())))
    optimizer = torch.optim.Adam(model.cuda().parameters())
    return model, optimizer, lambda: model(torch.randn(batch, 256).cuda()).square().mean()


def resnet(batch):
    stages = nn.Conv2d(3, 16, 3, padding=1), Residual(16), nn.Conv2d(16, 32, 3, 2), Residual(32)
    model = nn.Sequential(*stages, nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(32, 10))
    optimizer = torch.optim.SGD(model.cuda().parameters(), lr=0.01, momentum=0.9)
    labels = torch.zeros(batch, dtype=torch.long).cuda()
    return (
        model,
        optimizer,
        lambda: nn.functional.cross_entropy(model(torch.rand(batch, 3, 32, 32).cuda()), labels),
    )


def gpt2(batch):
    from transformers import GPT2Config, GPT2LMHeadModel

    config = GPT2Config(vocab_size=2000, n_positions=64, n_embd=128, n_layer=4, n_head=4, use_cache=False)
    model = GPT2LMHeadModel(config)
    optimizer = torch.optim.AdamW(model.cuda().parameters())

    def loss():
        tokens = torch.randint(2000, (batch, 64)).cuda()
        return model(tokens, labels=tokens).loss

    return model, optimizer, loss


def main(name, batch, accumulation=1):
    model, optimizer, loss = {"mlp": mlp, "resnet": resnet, "gpt2": gpt2}[name](int(batch))
    for _ in range(3):
        optimizer.zero_grad()
        for _ in range(int(accumulation)):
            loss().backward()
        optimizer.step()
    tensors = {
        "weights": [*model.parameters(), *model.buffers()],
        "gradients": [weight.grad for weight in model.parameters()],
        "optimizer state": [tensor for state in optimizer.state.values() for tensor in state.values()],
    }
    print(
        json.dumps({"sizes": {part: sum(t.nbytes for t in ts if t.is_cuda) for part, ts in tensors.items()}})
    )


main(*sys.argv[1:])
