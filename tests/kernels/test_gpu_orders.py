"""A GPU's orders have the same bits on every target, so the simulator can test its folds."""

import sys
from functools import partial

import pytest
import torch
from conformance import assert_identical, call_fused
from cuda_without_gpu import dialect
from direct import traced
from followed import cancelling


def moments(x):
    return torch.native_layer_norm(x, x.shape[-1:], None, None, 1e-5)[1]


def stepwise(x):
    for _ in range(5):
        x = x - x.mean(1, keepdim=True) * x.amax(1, keepdim=True).clamp(-2, 2)
    return x


ROWS, COLUMNS = partial(torch.sum, dim=1), partial(torch.sum, dim=0)
CASES = [
    *((ROWS, (20, width)) for width in (16, 100, 128, 131, 768, 5504, 8192)),
    (ROWS, (2, 70_000)),
    (COLUMNS, (300, 100)),
    (COLUMNS, (4100, 32)),
    (torch.sum, (300, 1001)),
    (partial(torch.var_mean, dim=1), (20, 1030)),
    *((moments, (5, width)) for width in (100, 131, 1300, 8192)),
    *((stepwise, (70, width)) for width in (16, 128, 1000)),
]


@pytest.mark.parametrize("target", ["cuda"], indirect=True)
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
@pytest.mark.parametrize(("fn", "shape"), CASES)
def test_folds_agree_with_the_portable_target(fn, shape, dtype, target, monkeypatch):
    if "simulator" not in sys.modules:
        pytest.skip("a real GPU is compared with eager itself")
    monkeypatch.setattr("qfuse._runtime.host.dialect_of", lambda *_: dialect(fast=False))
    x = cancelling(shape, dtype, target)
    simulated = call_fused(traced(fn, x), x)
    monkeypatch.setattr("qfuse._runtime.host.target_of", lambda _: "portable")
    assert_identical(simulated, call_fused(traced(fn, x), x))
