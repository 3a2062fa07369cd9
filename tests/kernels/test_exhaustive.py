"""Every cast and every op of one tensor, over all 8- and 16-bit inputs, against eager.

Casts from f32 take a few blocks of values, and with `--long` all 2^32.
"""

import functools
import operator
import random

import pytest
import torch
import torch.nn.functional as F
from conformance import around_every_tie, assert_identical, call_fused, every_value
from direct import Tally, traced
from random_choices import FP8

from qfuse import _native
from qfuse._torch.compare import RAW
from qfuse._torch.dialect import probe

NARROW_FLOATS = [torch.bfloat16, torch.float16, *FP8]
NARROW_INTEGERS = [torch.bool, torch.uint8, torch.int8, torch.int16, torch.uint16]
NARROW = NARROW_FLOATS + NARROW_INTEGERS
DTYPES = [*NARROW, torch.int32, torch.int64, torch.float32, torch.float64]

UNARY = {
    name: getattr(torch, name)
    for name in """neg abs sign sgn round floor ceil trunc reciprocal sqrt rsqrt exp exp2 log log2
    tanh erf sin cos sigmoid relu nan_to_num isnan isinf isposinf isneginf logical_not bitwise_not
    expm1 log1p frexp clone""".split()
}
UNARY |= {name: getattr(F, name) for name in ("silu", "gelu", "hardtanh", "softplus")}
UNARY |= {f"pow {n}": functools.partial(torch.pow, exponent=n) for n in (2, 3, 0.5, -0.5, -1, -2)}
# A NaN's sign isn't promised.
UNARY["signbit"] = lambda x: torch.signbit(x) | x.isnan()


def castable(x, to):
    """`x`, with 0 for each value whose cast to `to` is unspecified."""
    if not x.is_floating_point() or to.is_floating_point or to == torch.bool:
        return x
    inside = x.double().abs() < 2.0 ** (63 if to == torch.int64 else 31)
    return (x.view(RAW[x.itemsize]) * inside).view(x.dtype)


def cast_to(to):
    return operator.methodcaller("to", to, copy=True)


def is_fused(dtype, device, to):
    is_open = dtype.is_floating_point and to == torch.uint16 and device.type == "cpu"
    return not is_open or probe(device)["u16_casts_wrap"]


def assert_casts(x):
    for to in filter(functools.partial(is_fused, x.dtype, x.device), DTYPES):
        given = castable(x, to)
        assert_identical(call_fused(traced(cast_to(to), given), given), given.to(to))


@pytest.mark.parametrize("dtype", NARROW, ids=str)
def test_casts_from_every_value(target, dtype):
    assert_casts(every_value(dtype, target))


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64], ids=str)
def test_casts_around_every_tie(target, dtype):
    assert_casts(around_every_tie(dtype).to(target))


@pytest.mark.parametrize("to", [dtype for dtype in DTYPES if dtype != torch.float32], ids=str)
def test_casts_from_every_f32(target, to, long):
    if not is_fused(torch.float32, torch.device(target), to):
        pytest.skip("this PyTorch's cast varies, and stays with it")
    block = 2**23 if target == "cuda" else 2**18
    starts = range(-(2**31), 2**31, block)
    steps = torch.arange(block, dtype=torch.int32, device=target)
    fused, compared = traced(cast_to(to), steps.view(torch.float32)), 0
    for start in starts if long else random.Random(0).sample(starts, 12):
        x = (steps + start).view(torch.float32)
        # A block has one exponent, so its casts are all specified or none is.
        if start % 2**31 and not castable(x[:1], to).view(torch.int32):
            continue
        (actual,), expected = call_fused(fused, x), x.to(to)
        if not torch.equal(actual.view(torch.int64), expected.view(torch.int64)):
            assert_identical(actual, expected)
        compared += 1
    assert compared > (len(starts) / 2 if long else 3)


@pytest.mark.parametrize("dtype", NARROW, ids=str)
def test_functions_of_every_value(target, dtype):
    x, fused = every_value(dtype, target), set()
    for name, function in UNARY.items():
        try:
            expected = function(x)
        except (RuntimeError, TypeError):
            continue
        with Tally() as tally:
            actual = traced(function, x)(x)
        try:
            assert_identical(actual, expected)
        except AssertionError as error:
            raise AssertionError(f"{name}: {error}") from None
        fused |= set() if tally.fallbacks or not tally.regions else {name}
    if dtype in NARROW_FLOATS[:2]:
        assert fused >= {"abs", "round", "reciprocal", "relu", "exp", "log2", "frexp", "signbit"}
    elif dtype in NARROW_INTEGERS[1:-1]:
        assert fused >= {"abs", "sign", "bitwise_not", "reciprocal", "relu", "pow 2"}
    else:
        assert "clone" in fused


@pytest.mark.parametrize("dtype", NARROW_FLOATS[:2], ids=str)
def test_arithmetic_on_every_pair(device, dtype, long):
    """A GPU does these in 16 bits, and divides with one product."""

    def arithmetic(x, y):
        return x + y, x - y, x * y, torch.maximum(x, y).abs(), x / y, (x / y.abs()).round()

    x = every_value(dtype, device)
    blocks = x[torch.randperm(len(x)), None].split(512 if device == "cuda" else 32)
    fused = [traced(lambda x, y, n=n: arithmetic(x, y)[n], x, blocks[0]) for n in range(6)]
    for y in blocks if long and device == "cuda" else blocks[:2]:
        assert_identical([call_fused(each, x, y) for each in fused], arithmetic(x, y))


def test_division_by_every_significand(device):
    """A GPU refines an approximate reciprocal, and a wrong last bit would show in 1 over it."""
    by = (torch.arange(2**23, dtype=torch.int32, device=device) | 0x3F800000).view(torch.float32)
    args = torch.tensor([1, 3, 1 - 2**-24, 1.2345678], device=device), by[:, None]
    assert_identical(call_fused(traced(torch.div, *args), *args), torch.div(*args))


def test_no_op_of_one_tensor_is_left_out():
    def is_unary(name):
        packet = getattr(torch.ops.aten, name.removeprefix("aten."), None)
        op = getattr(packet, "default", None) if name.startswith("aten.") else None
        return op and torch.Tag.pointwise in op.tags and len(op._schema.arguments) == 1

    unary = {name.removeprefix("aten.") for name in _native.supported_ops() if is_unary(name)}
    assert len(unary) > 20
    assert unary <= UNARY.keys()
