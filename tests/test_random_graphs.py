"""The quick form of `fuzz.py`, and faults planted to show that it finds and shrinks them."""

import fuzz
import pytest
import torch

from qfuse import _calls, _dialect, _fused

BATCHES = 8


@pytest.mark.parametrize("batch", range(BATCHES))
def test_random_graphs(batch, target):
    # A CUDA kernel takes a hundred times as long to compile.
    size = 50 if target == "cuda" else 200
    counts, failures = fuzz.run(range(batch * size, (batch + 1) * size), target)
    assert not failures, "\n\n".join(map(str, failures))
    assert counts["wholly fused"] > size / 2
    assert counts["mutating"] > 0


def first_failure(seeds=range(3000)):
    for seed in seeds:
        if failures := fuzz.run([seed], "cpu")[1]:
            return failures[0]
    pytest.fail("the fuzzer missed the fault")


@pytest.mark.parametrize(
    ("op", "lowered_as"),
    [("aten.round", "aten.floor"), ("aten.le", "aten.lt"), ("aten.remainder", "aten.fmod")],
)
def test_it_finds_an_op_that_is_lowered_as_its_neighbour(op, lowered_as, monkeypatch):
    def describe(*args):
        return [(lowered_as if name == op else name, rest) for name, rest in _calls.describe(*args)]

    monkeypatch.setattr(_fused, "describe", describe)
    assert [name.rstrip("_") for name in first_failure().ops] == [op]


@pytest.mark.parametrize(
    ("answer", "ops"), [("e4m3_saturates", "_to_copy"), ("clamp_tie", "clamp relu")]
)
def test_it_finds_a_wrong_dialect(answer, ops, monkeypatch):
    answers = _dialect.probe(torch.device("cpu"))
    wrong = "second" if answer == "clamp_tie" else not answers[answer]
    monkeypatch.setitem(answers, answer, wrong)
    (op,) = first_failure().ops
    assert op.removeprefix("aten.").rstrip("_") in ops.split()
