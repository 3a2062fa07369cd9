"""The runtime agrees with the process that it is in: its threads, its stacks and its PyTorch."""

import sys

import pytest
from processes import run_python

on_linux = pytest.mark.skipif(sys.platform != "linux", reason="it takes /proc and glibc")


@on_linux
def test_a_kernel_that_needs_few_threads_ends_none_of_pytorchs():
    printed = run_python(
        """
        import torch
        from benchmarks.between_ops import threads_started
        from conformance import assert_identical, call_fused
        from direct import traced
        torch.set_num_threads(8)
        x, other = torch.randn(16, 4096), torch.zeros(2**20)
        fused = traced(lambda x: (x * 3).round(), x)
        step = lambda: (call_fused(fused, x), other.add_(1))
        assert_identical(step()[0], (x * 3).round())
        print(threads_started(step, 20))
        """,
        OMP_WAIT_POLICY="passive",
    )
    assert printed == "0\n"


@on_linux
@pytest.mark.parametrize("before_the_fork", ["", "import qfuse._native"])
def test_a_forked_child_that_is_the_first_to_run_qfuse(before_the_fork):
    """Eager itself would hang there on tensors of this size. The functions are from tables."""
    printed = run_python(f"""
        import os, signal, torch
        {before_the_fork}
        torch.set_num_threads(3)
        fn = lambda x: (x * 3).sigmoid().float().log2().floor().bfloat16()
        x = torch.randn(512, 1024).bfloat16()
        expected = fn(x).view(torch.int16).numpy()

        def check():
            from conformance import call_fused
            from direct import traced
            signal.alarm(60)
            (result,) = call_fused(traced(fn, x[:2, :2]), x)
            print((result.view(torch.int16).numpy() == expected).all(), flush=True)
            assert torch.get_num_threads() == 3 <= len(os.listdir("/proc/self/task"))

        for generation in range(2):
            if child := os.fork():
                os._exit(os.waitpid(child, 0)[1] != 0)
            check()
        os._exit(0)
    """)
    assert printed.split() == ["True"] * 2


def test_long_graphs_compile_and_run_on_a_small_stack(target):
    printed = run_python(f"""
        import threading, torch, qfuse
        from benchmarks import growth
        from conformance import assert_identical, call_fused

        def work():
            x = torch.randn(8, 64, device="{target}")
            long = (growth.chain, 10_000), (growth.reductions, 800)
            for graph, ops in ((growth.chain, 200), *long):
                if ops > 200 and x.is_cuda:
                    break  # NVRTC would take minutes.
                fused = qfuse.jit(graph)
                fused(x, ops)
                assert_identical(call_fused(fused, x, ops), graph(x, ops))
                assert qfuse.explain(fused, x, ops).kernels
            print("done")

        threading.stack_size(256 << 10)
        threading.Thread(target=work).start()
    """)
    assert printed == "done\n"


def test_eager_without_fmas_is_followed():
    run_python(
        """
        import torch
        from conformance import assert_identical
        from direct import Tally, traced

        def fn(a, b, w):
            scale, zero = w[:, 0].float() + 0.01, torch.arange(len(a), dtype=torch.int32)
            return (
                a.lerp(b, w), a.lerp(b, 0.3), a.lerp(b, 0.8), a.add(b, alpha=0.3),
                a.sub(b, alpha=1.7), torch.rsub(a, b, alpha=0.3),
                torch.fake_quantize_per_channel_affine(a.float(), scale, zero, 0, 0, 255),
            )

        for dtype in (torch.float32, torch.float64):
            args = [*torch.randn(2, 37, 131, dtype=dtype), torch.rand(37, 131, dtype=dtype)]
            with Tally() as tally:
                assert_identical(traced(fn, *args)(*args), fn(*args))
            assert tally.regions and not tally.fallbacks, tally.fallbacks
        """,
        ATEN_CPU_CAPABILITY="default",
    )


def test_a_pytorch_without_its_private_functions(device):
    run_python(f"""
        import torch, torch._dynamo, qfuse._native
        x = torch.randn(2**20, device="{device}")
        guards = torch._C._dynamo.guards
        del guards._empty_strided_cpu, guards._empty_strided_cuda, torch._C._data_address
        vars(torch._C).pop("_cuda_getCurrentRawStream", None)
        # PyTorch's own Python needs this one, so it is hidden only while qfuse looks for it.
        current_device = vars(torch._C).pop("_cuda_getDevice", None)
        qfuse._native.address_to_read(x)
        torch._C._cuda_getDevice = current_device

        from conformance import assert_identical, call_fused
        from direct import traced
        fn = lambda x: (x * 3).round()
        fused = traced(fn, x)
        assert_identical(call_fused(fused, x), fn(x))
        if x.is_cuda:
            torch.cuda.synchronize()
            with torch.cuda.stream(torch.cuda.Stream()):
                torch.cuda._sleep(200_000_000)
                assert_identical(call_fused(fused, x.fill_(5)), fn(x))
    """)


@pytest.mark.parametrize("name", ["_storage_Use_Count", "_autograd._unsafe_set_version_counter"])
def test_large_results_without_what_recycles_them(name):
    run_python(f"""
        import torch
        del torch._C.{name}
        import qfuse._native
        from qfuse._runtime import recycling
        fused, before = qfuse.jit(lambda x: x.expand(2**23) * 1.0), qfuse._native.kernels_run()
        results = [fused(torch.tensor([float(n)])) for n in range(3)]
        assert qfuse._native.kernels_run() == before + 3
        assert all(torch.equal(x, torch.full([2**23], float(n))) for n, x in enumerate(results))
        assert not recycling._blocks and results[2]._version == 0
    """)
