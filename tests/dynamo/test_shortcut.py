"""A graph that is one region skips AOTAutograd's wrappers, unless they have something to do."""

import sys

import pytest
import torch
from conformance import assert_identical, call_fused
from torch.testing._internal.two_tensor import TwoTensor

from benchmarks.workloads import per_token_fp8


def second_call(fn, *args, **options):
    """The result, and whether the wrappers ran."""
    compiled, files = torch.compile(fn, backend="qfuse", **options), set()
    with torch.enable_grad():
        compiled(*args)
    sys.setprofile(lambda frame, *_: files.add(frame.f_code.co_filename))
    try:
        result = call_fused(compiled, *args)
    finally:
        sys.setprofile(None)
    return result, any("runtime_wrappers" in file for file in files)


def test_a_plain_quantizer_skips_them(device):
    x = torch.randn(3, 64, device=device)
    result, wrapped = second_call(per_token_fp8, x)
    assert_identical(result, per_token_fp8(x))
    assert not wrapped


def test_operands_and_results_keep_their_places(device):
    def fn(a, b, c):
        low, high = c - b, (a * c).amax(0)
        return high, low, high

    args = torch.randn(3, 5, 8, device=device).unbind()
    result, _ = second_call(fn, *args)
    assert_identical(result, fn(*args))
    assert result[0] is result[2]


def test_results_that_alias_still_do(device):
    x = torch.randn(4, 8, device=device)
    (view, _), _ = second_call(lambda x: (x[1:], x * 2), x)
    assert view._base is x
    (whole, part), _ = second_call(lambda x: (y := x * 2, y[1:]), x)
    whole.zero_()
    assert not part.any()


def test_gradients_are_still_recorded(device):
    x = torch.randn(4, 8, device=device, requires_grad=True)
    result, wrapped = second_call(lambda x: x * 2 + 1, x)
    assert result.requires_grad and wrapped


def test_a_subclass_is_still_put_together(device):
    x = torch.randn(4, 8, device=device)
    result, _ = second_call(lambda x: TwoTensor(x * 2, x - 1), x)
    assert_identical((result.a, result.b), (x * 2, x - 1))


def test_symbolic_sizes_are_still_marked(device):
    assert second_call(per_token_fp8, torch.randn(3, 64, device=device), dynamic=True)[1]


def test_a_change_of_grad_mode_still_lasts(device):
    def fn(x):
        torch.set_grad_enabled(False)
        return x * 2 + 1

    with torch.enable_grad():
        second_call(fn, torch.randn(4, 8, device=device))
        assert not torch.is_grad_enabled()


def test_a_failed_check_raises_eagers_error():
    compiled, table = torch.compile(lambda t, n: t[n] * 2, backend="qfuse"), torch.randn(5)
    call_fused(compiled, table, torch.tensor([1, 4]))
    with pytest.raises(IndexError):
        compiled(table, torch.tensor([1, 5]))
