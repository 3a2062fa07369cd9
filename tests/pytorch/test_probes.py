"""On a PyTorch whose arithmetic the probes don't recognise, the affected ops fall back."""

import pytest
import torch
from conformance import around_every_tie, assert_identical
from direct import Tally, traced
from torch.utils._python_dispatch import TorchDispatchMode

from qfuse._torch import dialect as _dialect
from qfuse._torch import probes as _probes

aten = torch.ops.aten
CPU = torch.device("cpu")


def to(dtype):
    return lambda x: x.to(dtype)


def _truncating(dtype, source=torch.float32):
    def cast(x, **kwargs):
        applies = (x.dtype, kwargs.get("dtype")) == (source, dtype)
        return aten._to_copy.default(x * 0.9 if applies else x, **kwargs)

    return aten._to_copy.default, cast


# For each probe: an op that a strange release computes otherwise, and a function that needs it.
STRANGE = {
    "e4m3_saturates": (*_truncating(torch.float8_e4m3fn), to(torch.float8_e4m3fn)),
    "e8m0_rounds_subnormals_up": (*_truncating(torch.float8_e8m0fnu), to(torch.float8_e8m0fnu)),
    "other_casts_are_standard": (*_truncating(torch.float8_e5m2), to(torch.float8_e5m2)),
    "f64_rounds_once": (
        *_truncating(torch.bfloat16, torch.float64),
        lambda x: x.double().bfloat16(),
    ),
    "f64_to_f16_rounds_once": (
        *_truncating(torch.float16, torch.float64),
        lambda x: x.double().half(),
    ),
    "clamp_tie": (aten.clamp.default, lambda x, *_: x.nan_to_num(), lambda x: x.clamp(-1, 1)),
    "extreme_tie": (aten.maximum.default, torch.fmax, lambda x: torch.maximum(x, -x - 1)),
    "division": (aten.div.Tensor, lambda x, by: x * (1 / by), lambda x: x / 3),
    "add_contracts": (aten.add.Tensor, lambda x, *_, **__: x, lambda x: x.add(x.abs(), alpha=0.3)),
    "lerp_contracts": (aten.lerp.Tensor, lambda x, *_: x, lambda x: x.lerp(x.abs(), 0.3)),
}


class Release(TorchDispatchMode):
    def __init__(self, op, instead):
        super().__init__()
        self.op, self.instead = op, instead

    def __torch_dispatch__(self, op, _types, args=(), kwargs=None):
        return (self.instead if op is self.op else op)(*args, **kwargs or {})


@pytest.fixture(autouse=True)
def _probe_afresh():
    _dialect.probe.cache_clear()
    yield
    _dialect.probe.cache_clear()


@pytest.mark.filterwarnings("error")
def test_this_release_is_recognised(device):
    assert None not in _dialect.probe(torch.device(device)).values()


@pytest.mark.parametrize("name", STRANGE)
def test_what_is_not_recognised_falls_back_with_a_warning(name, monkeypatch):
    op, instead, needs_it = STRANGE[name]
    probe = getattr(_probes, name)
    with Release(op, instead):
        assert probe(CPU) is None

    def on_that_release(device):
        with Release(op, instead):
            return probe(device)

    on_that_release.__name__ = name
    probes = {on_that_release if p is probe else p: what for p, what in _probes.PROBES.items()}
    monkeypatch.setattr(_dialect, "PROBES", probes)

    def fn(x):
        return needs_it(x * 2 + 1), x.abs().round()

    x = around_every_tie(torch.float32)
    with pytest.warns(UserWarning, match=f"leaves them to PyTorch: {_probes.PROBES[probe]}$"):
        fused = traced(fn, x)
    with Tally() as tally:
        assert_identical(fused(x), fn(x))
    assert tally.regions
    assert ["doesn't recognise" in each.reason for each in tally.fallbacks] == [True]
