"""Runs a function by both routes, `torch.compile` and `qfuse.jit`, and compares it with eager."""

import functools

import pytest
import torch
from conformance import assert_identical, call_fused

import qfuse
from qfuse._runtime.observer import Observer
from qfuse._tools.verify.hard import KINDS, hardened
from qfuse._torch.copies import copied

DTYPES = [torch.float32, torch.bfloat16, torch.float16]
FINITE = [kind for kind in KINDS if kind not in ("infinities", "nan")]
ROUTES = {
    "compile": functools.partial(torch.compile, backend="qfuse", dynamic=False),
    "jit": qfuse.jit,
}
by_both_routes = pytest.mark.parametrize("route", ROUTES)


def operands(device, dtype=torch.float32, shape=(67, 131), axis=0):
    """Data, and a scale and a zero point for each index of the axis."""
    scale = torch.rand(shape[axis], device=device) + 0.05
    scale[::3] = 0.5
    zero = torch.randint(0, 16, (shape[axis],), dtype=torch.int32, device=device)
    return (torch.randn(shape, device=device) * 4).to(dtype), scale, zero


def routes(fn, *args, mode="default", dynamic=False):
    """`fn` by each route. `jit` has made its recording, so that its next call is fused."""
    torch._dynamo.reset()
    recorded = qfuse.jit(fn, mode=mode)
    recorded(*copied(args))
    return torch.compile(fn, backend="qfuse", mode=mode, dynamic=dynamic, fullgraph=True), recorded


def fallbacks_of(compiled, fn, *args):
    """Checks a call's results and what it writes, and gives the ops that ran in PyTorch."""
    ours, theirs = copied(args), copied(args)
    with Observer() as observed:
        actual = call_fused(compiled, *ours)
    assert_identical((actual, ours), (fn(*theirs), theirs))
    return observed.fallbacks


def observed(route, fn, *args):
    """Checks a call's results, arguments, version counters and generator, and gives its report."""
    compiled = ROUTES[route](fn)
    compiled(*copied(args))
    ours, theirs, device = copied(args), copied(args), args[0].device
    torch.manual_seed(1)
    with Observer() as observer:
        actual = call_fused(compiled, *ours), torch.rand(4, device=device)
    torch.manual_seed(1)
    assert_identical((actual, ours), ((fn(*theirs), torch.rand(4, device=device)), theirs))
    assert [x._version for x in ours] == [x._version for x in theirs]
    return observer.report()


def check_hard(fn, x, *rest, kinds=KINDS):
    """`fn` fuses whole by both routes, and is eager's with each kind of hard value in `x`."""
    inputs = [x]
    if x.dtype in DTYPES:
        inputs += [torch.empty_like(x).copy_(hardened(x, kind)) for kind in kinds]
    for compiled in routes(fn, x, *rest):
        for hard in inputs:
            fallbacks = fallbacks_of(compiled, fn, hard, *rest)
            assert not fallbacks, fallbacks
