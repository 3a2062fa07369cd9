"""A loop over columns, which changes a tensor at each step, is one kernel."""

import pytest
import torch
from routes import by_both_routes, observed

from benchmarks.algorithms import error_feedback

pytestmark = pytest.mark.usefixtures("fuse_at_any_size")


def later_columns_only(w, factor, scale):
    for i in range(w.shape[1]):
        column = w[:, i].clone()
        rounded = (column / scale).round() * scale
        w[:, i] = rounded
        w[:, i + 1 :] -= torch.outer((column - rounded) / factor[i, i], factor[i, i + 1 :])


def on_a_copy(w, factor, scale):
    w, losses = w.clone(), torch.zeros_like(w)
    codes = torch.zeros_like(w, dtype=torch.int8)
    for i in range(w.shape[1]):
        code = (w[:, i] / scale).round().clamp(-8, 7)
        codes[:, i] = code
        error = (w[:, i] - code * scale) / factor[i, i]
        losses[:, i] = error * error
        w[:, i:] -= error.unsqueeze(1) * factor[i, i:].unsqueeze(0)
    return codes, losses


def whole_rows(w, factor, scale):
    for i in range(w.shape[1]):
        error = w[:, i] - (w[:, i] / scale).round() * scale
        w = w - error[:, None] * factor[i]
    return w


def backwards(w, factor, scale):
    for i in reversed(range(1, w.shape[1])):
        error = w[:, i] - (w[:, i] / scale).round() * scale
        w[:, :i] -= error[:, None] * factor[:i, i]


def down_rows(w, factor, scale):
    w = w.t().contiguous()
    for i in range(len(w)):
        error = (w[i] - (w[i] / scale).round() * scale) / factor[i, i]
        w[i:] -= factor[i, i:, None] * error
    return w


LOOPS = [error_feedback, later_columns_only, on_a_copy, whole_rows, down_rows]


def operands(device, rows, cols, dtype=torch.float32):
    w = torch.randn(rows, cols, device=device)
    factor = torch.randn(cols, cols, device=device).triu(1) / 50 + torch.eye(cols, device=device)
    return w.to(dtype), factor.to(dtype), (w.abs().amax(1) / 7).to(dtype)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("fn", LOOPS)
def test_a_column_loop_is_one_kernel(target, fn, dtype):
    report = observed("jit", fn, *operands(target, 203, 40, dtype))
    assert (len(report.kernels), report.fallbacks) == (1, [])


@by_both_routes
def test_the_code_does_not_grow_with_the_steps(device, route):
    sizes = []
    for cols in (16, 64):
        (kernel,) = observed(route, error_feedback, *operands(device, 256, cols)).kernels
        sizes.append(len(kernel.code))
        torch._dynamo.reset()
    assert sizes[1] < 2 * sizes[0]


def test_a_block_of_a_wider_matrix(target):
    w, factor, scale = operands(target, 64, 96)
    report = observed("jit", error_feedback, w[:, 32:64], factor[32:64, 32:64], scale)
    assert (len(report.kernels), report.fallbacks) == (1, [])


def test_special_values_stay_in_their_own_rows_and_columns(target):
    w, factor, scale = operands(target, 64, 32)
    w[1, 5], w[2, 9], w[3], scale[4] = torch.inf, torch.nan, -0.0, 0
    factor += torch.full_like(factor, torch.nan).tril(-1)
    observed("jit", error_feedback, w, factor, scale)


def test_columns_that_need_no_others_are_not_made_a_loop_over_rows(target):
    def fn(w, factor, scale):
        for i in range(0, 32, 2):
            w[:, i] *= scale

    w, *rest = operands(target, 64, 256)
    report = observed("jit", fn, w, *rest)
    assert sum(kernel.bytes_written for kernel in report.kernels) == 16 * 64 * 4


def test_a_loop_that_goes_backwards_is_right_too(target):
    assert not observed("jit", backwards, *operands(target, 64, 20)).fallbacks


@pytest.mark.parametrize("shape", [(1, 24), (3, 300), (70, 9)])
def test_any_number_of_rows_and_steps(target, shape):
    for fn in (error_feedback, later_columns_only):
        assert not observed("jit", fn, *operands(target, *shape)).fallbacks
