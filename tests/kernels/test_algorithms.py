"""Searches and norms are one pass with eager's bits, however they are spelled."""

import pytest
import torch
from conformance import assert_identical, bytes_read, call_fused
from cuda_without_gpu import regions_of
from followed import threads
from routes import ROUTES, by_both_routes

import qfuse
from benchmarks.algorithms import ALGORITHMS
from qfuse._runtime import trials
from qfuse._tools.verify.hard import hardened


def reads_once(report, *args, passes=1):
    return not report.fallbacks and bytes_read(report) <= 1.2 * passes * sum(x.nbytes for x in args)


@pytest.mark.parametrize("name", ALGORITHMS)
def test_algorithms_on_every_target(name, target):
    workload = ALGORITHMS[name]
    fused, (x, *rest) = qfuse.jit(workload.fn), workload.inputs(24, 1024, target)
    for given in (x, *(hardened(x, kind) for kind in ("ties", "subnormals"))):
        assert_identical(call_fused(fused, given, *rest), workload.fn(given, *rest))
    assert reads_once(qfuse.explain(fused, x, *rest), x, *rest, passes=workload.passes)


@pytest.mark.parametrize("name", [name for name in ALGORITHMS if name != "fp4_scale_sweep"])
def test_algorithms_through_dynamo(name, device):
    workload = ALGORITHMS[name]
    fused, args = ROUTES["compile"](workload.fn), workload.inputs(128, 1024, device)
    assert_identical(call_fused(fused, *args), workload.fn(*args))
    assert reads_once(qfuse.explain(fused, *args), *args, passes=workload.passes)


def error_of(groups, scale):
    return ((groups / scale).round().clamp(-8, 7) * scale - groups).square().sum(-1, keepdim=True)


def in_a_loop(w, steps=12, shrink=0.003):
    peak = w.abs().amax(-1, keepdim=True)
    best, least = peak.clone(), torch.full_like(peak, torch.inf)
    for step in range(steps):
        scale = peak * (1 - step * shrink) / 7
        error = error_of(w, scale)
        best, least = torch.where(error < least, scale, best), torch.minimum(error, least)
    return best


def along_an_axis(w):
    shares = torch.linspace(0.7, 1, 12, device=w.device)
    scales = w.abs().amax(-1, keepdim=True) * shares / 7
    errors = error_of(w[:, None], scales[..., None])[..., 0]
    best = errors.argmin(1, keepdim=True)
    scale = scales.gather(1, best)
    return best, scale, (w / scale).round().clamp(-8, 7).to(torch.int8)


def stacked(w):
    peak = w.abs().amax(-1, keepdim=True)
    scales = [peak * (1 - step / 40) / 7 for step in range(12)]
    errors = torch.stack([error_of(w, scale) for scale in scales])
    return torch.stack(scales).gather(0, errors.argmin(0, keepdim=True))[0]


def by_masks(w):
    peak = w.abs().amax(-1)
    best, least, codes = peak.clone(), torch.full_like(peak, torch.inf), torch.zeros_like(w)
    for step in range(12):
        scale = peak * (1 - step / 40) / 7
        error = error_of(w, scale[:, None])[:, 0]
        better = error < least
        least[better], best[better] = error[better], scale[better]
        codes[better] = (w / scale[:, None]).round()[better]
    return best, codes


@by_both_routes
@pytest.mark.parametrize("search", [in_a_loop, along_an_axis, stacked, by_masks])
def test_a_search_reads_its_input_once(search, route, device):
    if search is by_masks and route == "compile":
        pytest.skip("Dynamo breaks its graph at a mask")
    fused = ROUTES[route](search)
    for _ in range(3):
        w = torch.randn(300, 128, device=device)
        assert_identical(call_fused(fused, w), search(w))
    assert reads_once(qfuse.explain(fused, w), w)


@pytest.mark.parametrize("count", [0, 1, 5])
def test_a_masked_assignment_is_recorded_once_for_any_count(count):
    def keep(best, value, mask):
        best = best + 0
        best[mask] = value[mask]
        return best

    fused, (best, value) = qfuse.jit(keep), torch.randn(2, 9, 4)
    for each in (count, 0, 1, 9):
        mask = torch.arange(9) < each
        assert_identical(call_fused(fused, best, value, mask), keep(best, value, mask))
    assert not qfuse.explain(fused, best, value, mask).fallbacks


@pytest.mark.filterwarnings("ignore:qfuse")
@pytest.mark.parametrize("use", [len, torch.Tensor.sum, lambda picked: picked])
def test_picked_elements_that_are_also_used_keep_their_count(use):
    def keep(best, value, mask):
        best, picked = best + 0, value[mask]
        best[mask] = picked
        return best, use(picked)

    fused, (best, value) = qfuse.jit(keep), torch.randn(2, 9)
    for count in (3, 5, 3):
        mask = torch.arange(9) < count
        assert_identical(fused(best, value, mask), keep(best, value, mask))


def test_code_does_not_grow_with_the_steps(target):
    w = torch.randn(64, 128, device=target)
    short, long = (qfuse.explain(qfuse.jit(in_a_loop), w, steps).kernels for steps in (10, 80))
    assert len(short) == len(long) == 1
    assert len(long[0].code.splitlines()) <= len(short[0].code.splitlines())


def test_steps_share_the_table_of_a_16_bit_function(device):
    def fn(w):
        for step in range(12):
            w = w - (w * (1 + step / 8)).abs().pow(0.7).mean(1, keepdim=True)
        return w

    fused, w = qfuse.jit(fn), torch.randn(64, 128, device=device).bfloat16()
    assert_identical(call_fused(fused, w), fn(w))
    (kernel,) = qfuse.explain(fused, w).kernels
    assert kernel.bytes_read <= w.nbytes + 2**17


def test_searches_that_differ_in_constants_share_a_gpus_code():
    def search(shrink):
        return lambda w: in_a_loop(w, 12, shrink)

    w = torch.randn(64, 128)
    first, second = (regions_of(search(shrink), w).compile_for(90) for shrink in (0.0171, 0.0213))
    assert first == second and "trip" in first[0]


@by_both_routes
def test_an_order_that_eager_does_not_have_stays_in_pytorch(route, device, monkeypatch):
    """The trials meet an eager that adds from the other end. No other test has this width."""
    eager = trials.Trial.eager

    def backwards(self, op, calls):
        return eager(self, lambda x, *rest: op(x.flip(1), *rest), calls)

    def fn(x):
        return x / (x * 2).sum(1, keepdim=True)

    monkeypatch.setattr(trials.Trial, "eager", backwards)
    fused, x = ROUTES[route](fn), torch.randn(50, 1777, device=device)
    assert_identical(call_fused(fused, x), fn(x))
    (fallback,) = qfuse.explain(fused, x).fallbacks
    assert fallback.op == "aten.sum" and "other bits" in fallback.reason


def test_a_trial_that_could_not_run_is_held_at_the_next_call(device, monkeypatch):
    def fn(x):
        return (x * 2).sum(1)

    def without_memory(*_):
        raise torch.OutOfMemoryError("out of memory")

    fused = torch.compile(fn, backend="qfuse", dynamic=True)
    first, second = (torch.randn(9, width, device=device) for width in (100, 1783))
    call_fused(fused, first)
    with monkeypatch.context() as patch:
        patch.setattr(trials, "_pool", without_memory)
        assert_identical(fused(second), fn(second))
    assert_identical(call_fused(fused, second), fn(second))


@by_both_routes
def test_a_plan_follows_the_number_of_threads(route):
    fn, x = ALGORITHMS["ternary"].fn, torch.randn(700, 1000).exp()
    fused = ROUTES[route](fn)
    for count in (1, 2, 3, 5, 2, 1):
        with threads(count):
            assert_identical(call_fused(fused, x), fn(x))
            assert_identical(call_fused(fused, x), fn(x))


@by_both_routes
def test_a_plan_follows_where_its_input_starts(route, device):
    def fn(x):
        return x.sum(1) * 2

    fused, memory = ROUTES[route](fn), torch.randn(40 * 512 + 8, dtype=torch.float64, device=device)
    for start in (0, 2, 1, 3, 0):
        x = memory[start : start + 40 * 512].view(40, 512)
        assert_identical(call_fused(fused, x), fn(x))


@by_both_routes
def test_a_plan_follows_whether_onednn_is_used(route):
    def fn(x):
        return torch.nn.functional.gelu(x * 2) + 1

    fused, x = ROUTES[route](fn), torch.randn(64, 256)
    for enabled in (False, True, True, False):
        with torch.backends.mkldnn.flags(enabled=enabled, allow_tf32=None):
            assert_identical(fused(x), fn(x))


@by_both_routes
@pytest.mark.parametrize("view", [lambda x: x[:, :300], lambda x: x.view(-1)[1:-319].view(-1, 320)])
def test_a_sum_of_an_input_that_was_written_has_its_layout(view, route, device):
    def fn(x):
        x.mul_(1.1)
        first = x.sum(), x.sum(1)
        return first, x.sum(1) + (x * 2).cumsum(1)[:, 0]

    x = torch.randn(40, 320, device=device)
    assert_identical(ROUTES[route](fn)(view(x.clone())), fn(view(x.clone())))


@pytest.mark.parametrize("rows", [1, 2, 3, 9])
def test_a_library_function_of_a_few_rows_sums(rows, target):
    def fn(x):
        size = x.norm(p=1, dim=1)
        return size.sqrt(), size.log(), size.exp2(), size**0.3, x.double().var(1).log1p()

    x = torch.randn(rows, 100, device=target)
    assert_identical(call_fused(qfuse.jit(fn), x), fn(x))


def test_a_search_may_have_an_infinite_candidate(target):
    def fn(x):
        return torch.stack([x.clamp(max=c).sum(1) for c in (0.1, 0.2, 0.4, 0.8, torch.inf)])

    x = torch.randn(40, 64, device=target)
    assert_identical(call_fused(qfuse.jit(fn), x), fn(x))


@by_both_routes
def test_the_sums_in_gradients_are_fused(route, device):
    def fn(w, step, shift):
        return (w / step + shift).clamp(-8, 7) * step

    shapes = (200, 300), (200, 1), (300,)
    args = [torch.randn(shape, device=device, requires_grad=True) for shape in shapes]
    fused, tangent = ROUTES[route](fn), torch.randn(200, 300, device=device)
    expected = torch.autograd.grad(fn(*args), args, tangent)
    for _ in range(2):
        assert_identical(torch.autograd.grad(fused(*args), args, tangent), expected)
    loss = fused(*args)
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU]) as profile:
        torch.autograd.grad(loss, args, tangent)
    assert "aten::sum" not in {event.name for event in profile.events()}
