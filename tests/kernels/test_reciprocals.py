"""Divisions by way of a reciprocal, on divisors that pass its check and on those that don't.

A CPU chunk with one extreme divisor is divided truly, so hard values alone would test little.
"""

import pytest
import torch
from conformance import assert_identical, call_fused, every_value
from direct import traced
from torch import bfloat16 as bf16
from torch import float16 as f16

from qfuse._runtime.observer import Observer

on_generated_code = pytest.mark.parametrize("target", ["avx512", "avx2", "cuda"], indirect=True)


def check(fn, *args, reruns=False):
    """A CPU kernel's listing shows whether a chunk has had to be divided truly."""
    fused = traced(fn, *args)
    assert_identical(call_fused(fused, *args), fn(*args))
    with Observer() as seen:
        fused(*args)
    code = "".join(kernel.code for kernel in seen.kernels)
    if "bool ordinary" not in code:
        assert "runs again, as the kernel is spelled" in code
        assert reruns != ("none has yet" in code)


def ordinary_divisors(count, dtype, device):
    """A column that spans the range which passes, with full and nearly empty significands too."""
    step = torch.finfo(dtype).eps * torch.arange(8, dtype=dtype)
    significands = torch.cat([1 + step, 2 - step, 1 + torch.rand(count - 16, dtype=dtype)])
    exponents = torch.randint(-60, 59, (count,))
    exponents[0] = 60
    return (significands * 2.0**exponents)[:, None].to(device)


@pytest.mark.parametrize("dtype", [bf16, f16])
@on_generated_code
def test_every_16_bit_dividend_by_16_bit_divisors(dtype, target, long):
    x = every_value(dtype, target)
    divisors = x[(x.float() >= 2.0**-60) & (x.float() <= 2.0**60)]
    divisors = divisors[torch.randperm(len(divisors))[: None if long else 64]]
    for column in divisors[:, None].split(256):
        check(lambda x, by: (x / by).round() if dtype == f16 else x / by, x, column)


@on_generated_code
def test_every_f16_dividend_by_f32_divisors(target, long):
    for _ in range(100 if long else 1):
        by = ordinary_divisors(128, torch.float32, target)
        check(lambda x, by: x.float() / by, every_value(f16, target).repeat(128, 1), by)


@on_generated_code
def test_f32_dividends_of_any_size_by_f64_divisors(target):
    x = torch.randint(-(2**31), 2**31, (256, 4096)).int().view(torch.float32)
    x[:, :6] = torch.tensor([0.0, -0.0, torch.inf, -torch.inf, 3.4028235e38, 1e-45])
    check(lambda x, by: x / by, x.to(target), ordinary_divisors(256, torch.float64, target))


@on_generated_code
def test_f32_dividends_beside_each_tie_and_the_overflow(target):
    by = ordinary_divisors(1024, torch.float32, target)
    largest = torch.finfo(torch.float32).max
    marks = torch.tensor([0.0, -0.0, largest, -largest, torch.inf, -torch.inf, torch.nan, 1e-30])
    x = torch.cat([marks, torch.arange(-124, 124) + 0.5]).to(target) * by
    x = torch.cat([x, x.nextafter(x * 2), x.nextafter(x / 2), x.flip(0)], 1)
    check(lambda x, by: (x / by).round(), x, by)


@pytest.mark.parametrize("extreme", [0.0, 1e-39, 2.0**-70, 2.0**70, 2e37, torch.inf, torch.nan])
@on_generated_code
def test_one_extreme_group_among_ordinary_ones(extreme, target):
    x = torch.randn(2050, 32, device=target)
    x[[700, -1]] *= extreme
    check(lambda x: (x / x.abs().amax(-1, keepdim=True)).round(), x, reruns=True)
    bounded = lambda x: (x / x.abs().amax(-1, keepdim=True).clamp(0.1, 0.3)).round()  # noqa: E731
    check(bounded, x, reruns=not extreme < 1)
    check(lambda x, by: (x / by).round(), x.flip(1).relu(), x[:, :1].abs(), reruns=True)


@on_generated_code
def test_negative_divisors_keep_the_sign_of_a_zero(target):
    x, by = torch.randn(64, 64, device=target).relu(), torch.randn(64, 1, device=target)
    check(lambda x, by: (x / by).round(), x, by, reruns=True)


@on_generated_code
@pytest.mark.parametrize("dtype", [bf16, torch.float32], ids=str)
def test_dividends_that_are_looked_up(dtype, target):
    def fn(table, codes, by):
        return table[codes.long()].float() / by

    table, by = torch.randn(256, device=target).to(dtype), torch.rand(64, 1, device=target) + 0.5
    codes = torch.randint(256, (64, 4096), dtype=torch.uint8, device=target)
    args = table, codes, by
    assert_identical(call_fused(traced(fn, *args), *args), fn(*args))


@on_generated_code
def test_a_bound_that_is_computed_after_the_quotient(target):
    def fn(x):
        return (x / x.amax(-1, keepdim=True)).round(), x.amin(-1)

    x = torch.randn(64, 256, device=target)
    check(fn, x)
    x[5, 7] = -torch.inf
    check(fn, x, reruns=True)


@pytest.mark.parametrize("target", ["avx512", "avx2"], indirect=True)
def test_a_check_of_the_graph_still_fails(target):
    def fn(x, n):
        return (x / x.abs().amax(-1, keepdim=True)).round(), 7 // n

    x, n = torch.randn(64, 64), torch.ones(64, 1, dtype=torch.int32)
    check(fn, x, n)
    with pytest.raises(RuntimeError, match="ZeroDivisionError"):
        traced(fn, x, n)(x, n * 0)
