"""Reductions that add floats have eager's bits, whatever decides its order."""

import random
from functools import partial

import pytest
import torch
import torch.nn.functional as F
from conformance import assert_identical, call_fused
from followed import FLOATS, assert_followed, cancelling, shifted, threads

import qfuse

by_dtype = pytest.mark.parametrize("dtype", FLOATS, ids=str)
WIDTHS = [1, 3, 8, 16, 31, 64, 100, 128, 131, 768, 1027, 4096, 5504, 14336, 70001]


def row_norm(x, order=2, **options):
    return torch.linalg.vector_norm(x, order, **options)


@by_dtype
def test_sums_along_rows(target, dtype):
    shapes = [(37, width) for width in WIDTHS] + [(1, 4096), (3, 8192), (2, 600_000)]
    total = partial(torch.sum, dim=1)
    assert_followed((total, cancelling(shape, dtype, target, [1])) for shape in shapes)


@by_dtype
def test_sums_down_columns(target, dtype):
    shapes = [(2, 64), (17, 3), (100, 7), (300, 100), (1024, 96), (4099, 130), (20_000, 32)]
    total = partial(torch.sum, dim=0)
    assert_followed((total, cancelling(shape, dtype, target, [0])) for shape in shapes)


@by_dtype
@pytest.mark.parametrize("count", [1, 2, 3, 7])
def test_sums_with_any_number_of_threads(count, dtype, device):
    def cases():
        for shape in ((5,), (32_768,), (32_769,), (100_003,), (512, 1024)):
            yield torch.sum, cancelling(shape, dtype, device)
            yield torch.mean, cancelling(shape, dtype, device)
        yield torch.sum, cancelling((300, 401), dtype, device)[:, :400]
        for shape in ((400, 200), (9000, 5), (3, 200, 100)):
            yield partial(torch.sum, dim=-2), cancelling(shape, dtype, device, [-2])
        for fn in (torch.var, torch.var_mean, row_norm, partial(row_norm, order=1)):
            yield fn, torch.randn(70_001, device=device).to(dtype) / 8

    if device == "cuda" and count > 1:
        pytest.skip("a GPU's order doesn't depend on the CPU's threads")
    with threads(count):
        assert_followed(cases())


@by_dtype
def test_sums_of_rows_that_start_anywhere(device, dtype):
    x = cancelling((19, 512), dtype, device, [1])
    starts = [shifted(x, by) for by in (1, 2, 5)] + [cancelling((19, 514), dtype, device)[:, 1:]]
    fns = [partial(torch.sum, dim=1), partial(torch.sum, dim=0), partial(torch.var, dim=1)]
    assert_followed((fn, x) for x in starts for fn in fns)


@pytest.mark.parametrize("seed", range(4))
def test_reductions_of_random_views(device, seed, long):
    choose = random.Random(seed)

    def case():
        shape = [choose.choice([1, 2, 5, 8, 16, 33, 64, 130]) for _ in range(choose.randint(1, 3))]
        dims = choose.sample(range(len(shape)), choose.randint(1, len(shape)))
        steps = [choose.choice([1, 1, 1, 2]) for _ in shape]
        order = choose.sample(range(len(shape)), len(shape))
        whole = [shape[d] * steps[d] + choose.choice([0, 0, 1]) for d in order]
        x = cancelling(whole, choose.choice(FLOATS), device).movedim([*range(len(shape))], order)
        x = x[
            tuple(slice(None, size * step, step) for size, step in zip(shape, steps, strict=True))
        ]
        if choose.random() < 0.15:
            x = x.narrow(choose.randrange(x.ndim), 0, 1).expand(shape)
        fn = choose.choice(
            [torch.sum, torch.sum, torch.mean, row_norm, partial(torch.var, correction=0)]
        )
        return partial(fn, dim=dims, keepdim=choose.random() < 0.5), x

    assert_followed(case() for _ in range(300 if long else 12))


@by_dtype
def test_conversions_in_a_sum(device, dtype):
    x = cancelling((40, 300), dtype, device, [1])
    fns = [partial(fn, dim=1, dtype=to) for fn in (torch.sum, torch.mean) for to in FLOATS]
    assert_followed((fn, x) for fn in fns)


def test_a_sum_of_negative_zeros_is_positive(target):
    zeros = torch.full((4, 256), -0.0, device=target)
    assert_followed((partial(torch.sum, dim=1), zeros[:, :width]) for width in (1, 256))


@by_dtype
@pytest.mark.in_turn
def test_variances(target, dtype):
    def cases():
        for shape, dim in (
            ((300, 2), 1),
            ((300, 64), 1),
            ((65, 1027), 1),
            ((20, 4096), 1),
            ((700, 96), 0),
        ):
            x = (torch.randn(shape, device=target) + 3).to(dtype)
            yield partial(torch.std_mean, dim=dim), x
        yield partial(torch.var, dim=0, correction=0), x
        yield torch.std, x[:50]
        long = (torch.randn(410, 1001, device=target) + 3).to(dtype)
        yield from ((torch.var, long), (torch.var_mean, long))

    assert_followed(cases())


@by_dtype
def test_vector_norms(target, dtype):
    def cases():
        for width in (1, 5, 32, 100, 1027, 4096):
            yield partial(row_norm, dim=1), torch.randn(200, width, device=target).to(dtype)
        x = torch.randn(300, 131, device=target).to(dtype)
        for order in (0, 1, 2, 2.4, -1, torch.inf, -torch.inf):
            yield partial(row_norm, order=order, dim=0), x
        yield partial(row_norm, dim=1, dtype=torch.promote_types(dtype, torch.float32)), x

    assert_followed(cases())


def layer_norm(x, weight, bias):
    return torch.native_layer_norm(x, x.shape[-1:], weight, bias, 1e-5)


def rms_norm(x, weight, bias):
    return F.rms_norm(x, x.shape[-1:], weight, 1e-6)


@by_dtype
@pytest.mark.parametrize("norm", [layer_norm, rms_norm])
def test_norms(target, dtype, norm):
    def cases():
        for width in (1, 5, 16, 100, 131, 256, 768, 1300, 4096, 5504):
            x, weight, bias = (
                torch.randn(shape, device=target) for shape in ((67, width), width, width)
            )
            x[0], x[1, 0] = 1e30, 3e38
            x, weight, bias = (each.to(dtype) for each in (x + 2, weight, bias))
            yield norm, x, weight, bias
            if width == 768:
                yield norm, shifted(x, 1), weight, bias
                yield partial(norm, weight=None, bias=None), x
                yield (lambda x, weight: norm(x, weight, None)), x, weight
                yield (lambda x, bias: norm(x, None, bias)), x, bias

    assert_followed(cases())


@by_dtype
def test_softmax(target, dtype):
    def cases():
        for width in (1, 5, 32, 100, 1027, 2048, 4096, 9500, 10_240, 30_001):
            x = torch.randn(19, width, device=target) * 3
            x[0, 0], x[1, -1], x[2, 0] = torch.nan, torch.inf, -torch.inf
            yield partial(torch.softmax, dim=1), x.to(dtype)
        for shape in ((100, 256), (4, 70, 64), (700, 259), (5, 40, 3), (3, 20, 37)):
            yield partial(torch.softmax, dim=-2), torch.randn(shape, device=target).to(dtype)

    with threads(2):
        assert_followed(cases())


@pytest.mark.filterwarnings("error:qfuse")
def test_a_sum_into_out_has_its_dtype(device):
    def fn(x):
        return torch.sum(x * 2, 1, out=x.new_empty(32, dtype=torch.float64)) + 1

    x = torch.randn(32, 100, device=device)
    assert_identical(call_fused(qfuse.jit(fn), x), fn(x))
