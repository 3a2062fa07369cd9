"""A small model with fake quantization and an observer, which needs no library."""

import torch
from torch import nn

from benchmarks.workloads import qat_int4


class ActivationFakeQuantizer(nn.Module):
    def __init__(self):
        super().__init__()
        self.register_buffer("peak", torch.ones(()))

    def forward(self, x):
        if self.training:
            self.peak.mul_(0.9).add_(x.detach().abs().amax().float() * 0.1)
        steps = x / (self.peak / 127)
        return (steps + (steps.round() - steps).detach()).clamp(-128, 127) * (self.peak / 127)


class WeightFakeQuantizer(nn.Module):
    def forward(self, w):
        return qat_int4(w)


class Layer(nn.Linear):
    def __init__(self, width):
        super().__init__(width, width)
        self.inputs, self.weights = ActivationFakeQuantizer(), WeightFakeQuantizer()

    def forward(self, x):
        return nn.functional.linear(self.inputs(x), self.weights(self.weight), self.bias).relu()


def qat_model(width=64, device="cpu"):
    torch.manual_seed(0)
    return nn.Sequential(Layer(width), Layer(width)).to(device)


def train(model, call, steps, device="cpu", seed=0):
    """The losses of some steps."""
    optimizer, losses = torch.optim.SGD(model.parameters(), lr=0.05), []
    for step in range(steps):
        x = torch.randn(8, 64, generator=torch.Generator().manual_seed(100 * seed + step))
        losses.append(call(x.to(device)).float().square().mean())
        optimizer.zero_grad()
        losses[-1].backward()
        optimizer.step()
    return torch.stack(losses).detach()
