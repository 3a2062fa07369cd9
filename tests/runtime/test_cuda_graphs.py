"""`mode="reduce-overhead"` where a capture can go wrong, and launches in other contexts."""

import functools
import threading

import pytest
import torch
from conformance import assert_identical, call_fused
from processes import run_python

import qfuse
from qfuse import _native
from qfuse._runtime import cuda_graphs as _cuda_graphs

pytestmark = pytest.mark.parametrize("device", ["cuda"], indirect=True)
graphed = functools.partial(torch.compile, backend="qfuse", mode="reduce-overhead", dynamic=False)


def quantize(x):
    return (x * 3).round().cumsum(0) + 1


def waits(x):
    """Without a range, `histc` reads the least and the greatest value."""
    return torch.histc((x * 2).abs(), bins=64) + 1


def replayed(compiled, *args):
    """The result of a call that launches no kernel by itself."""
    compiled(*args), compiled(*args)
    before = _native.kernels_run()
    result = compiled(*args)
    assert _native.kernels_run() == before
    return result


def why_uncaptured(fn, *args):
    report = qfuse.explain(fn, *args, mode="reduce-overhead")
    assert report.kernels
    return [each.reason for each in report.fallbacks if each.op == "CUDA graph"]


def test_a_capture_that_fails_leaves_all_usable(device):
    x, compiled = torch.randn(32, 32, device=device), graphed(waits)
    stream, state = torch.cuda.current_stream(), torch.cuda.get_rng_state()
    drawn = torch.rand(8, device=device)
    torch.cuda.set_rng_state(state)
    assert_identical([call_fused(compiled, x) for _ in range(4)], [waits(x)] * 4)
    assert torch.cuda.current_stream() == stream
    assert_identical(torch.rand(8, device=device), drawn)

    # While the allocator believes that a capture is under way, it frees nothing.
    block = torch.empty(2**28, dtype=torch.uint8, device=device)
    block.record_stream(torch.cuda.Stream())
    reserved = torch.cuda.memory_reserved()
    del block
    torch.cuda.empty_cache()
    assert torch.cuda.memory_reserved() <= reserved - 2**28
    assert_identical(torch.ones(8).pin_memory().to(device), torch.ones(8, device=device))
    assert_identical(replayed(graphed(quantize), x), quantize(x))


def test_an_error_that_leaves_the_capture_valid(device, monkeypatch):
    def out_of_memory(work, device):
        return captured(lambda: (work(), torch.empty(2**42, device=device)), device)

    captured, x = _cuda_graphs.captured, torch.randn(32, 32, device=device)
    with monkeypatch.context() as patch:
        patch.setattr(_cuda_graphs, "captured", out_of_memory)
        compiled = graphed(quantize)
        assert_identical([call_fused(compiled, x) for _ in range(3)], [quantize(x)] * 3)
    assert_identical(replayed(graphed(lambda x: quantize(x) * 2), x), quantize(x) * 2)


def test_explain_says_why_a_graph_is_not_captured(device):
    x = torch.randn(32, 32, device=device)
    assert why_uncaptured(quantize, x) == []
    assert ["its capture failed" in reason for reason in why_uncaptured(waits, x)] == [True]
    (reason,) = why_uncaptured(lambda x: (x * 2).cpu() + 1, x)
    assert reason.endswith("it uses several devices")


def test_threads_capture_at_once(device):
    def chain(x):
        for _ in range(30):
            x = (x + 1).cumsum(0) * 1e-3
        return x

    x, start, results = torch.ones(64, device=device), threading.Barrier(2), {}
    functions = [graphed(lambda x: chain(x)), graphed(lambda x: chain(x) * 2)]
    expected = [call_fused(compiled, x) for compiled in functions]

    def work(n):
        start.wait()
        results[n] = functions[n](x)

    threads = [threading.Thread(target=work, args=(n,)) for n in range(2)]
    for step in (threading.Thread.start, threading.Thread.join):
        for thread in threads:
            step(thread)
    assert_identical([results[0], results[1]], expected)
    assert_identical([replayed(compiled, x) for compiled in functions], expected)


def test_each_gpu_replays_its_own_work(device):
    if torch.cuda.device_count() < 2:
        pytest.skip("it takes two GPUs")
    compiled = graphed(quantize)
    for gpu in (0, 1):
        x = torch.randn(32, 32, device=gpu)
        replayed(compiled, x)
        assert_identical(replayed(compiled, x.normal_()), quantize(x))


def test_a_replay_keeps_aliases_and_copy_on_write(device):
    def fn(x, total):
        total.add_(1)
        y = x * 2
        return y, y.view(-1)

    compiled, x, total = (
        graphed(fn),
        torch.randn(4, 4, device=device),
        torch.zeros(4, device=device),
    )
    lazy = torch._lazy_clone(x)
    y, flat = replayed(compiled, lazy, total)
    before = y._version
    flat.add_(1)
    assert y._version == before + 1 and torch._C._is_cow_tensor(lazy)
    earlier = torch._lazy_clone(total)
    compiled(lazy, total)
    assert (earlier.tolist(), total.tolist()) == ([3] * 4, [4] * 4)


def test_kernels_are_ordered_with_pytorchs_in_a_green_context(device):
    printed = run_python("""
        import sys, torch, qfuse
        from conformance import call_fused
        from torch.cuda.green_contexts import GreenContext

        fused, x = qfuse.jit(lambda x: (x * 3).round()), torch.zeros(2**20, device="cuda")
        fused(x), call_fused(fused, x), torch.cuda.synchronize()
        try:
            context = GreenContext.create(num_sms=16, device_id=0)
        except RuntimeError as error:
            if not any(word in str(error).lower() for word in ("support", "driver")):
                raise
            sys.exit(print("unsupported"))

        def check():
            for n in range(1, 5):
                torch.cuda._sleep(50_000_000)
                assert (call_fused(fused, x.fill_(n)) == 3 * n).all()

        context.set_context()
        check()
        context.pop_context()
        torch.cuda.synchronize()
        with torch.cuda.stream(context.Stream()):
            check()
    """)
    if printed == "unsupported\n":
        pytest.skip("this PyTorch or this driver has no green contexts")
