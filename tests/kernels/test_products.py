"""Products with a small matrix, fused on a GPU with what uses them."""

import sys

import pytest
import torch
from conformance import assert_identical, call_fused
from cuda_without_gpu import dialect
from direct import traced

import qfuse
from benchmarks.layouts import ON_A_GPU
from qfuse._runtime.observer import Observer

on_a_gpu = pytest.mark.parametrize("device", ["cuda"], indirect=True)
IS_SIMULATED = "simulator" in sys.modules


@pytest.fixture
def values(device, monkeypatch):
    """The simulator's sums are eager's only where they are exact, so there they are small."""
    if IS_SIMULATED:
        monkeypatch.setattr("qfuse._runtime.host.dialect_of", lambda *_: dialect(fast=False))
        return lambda *shape, dtype=torch.bfloat16: torch.randint(-9, 10, shape).to(dtype)
    return lambda *shape, dtype=torch.bfloat16: torch.randn(shape, dtype=dtype, device=device)


def kernels(fn, *args):
    """How many there are, once they are seen to give eager's bits."""
    copies = [x.clone() for x in args]
    fused = traced(fn, *(x.clone() for x in args))
    with Observer() as seen:
        actual = call_fused(fused, *args)
    assert_identical(actual, fn(*copies))
    assert_identical(args, tuple(copies))
    return len(seen.kernels)


def centred(x, size):
    groups = x.reshape(-1, size)
    return groups - groups.abs().amax(1, keepdim=True)


@on_a_gpu
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16], ids=str)
@pytest.mark.parametrize(
    ("depth", "columns"), [(16, 16), (32, 32), (64, 64), (128, 128), (48, 96), (128, 16)]
)
def test_a_product_and_its_cast_are_one_kernel(values, dtype, depth, columns):
    x, w = values(1031, depth, dtype=dtype), values(depth, columns, dtype=dtype)
    assert kernels(lambda x, w: centred(x @ w, 16), x, w) == 1


def packed(x, w):
    halves = (x @ w).clamp(0, 15).to(torch.uint8).view(-1, 2, 16)
    return halves[:, 0] | halves[:, 1] << 4


def in_place(x, w):
    x.copy_((x @ w).relu())
    return x + 1


# For factors that aren't aligned cuBLAS has another order, and the product stays with it.
SKEW = 3 if IS_SIMULATED else 8
USES = {
    "long_rows": (lambda x, w: centred(x @ w, 4096), 1),
    "sliced": (lambda x, w: (x @ w).view(-1, 512)[3:, 5:402].relu(), 1),
    "transposed": (lambda x, w: (x @ w).view(-1, 256).t().contiguous(), 1),
    "halves": (packed, 1),
    "parts_of_factors": (lambda x, w: (x[1:, SKEW:][:, :16] @ w[2:18, SKEW:][:, :16]).relu(), 1),
    "beside_its_factor": (lambda x, w: (x @ w) - x, 1),
    "linear": (lambda x, w: centred(torch.nn.functional.linear(x, w), 32), 2),
    "computed_factor": (lambda x, w: centred(x.abs() @ w, 32), 2),
    "twice": (lambda x, w: ((x @ w.sign()) @ w.sign()).relu(), 3),
    "every_third": (lambda x, w: (x @ w).flatten()[::3].relu(), 2),
    "whole_tensor": (lambda x, w: centred(x @ w, x.numel()), 4),
    "in_place": (in_place, 3),
}


@on_a_gpu
@pytest.mark.parametrize("name", USES)
def test_any_use_of_a_product(values, name):
    fn, most = USES[name]
    assert kernels(fn, values(2048, 32), values(32, 32)) <= most


@on_a_gpu
@pytest.mark.skipif(IS_SIMULATED, reason="this takes cuBLAS")
class TestAgainstCublas:
    def test_a_rotated_cast(self, device):
        workload = ON_A_GPU["rotated_nvfp4"]
        args, jitted = workload.inputs(2048, 4096, device), qfuse.jit(workload.fn)
        assert_identical(call_fused(jitted, *args), workload.fn(*args))
        report = qfuse.explain(jitted, *args)
        assert (len(report.kernels), report.fallbacks) == (1, [])

    @pytest.mark.parametrize("rows", [1, 2, 3, 8, 17, 64])
    def test_few_rows_have_eagers_bits_whichever_routine_it_takes(self, values, rows):
        def fn(x, w):
            return (x @ w).relu()

        jitted, w = qfuse.jit(fn), values(128, 128)
        for _ in range(200):
            x = values(rows, 128) * 8 ** values(rows, 128)
            assert_identical(jitted(x, w), fn(x, w))

    def test_sums_in_f16_are_followed_once_asked_for(self, values, monkeypatch):
        def fn(x, w):
            return (x @ w).relu()

        args = values(4096, 128, dtype=torch.float16), values(128, 64, dtype=torch.float16)
        jitted = qfuse.jit(fn)
        assert_identical(call_fused(jitted, *args), fn(*args))
        monkeypatch.setattr(torch.backends.cuda.matmul, "allow_fp16_accumulation", True)
        assert_identical(jitted(*args), fn(*args))

    def test_a_product_alone_stays_with_pytorch(self, values):
        assert not qfuse.explain(torch.mm, values(4096, 16), values(16, 16)).kernels


def test_a_cpu_leaves_products_to_pytorch():
    x = torch.randn(64, 16, dtype=torch.bfloat16)
    (fallback,) = qfuse.explain(lambda x: (x @ x[:16]).relu() + 1, x).fallbacks
    assert "only a GPU's 16-bit product" in fallback.reason
