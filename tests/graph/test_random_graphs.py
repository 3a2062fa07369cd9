"""The quick form of `fuzz.py`, and faults planted to show that it finds and shrinks them."""

import pytest
import torch

import fuzz
from qfuse import _native
from qfuse._graph import typed
from qfuse._torch import dialect as _dialect

BATCHES = 8


@pytest.mark.parametrize("batch", range(BATCHES))
def test_random_graphs(batch, target, long):
    size = 250 if long else 50
    counts, failures = fuzz.run(range(batch * size, (batch + 1) * size), target)
    assert not failures, "\n\n".join(map(str, failures))
    assert counts["wholly fused"] > size / 2
    assert counts["mutating"] > 0


@pytest.mark.parametrize("batch", range(2))
def test_those_that_write_or_draw_through_torch_compile(batch, device, long):
    size = 1000 if long else 100
    seeds = range(10_000 + batch * size, 10_000 + (batch + 1) * size)
    counts, failures = fuzz.run(seeds, device, compiled=size)
    assert not failures, "\n\n".join(map(str, failures))
    assert counts["mutating"] > size / 20


def culprits():
    """The ops of the first graph that fails. Beside the faulty one, only a view may be left."""
    for seed in range(3000):
        if failures := fuzz.run([seed], "cpu")[1]:
            assert len(failures[0].ops) <= 3
            return {op.rstrip("_") for op in failures[0].ops}
    pytest.fail("the fuzzer missed the fault")


@pytest.mark.parametrize(
    ("op", "lowered_as"),
    [("aten.round", "aten.floor"), ("aten.le", "aten.lt"), ("aten.remainder", "aten.fmod")],
)
def test_it_finds_an_op_that_is_lowered_as_its_neighbour(op, lowered_as, monkeypatch):
    def misnamed(traced, run, name, *rest, **traits):
        return real(traced, run, lowered_as if name == op else name, *rest, **traits)

    real = _native.Op
    monkeypatch.setattr(_native, "Op", misnamed)
    monkeypatch.setattr(typed, "_op_of", typed._op_of.__wrapped__)
    assert op in culprits()


@pytest.mark.parametrize(
    ("answer", "ops"), [("e4m3_saturates", "_to_copy"), ("clamp_tie", "clamp relu")]
)
def test_it_finds_a_wrong_dialect(answer, ops, monkeypatch):
    answers = _dialect.probe(torch.device("cpu"))
    wrong = "second" if answer == "clamp_tie" else not answers[answer]
    monkeypatch.setitem(answers, answer, wrong)
    assert {f"aten.{op}" for op in ops.split()} & culprits()
