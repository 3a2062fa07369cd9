"""Tiles that no one block of a GPU can hold. From sm_90 on, a cluster of blocks shares each."""

import pytest
import torch
from conformance import assert_identical, call_fused
from cuda_without_gpu import regions_of

import qfuse


def rows(x):
    scale = x.abs().amax(1, keepdim=True).float().clamp(min=1e-6) / 127
    return (x / scale).round().to(torch.int8), scale


def columns(x):
    low, high = x.float().aminmax(dim=0, keepdim=True)
    return ((x - low) / (high - low) * 255).round().to(torch.uint8), low, high


def transposed_columns(x):
    return [each.t().contiguous() for each in columns(x)]


def whole(x):
    return x - x.amax()


def counted(x):
    """A sum must take no element twice, and the second reduction waits for the first."""
    count = (x > x.amin(1, keepdim=True) / 2).sum(1, keepdim=True, dtype=torch.int32)
    return x.int() + count


def two_levels(x):
    groups = x.unflatten(1, (-1, 16))
    peaks = groups.amax(2, keepdim=True)
    return groups - peaks, peaks - peaks.amin(1, keepdim=True)


def two_sums(x):
    """Only one of them can wrap."""
    few, any_size = (each.sum(1, True, dtype=torch.int32) for each in (x > 0, x.int() << 24))
    return x.int() + few - any_size


CASES = [
    (rows, (5, 40_000)),
    (rows, (3, 70_001)),
    (rows, (2, 1 << 17)),
    (columns, (1025, 72)),
    (columns, (4096, 64)),
    (columns, (4001, 43)),
    (transposed_columns, (3000, 104)),
    (whole, (301, 331)),
    (counted, (3, 50_021)),
    (two_levels, (3, 48_016)),
    (two_sums, (3, 50_000)),
]
EACH = pytest.mark.parametrize(("fn", "shape"), CASES, ids=lambda x: getattr(x, "__name__", str(x)))


@EACH
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32], ids=str)
def test_against_eager(fn, shape, dtype, device):
    jitted = qfuse.jit(fn)
    for place in (0, -1):
        x = (torch.randn(shape, device=device) * 9).to(dtype)
        x[place, place] = 99
        assert_identical(call_fused(jitted, x), fn(x))


@EACH
@pytest.mark.skipif(torch.version.cuda is None, reason="this PyTorch ships no NVRTC")
def test_it_is_one_kernel_where_there_are_clusters(fn, shape):
    regions = regions_of(qfuse.jit(fn), torch.randn(shape).bfloat16())
    (code,) = regions.compile_for(90)
    assert "in clusters of" in code
    assert not any("cluster" in code for code in regions.compile_for(89))


@pytest.mark.skipif(torch.version.cuda is None, reason="this PyTorch ships no NVRTC")
@pytest.mark.parametrize("dtype", [torch.float32, torch.float64], ids=str)
def test_results_too_many_to_exchange_take_two_passes(dtype):
    def fn(x):
        low, high = x.aminmax(dim=0, keepdim=True)
        return (x - low) * (high - low).amax(2, True).amin(1, True)

    kernels = regions_of(qfuse.jit(fn), torch.randn(64, 45, 45, dtype=dtype)).compile_for(90)
    assert len(kernels) > 1
