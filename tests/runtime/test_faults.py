"""Faults of the compiler, the machine and the inputs. Each ends right, or in a clear error."""

import os
import signal
import threading
import warnings

import pytest
import torch
from conformance import assert_identical, call_fused
from direct import traced
from processes import run_python
from routes import ROUTES, by_both_routes

import qfuse
from benchmarks import growth
from benchmarks.workloads import per_token_fp8
from qfuse import _native
from qfuse._runtime.host import Host
from qfuse._runtime.observer import Observer


def quantize(x):
    return per_token_fp8(x.exp())


def _panic_in_rust(_monkeypatch, request):
    if not hasattr(_native, "plant_panic"):
        pytest.skip("this build has no test hooks")
    _native.plant_panic(True)
    request.addfinalizer(lambda: _native.plant_panic(False))


def _fault_in_the_survey(monkeypatch, _request):
    monkeypatch.setattr(Host, "dialect", lambda *_: [][0])


def _fault_halfway_through_the_rewrites(monkeypatch, _request):
    monkeypatch.setattr(Host, "table", lambda *_: {}["halfway"])


FAULTS = [_panic_in_rust, _fault_in_the_survey, _fault_halfway_through_the_rewrites]


@by_both_routes
@pytest.mark.parametrize("plant", FAULTS)
def test_a_fault_in_the_compiler_runs_in_pytorch_with_one_warning(
    plant, route, monkeypatch, capfd, request
):
    plant(monkeypatch, request)
    monkeypatch.delenv("QFUSE_STRICT")
    monkeypatch.delenv("RUST_BACKTRACE", raising=False)
    fused, x = ROUTES[route](quantize), torch.randn(7, 40 + FAULTS.index(plant)).bfloat16()
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        for _ in range(3):
            assert_identical(fused(x), quantize(x))
    (warning,) = (str(each.message) for each in caught if "qfuse" in str(each.message))
    assert "in PyTorch: a fault in the compiler" in warning
    assert "panicked" not in capfd.readouterr().err
    with warnings.catch_warnings(action="ignore"):
        report = qfuse.explain(fused, x)
    assert not report.kernels
    assert all("a fault in the compiler" in each.reason for each in report.fallbacks)
    assert "aten.amax" in {each.op for each in report.fallbacks}


@by_both_routes
@pytest.mark.parametrize("plant", FAULTS)
def test_strictly_a_fault_raises(plant, route, monkeypatch, request):
    plant(monkeypatch, request)
    with pytest.raises(Exception, match=r"a fault in the compiler|out of range|halfway"):
        ROUTES[route](quantize)(torch.randn(7, 50 + FAULTS.index(plant)).bfloat16())


def test_memory_that_cannot_be_made_executable():
    printed = run_python("""
        import ctypes, os, sys, warnings, torch, qfuse
        from benchmarks.workloads import per_token_fp8 as fn
        from conformance import assert_identical
        PR_SET_MDWE, REFUSE_EXEC_GAIN = 65, 1
        if ctypes.CDLL(None).prctl(PR_SET_MDWE, REFUSE_EXEC_GAIN, 0, 0, 0):
            sys.exit(print("unsupported"))
        del os.environ["QFUSE_STRICT"]
        x, fused = torch.randn(9, 64), qfuse.jit(fn)
        with warnings.catch_warnings(record=True, action="always") as caught:
            assert_identical([fused(x), fused(x)], [fn(x)] * 2)
        print(*(each.message for each in caught), sep="\\n")
    """)
    if printed == "unsupported\n" or _native.host_target() == "portable":
        pytest.skip("this system can't refuse executable memory, or needs none")
    (warning,) = printed.splitlines()
    assert "executable" in warning and "QFUSE_CPU=portable" in warning


def test_executable_memory_that_is_refused_only_when_true_divisions_are_first_needed():
    printed = run_python("""
        import ctypes, sys, torch, qfuse
        from conformance import assert_identical, call_fused
        fn = lambda x: x / x.abs().amax(-1, keepdim=True)
        x, fused = torch.randn(9, 64).bfloat16(), qfuse.jit(fn)
        fused(x), fused(x)
        PR_SET_MDWE, REFUSE_EXEC_GAIN = 65, 1
        if ctypes.CDLL(None).prctl(PR_SET_MDWE, REFUSE_EXEC_GAIN, 0, 0, 0):
            sys.exit(print("unsupported"))
        x[3] *= 2.0**-130
        assert_identical(call_fused(fused, x), fn(x))
    """)
    if printed == "unsupported\n":
        pytest.skip("this system can't refuse executable memory")


@by_both_routes
def test_running_out_of_memory_is_pytorchs_error_and_nothing_is_lost(route, device):
    fused = ROUTES[route](lambda a, b: (a * b).round())
    a, b = torch.randn(1, 1, device=device), torch.randn(1, 1, device=device)
    # More than a CPU can address, or than a GPU has but not more than a grid covers.
    side = 2**20 if device == "cuda" else 2**26
    with pytest.raises(RuntimeError, match=r"allocate|out of memory"):
        fused(a.expand(side, 1), b.expand(1, side))
    assert_identical(call_fused(fused, a, b), (a * b).round())


def test_a_process_that_reaches_its_memory_limit():
    printed = run_python("""
        import resource, torch, qfuse
        torch.set_num_threads(1)
        fused = qfuse.jit(lambda x: (x / x.abs().amax(-1, keepdim=True)).round())
        x = torch.ones(4096, 4096)
        fused(x)
        used = int(open("/proc/self/statm").read().split()[0]) * resource.getpagesize()
        unlimited = resource.getrlimit(resource.RLIMIT_AS)
        resource.setrlimit(resource.RLIMIT_AS, (used + 2**24, unlimited[1]))
        try:
            kept = [fused(x) for _ in range(4)]
        except RuntimeError as error:
            print("allocate" in str(error))
        resource.setrlimit(resource.RLIMIT_AS, unlimited)
        print(torch.equal(fused(x), x))
    """)
    assert printed.split() == ["True", "True"]


@pytest.fixture
def ctrl_c():
    """A shell starts a job in the background with the signal ignored."""
    before = signal.signal(signal.SIGINT, signal.default_int_handler)
    yield signal.SIGINT
    signal.signal(signal.SIGINT, before)


def test_ctrl_c_during_a_long_call_interrupts_and_the_next_call_is_right(ctrl_c):
    def fn(x):
        return (x * 3).round().amax(-1)

    row = torch.randn(2**14)
    x, fused = row.expand(64, -1).contiguous(), traced(fn, row[None])
    large, launches = torch.randn(2**11, 2**14), _native.kernels_run()

    def interrupt():
        while _native.kernels_run() == launches:
            pass
        os.kill(os.getpid(), ctrl_c)

    thread = threading.Thread(target=interrupt)
    with pytest.raises(KeyboardInterrupt):
        thread.start()
        for _ in range(1000):
            fused(large)
    thread.join()
    assert_identical(call_fused(fused, x), fn(x))


def test_ctrl_c_during_compilation_is_no_fault(ctrl_c, monkeypatch):
    monkeypatch.delenv("QFUSE_STRICT")
    fused, x = qfuse.jit(quantize), torch.randn(7, 33).bfloat16()
    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(Host, "dialect", lambda *_: signal.raise_signal(ctrl_c))
        fused(x)
    assert_identical([fused(x), call_fused(fused, x)], [quantize(x)] * 2)


@by_both_routes
def test_inputs_that_alias_or_overlap(route, target):
    def fn(a, b):
        return (a / b.abs().amax(-1, keepdim=True)).round() + b

    base = torch.randn(40, 64, device=target)
    windows = base.as_strided((39, 64), (5, 1))
    for a, b in ((base, base), (base[1:], base[:-1]), (windows, base[1:]), (windows, windows)):
        fused = ROUTES[route](fn)
        fused(a, b)
        assert_identical(call_fused(fused, a, b), fn(a, b))


@pytest.mark.filterwarnings("ignore:qfuse.jit runs")
@by_both_routes
def test_a_write_to_an_input_that_another_aliases(route, device):
    def fn(a, b):
        a.mul_(3).round_()
        return b * 2 + a

    fused, base = ROUTES[route](fn), torch.randn(41, 64, device=device)
    for split in (lambda x: (x, x), lambda x: (x[1:], x[:-1]), lambda x: (x[:20], x[21:])):
        for _ in range(2):
            ours, eagers = base.clone(), base.clone()
            assert_identical((fused(*split(ours)), ours), (fn(*split(eagers)), eagers))


@pytest.mark.parametrize("context", [torch.enable_grad, torch.inference_mode])
@pytest.mark.parametrize("first", [(0, 20), (0, 1)])
def test_an_overlap_other_than_the_one_that_was_traced(first, context, device):
    def fn(a, b):
        a.mul_(2)
        return a + b

    fused = ROUTES["compile"](fn)
    with context():
        for starts in (first, (0, 2), (3, 0), (0, 20)):
            ours, eagers = (torch.arange(40.0, device=device) for _ in range(2))
            results = [f(*(x[n : n + 9] for n in starts)) for f, x in ((fused, ours), (fn, eagers))]
            assert_identical((results[0], ours), (results[1], eagers))
        with Observer() as seen:
            fused(ours[:9], ours[2:11])
        assert ["shares memory" in each.reason for each in seen.fallbacks] == [True]
        call_fused(fused, ours[:9], ours[20:29])


def test_after_a_write_an_input_still_has_its_gaps():
    def fn(x):
        return torch.nn.functional.gelu(x.round_()) * 2, x[:, :1] + 1

    fused, base = qfuse.jit(fn), torch.randn(17, 2, 512).bfloat16() * 3
    fused(base.clone()[..., ::2])
    assert_identical(call_fused(fused, base.clone()[..., ::2]), fn(base.clone()[..., ::2]))


@by_both_routes
def test_a_write_to_an_input_that_overlaps_itself_is_refused(route):
    with pytest.raises(RuntimeError, match="more than one element of the written-to tensor"):
        ROUTES[route](lambda x: x.mul_(3).round_())(torch.randn(1, 8).expand(4, 8))


@pytest.mark.parametrize("strides", [(1, 1), (2, 1), (3, 2)])
def test_a_copy_to_overlapping_windows_is_left_to_pytorch(strides):
    def fn(windows, x):
        return torch.ops.aten.copy(windows, x * 3) + 1

    x = torch.randn(6, 4)
    windows = torch.zeros(32).as_strided(x.shape, strides)
    # The second is traced on a tensor that doesn't overlap itself.
    for fused in (traced(fn, windows, x), traced(fn, x.clone(), x)):
        with Observer() as seen:
            assert_identical(fused(windows, x), fn(windows, x))
        assert any("overlap" in each.reason for each in seen.fallbacks)


def test_a_library_op_that_only_reads_overlapping_windows_is_fused(device):
    def fn(x):
        return torch.fake_quantize_per_tensor_affine(x, 0.1, 0, -8, 7)

    windows, fused = torch.randn(64, device=device).unfold(0, 16, 4), ROUTES["compile"](fn)
    with Observer() as seen:
        assert_identical(call_fused(fused, windows), fn(windows))
    assert not seen.fallbacks


@pytest.mark.parametrize("bad", [16, -17, 2**32 + 1, -(2**63)])
def test_an_index_out_of_range_after_good_calls(bad):
    fused, table = qfuse.jit(lambda table, codes: table[codes] * 2), torch.randn(16)
    codes = torch.randint(16, (300, 300))
    assert_identical([fused(table, codes), call_fused(fused, table, codes)], [table[codes] * 2] * 2)
    codes[211, 7] = bad
    with pytest.raises(IndexError, match="out of bounds"):
        fused(table, codes)


@pytest.mark.parametrize("device", ["cuda"], indirect=True)
def test_an_index_out_of_range_is_a_device_assertion(device):
    """The assertion ends the CUDA context, so it gets a process of its own."""
    script = """
        import torch, qfuse
        from conformance import call_fused
        fused = torch.compile(lambda table, codes: table[codes] * 2, backend="qfuse")
        table, codes = torch.randn(16).cuda(), torch.randint(16, (300, 300)).cuda()
        call_fused(fused, table, codes).cpu()
        codes[211, 7] = 16
        try:
            call_fused(fused, table, codes).cpu()
        except RuntimeError as error:
            print(error)
    """
    assert "device-side assert" in run_python(script)


@pytest.mark.parametrize("device", ["cuda"], indirect=True)
@pytest.mark.parametrize("dtype", [torch.int8, torch.int32, torch.int64])
@pytest.mark.parametrize("op", [torch.floor_divide, torch.remainder, torch.fmod])
def test_integer_division_by_zero_leaves_the_rest_right_on_a_gpu(op, dtype, device):
    def fn(a, b):
        return torch.where(b == 0, a, op(a, b))

    a, b = torch.randint(-9, 9, (2, 1000), dtype=dtype, device=device)
    assert_identical(call_fused(traced(fn, a, b), a, b), [fn(a, b)])


@pytest.mark.parametrize("dtype", [torch.int8, torch.int32, torch.int64])
@pytest.mark.parametrize("op", [torch.floor_divide, torch.remainder, torch.fmod])
def test_integer_division_by_zero_raises_on_the_cpu(op, dtype):
    a, b = torch.arange(100).to(dtype), torch.full((100,), 7, dtype=dtype)
    fused = traced(lambda a, b: op(a, b) + 1, a, b)
    assert_identical(call_fused(fused, a, b), op(a, b) + 1)
    b[77] = 0
    with pytest.raises(RuntimeError, match="ZeroDivisionError"):
        fused(a, b)


@by_both_routes
@pytest.mark.parametrize("compiled_first", [True, False])
def test_flushing_subnormals(route, compiled_first):
    def fn(x):
        return (x * 0.5 + 1e-40) * 3

    fused, x = ROUTES[route](fn), torch.randn(5, 64 + compiled_first) * 1e-38
    kept = fn(x)
    if compiled_first:
        call_fused(fused, x)
    if not torch.set_flush_denormal(True):
        pytest.skip("this processor can't flush subnormals")
    try:
        results, flushed = [fused(x), fused(x)], fn(x)
        reasons = {each.reason for each in qfuse.explain(fused, x).fallbacks}
    finally:
        torch.set_flush_denormal(False)
    assert not torch.equal(kept, flushed)
    assert_identical(results, [flushed] * 2)
    assert ["set_flush_denormal" in reason for reason in reasons] == [True]
    assert_identical(call_fused(fused, x), kept)


def test_flushing_changes_no_cuda_kernel_and_no_table():
    run_python("""
        import torch, qfuse
        from conformance import assert_identical, call_fused
        from cuda_without_gpu import regions_of

        torch.set_num_threads(2)
        fn = qfuse.jit(lambda x: (x.abs().clamp(max=1e-20) * 1e-20) > 0)
        regions = regions_of(fn, torch.randn(8, 8))
        sources = lambda: regions.compile_for(90) if torch.version.cuda else None
        kept = sources()
        torch.set_flush_denormal(True)
        assert sources() == kept
        # The workers start now, and go on flushing.
        torch.randn(2**20).exp()
        torch.set_flush_denormal(False)
        x = torch.tensor([-90.0, -88.0] * 32).bfloat16()
        fn = lambda x: x.exp().abs()
        assert_identical(call_fused(torch.compile(fn, backend="qfuse"), x), fn(x))
    """)


@by_both_routes
@pytest.mark.parametrize("name", "CPU DISABLE LOG STRICT PERF_MAP CACHE_MIB REUSE_MIB".split())
def test_a_setting_that_means_nothing_is_named(name, route, monkeypatch):
    monkeypatch.setenv(f"QFUSE_{name}", "true")
    with pytest.raises(Exception, match=f"QFUSE_{name}: .true. is n"):
        ROUTES[route](lambda x: x * 17 + 4)(torch.ones(3))


@pytest.mark.parametrize("graph", growth.GRAPHS)
def test_a_graph_of_ten_thousand_ops(graph):
    """`benchmarks.growth` shows the time and the memory."""
    fused, x = qfuse.jit(graph), torch.randn(8, 64)
    fused(x, 10_000)
    assert_identical(call_fused(fused, -x, 10_000), graph(-x, 10_000))
