"""A call that fails leaves its inputs as eager would, or untouched, and never writes twice."""

import contextlib

import pytest
import torch
from conformance import assert_identical, call_fused
from processes import run_python
from routes import ROUTES, by_both_routes

from qfuse import _native
from qfuse._runtime.observer import Observer
from qfuse._torch.copies import copied

pytestmark = pytest.mark.usefixtures("fuse_at_any_size")


def scatters(count, cache, rows, at):
    count.add_(1)
    cache[at] = rows * 2


def looks_up(count, cache, rows, at):
    count.add_(1)
    rows.add_(cache[at])


def looks_up_after_a_product(count, cache, rows, at):
    count.add_(1)
    return cache.index_select(0, at) * (count @ count.T).amax()


def divides(count, cache, rows, at):
    count.mul_(3)
    return 7 // (at - 1000)


def asks_pytorch(count, cache, rows, at):
    count.add_(1)
    return torch.nn.functional.one_hot(at, 32).cumsum(0) + count.amax()


def operands(device="cpu"):
    count, cache, rows = (torch.randn(n, 64, device=device) for n in (16, 32, 4))
    return count, cache, rows, torch.tensor([3, 9, 1, 20], device=device)


# A GPU's failed check ends the process's use of it, in eager too.
@by_both_routes
@pytest.mark.parametrize("target", ["avx512", "avx2", "portable"], indirect=True)
@pytest.mark.parametrize(
    "fn", [scatters, looks_up, looks_up_after_a_product, divides, asks_pytorch]
)
def test_a_bad_value(fn, route, target):
    compiled, args = ROUTES[route](fn), operands()
    compiled(*copied(args))
    bad = (*args[:3], torch.tensor([3, 9, 1000, 20]))
    ours, theirs = copied(bad), copied(bad)
    for each, inputs in ((fn, theirs), (compiled, ours)):
        with pytest.raises((IndexError, RuntimeError)):
            each(*inputs)
    is_untouched = all(map(torch.equal, ours, bad))
    assert is_untouched or all(map(torch.equal, ours, theirs))
    ours, theirs = copied(args), copied(args)
    assert_identical((compiled(*ours), ours), (fn(*theirs), theirs))


def test_an_op_of_pytorchs_that_refuses_a_float():
    def fn(x, y):
        x.mul_(2), y.add_(1)
        try:
            return torch.nn.functional.binary_cross_entropy(x, y / 9)
        except RuntimeError:
            return x.sum()

    jitted, args = ROUTES["jit"](fn), (torch.rand(64, 64) / 2, torch.rand(64, 64))
    jitted(*copied(args))
    call_fused(jitted, *args)
    ours, theirs = copied(args), copied(args)
    assert_identical((jitted(*ours), ours), (fn(*theirs), theirs))


@contextlib.contextmanager
def planted(hook):
    if not hasattr(_native, hook):
        pytest.skip("this build has no test hooks")
    getattr(_native, hook)(True)
    try:
        yield
    finally:
        getattr(_native, hook)(False)


@by_both_routes
def test_a_fault_after_a_write_is_raised_and_nothing_runs_again(route, device, monkeypatch):
    monkeypatch.delenv("QFUSE_STRICT")
    compiled, x = ROUTES[route](lambda x: x.add_(1).mul_(2)), torch.zeros(64, 64, device=device)
    for _ in range(2):
        compiled(x.clone())
    with planted("plant_late_panic"), pytest.raises(RuntimeError, match="planted"):
        compiled(x)
    assert (x == 2).all()
    call_fused(compiled, x)
    assert (x == 6).all()


@by_both_routes
def test_a_fault_before_a_write_runs_it_once_in_pytorch(route, device, monkeypatch):
    monkeypatch.delenv("QFUSE_STRICT")
    compiled = ROUTES[route](lambda x: x.add_(1).mul_(3))
    x = torch.zeros(61, 33 + len(route), device=device)
    with planted("plant_panic"), pytest.warns(Warning, match="planted"):
        for _ in range(3):
            compiled(x)
    assert (x == 39).all()


@by_both_routes
def test_no_memory_for_a_result(route, device):
    def fn(count, a, b):
        count.add_(1)
        return (a * b).round()

    count, a = torch.zeros(64, 64, device=device), torch.randn(1, 1, device=device)
    side = 2**20 if device == "cuda" else 2**26
    with pytest.raises(RuntimeError, match=r"allocate|out of memory"):
        ROUTES[route](fn)(count, a.expand(side, 1), a.expand(1, side))
    assert (count == 0).all() or (count == 1).all()


@by_both_routes
def test_a_write_needs_no_memory_and_survives_a_result_that_gets_none(route):
    printed = run_python(f"""
        import resource, torch
        from routes import ROUTES
        torch.set_num_threads(1)
        step = ROUTES["{route}"](lambda x: (x.add_(1), None)[1])
        both = ROUTES["{route}"](lambda x: x.add_(1) * 2)
        x = torch.zeros(4096, 4096)
        step(x), step(x)
        kept = [both(x), both(x)]
        used = int(open("/proc/self/statm").read().split()[0]) * resource.getpagesize()
        unlimited = resource.getrlimit(resource.RLIMIT_AS)
        resource.setrlimit(resource.RLIMIT_AS, (used + 2**24, unlimited[1]))
        step(x)
        try:
            while len(kept) < 9:
                kept.append(both(x))
        except RuntimeError as error:
            print("allocate" in str(error))
        resource.setrlimit(resource.RLIMIT_AS, unlimited)
        print([each - len(kept) - 3 for each in x.unique().tolist()] in ([0], [1]))
    """)
    assert printed.split() == ["True", "True"]


@by_both_routes
@pytest.mark.parametrize("device", ["cuda"], indirect=True)
def test_repeated_indices_when_pytorch_is_told_to_be_deterministic(route, device):
    *args, at = operands(device)
    compiled, ours, theirs = ROUTES[route](scatters), copied(args), copied(args)
    torch.use_deterministic_algorithms(True)
    try:
        compiled(*copied(args), at)
        with Observer() as observer:
            compiled(*ours, at % 2)
        scatters(*theirs, at % 2)
    finally:
        torch.use_deterministic_algorithms(False)
    assert_identical(ours, theirs)
    assert any("deterministic" in each.reason for each in observer.fallbacks)
