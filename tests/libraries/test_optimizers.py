"""torchao's low-bit optimizers, which call `torch.compile` by themselves."""

import functools

import pytest
import torch
from conformance import assert_identical

from qfuse._runtime.observer import Observer

optim = pytest.importorskip("torchao.optim")


def stepped(name, device, stochastic, compiler, monkeypatch):
    """A parameter after some steps, and the report on the last."""
    torch.manual_seed(0)
    weight = torch.nn.Parameter(torch.randn(256, 512, dtype=torch.bfloat16, device=device))
    optimizer = getattr(optim, name)([weight], bf16_stochastic_round=stochastic)
    with monkeypatch.context() as patch:
        patch.setattr(torch, "compile", compiler)
        for _ in range(3):
            weight.grad = torch.randn_like(weight)
            with Observer() as observer:
                optimizer.step()
    return weight.detach(), observer.report()


@pytest.mark.parametrize("stochastic", [False, True])
@pytest.mark.parametrize("name", ["AdamW8bit", "AdamW4bit", "AdamWFp8"])
def test_a_step_is_one_pass(name, stochastic, device, monkeypatch):
    ours = functools.partial(torch.compile, backend="qfuse")
    weight, report = stepped(name, device, stochastic, ours, monkeypatch)
    assert_identical(weight, stepped(name, device, stochastic, lambda fn, **_: fn, monkeypatch)[0])
    assert {each.op for each in report.fallbacks} <= (
        {"aten.randint"} if device == "cpu" else set()
    )
    assert len([kernel for kernel in report.kernels if kernel.bytes_written > 64]) == 1
