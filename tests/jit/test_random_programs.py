"""`jit` against eager, on programs that read and change Python's state."""

import os
import random
import sys
import types
from unittest import mock

import pytest
import torch
from conformance import assert_identical
from random_programs import PLACES, program

import qfuse
from qfuse._jit import cache_of, state

pytestmark = pytest.mark.filterwarnings("ignore:qfuse.jit runs")


def history(source, wrap, seed):
    """All that some calls give, with changes between them. Also gives the function."""
    r, module = random.Random(seed), types.ModuleType("program")
    module.SIDE = wrap.__name__
    with mock.patch.dict(os.environ), mock.patch.dict(sys.modules, program=module):
        exec(source, vars(module))
        fn, seen = wrap(module.fn), []
        for step in range(14):
            seen.append(fn(torch.arange(4.0) * (step + 0.3), module.arg))
            if r.random() < 0.4:
                seen.append(module.state())
            if step > 1 and r.random() < 0.4:
                r.choice(module.changes)(r.randrange(6))
            if r.random() < 0.2:
                module.arg = module.copy.copy(module.arg)
        return [*seen, module.state()], fn


def eager(fn):
    return fn


def compare(seed, places=None):
    """Asserts that `jit` gives eager's history, and says whether it replayed any call."""
    source = program(seed, places)
    actual, jitted = history(source, qfuse.jit, seed)
    try:
        assert_identical(actual, history(source, eager, seed)[0])
    except AssertionError as error:
        raise AssertionError(f"seed {seed}: {source.partition('arg = Argument()')[2]}") from error
    return cache_of(jitted).traces.hits > 0


@pytest.mark.parametrize("place", range(len(PLACES)))
def test_each_place(place, long):
    for seed in range(40 if long else 3):
        compare(100 * place + seed, [PLACES[place]])


def test_several_places_at_once(long):
    count = 3000 if long else 100
    assert sum(map(compare, range(count))) > count / 2


def test_it_finds_a_guard_that_is_missing(monkeypatch):
    monkeypatch.setattr(state.State, "mention", lambda *_: None)
    with pytest.raises(AssertionError, match="seed"):
        for seed in range(100):
            compare(seed)
