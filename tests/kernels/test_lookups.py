"""Ops whose indices are data, and ops on exponents."""

import itertools
import random

import pytest
import torch
import torch.nn.functional as F
from conformance import assert_identical, call_fused, every_value
from direct import Tally, one_op, traced

import qfuse
from qfuse._tools.verify.hard import special_values
from qfuse._torch.compare import is_identical

pytestmark = pytest.mark.filterwarnings("error:qfuse")


def check(fn, *args, left=()):
    """Eager's bits and strides on a replay, with only these ops left to PyTorch."""
    jitted = qfuse.jit(fn)
    report = qfuse.explain(jitted, *args)
    assert [fallback.op for fallback in report.fallbacks] == [*left], report
    assert_identical(call_fused(jitted, *args), fn(*args))


def hard(*shape, dtype=torch.float32, device="cpu"):
    x = (torch.randn(shape) * 3).to(dtype)
    edges = torch.cat(
        [special_values(dtype), torch.tensor([torch.inf, -torch.inf, torch.nan]).to(dtype)]
    )
    x.view(-1)[torch.randperm(x.numel())[: len(edges)]] = edges
    return x.to(device)


@pytest.mark.parametrize("length", [1, 7, 16, 17, 32, 33, 256])
def test_table_lookups(length, target):
    dtypes = (torch.float32, torch.bfloat16, torch.int8, torch.float64, torch.bool, torch.int64)
    tables = [(torch.randn(length * 2) * 50).int().to(dtype).to(target) for dtype in dtypes]
    tables = [table[:length] for table in tables] + [tables[0][::2]]
    codes = torch.randint(-length, length, (37, 67), device=target)
    check(lambda codes, tables: [table[codes] for table in tables], codes, tables)
    check(lambda codes, table: (table + 1)[codes.t().int()] * 2, codes, tables[0])


def test_a_codebook_dequantizes_in_one_pass(target):
    def dequantize(packed, scale):
        codebook = torch.tensor([n / 7.5 - 1 for n in range(16)], device=packed.device)
        codes = torch.stack([packed & 15, packed >> 4], -1).flatten(-2)
        return (codebook[codes.long()].view(len(packed), -1, 64) * scale).bfloat16()

    args = (
        torch.randint(256, (9, 128), dtype=torch.uint8).to(target),
        torch.rand(9, 4, 1).to(target),
    )
    check(dequantize, *args)
    assert len(qfuse.explain(dequantize, *args).kernels) == 1


INDEXING = {
    "gather": lambda x, i: x.gather(1, i[:, :9]) + x.t().gather(0, i.t()[:9]).t(),
    "the signed peak": lambda x, _: x / x.gather(-1, x.abs().argmax(-1, keepdim=True)),
    "index_select": lambda x, i: (x * 2).index_select(1, i[0]),
    "columns": lambda x, i: x[:, i[0]],
    "pairs": lambda x, i: x[i % len(x), i[:1]],
    "embedding": lambda x, i: F.embedding(i, x.t()[:, :4]),
    "scatter": lambda x, i: x.scatter(1, i[:, :1], 2.0).scatter(
        1, (i[:, :1] + torch.arange(3, device=i.device)) % 67, x[:, :3]
    ),
    "repeat": lambda x, _: x[:, :8].repeat(2, 1, 3) + 1,
    "repeat_interleave": lambda x, _: x.repeat_interleave(4, 1) * 2,
    "unbind and split": lambda x, _: sum(x[:3].unbind()) + sum(x[:4].split(1)),
    "integer sums": lambda _, i: (i.to(torch.uint8).sum(1), (i > 3).sum()),
    "max with indices": lambda x, _: tuple(x.max(0)),
}


@pytest.mark.parametrize("name", INDEXING)
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_indexing(name, dtype, target):
    check(
        INDEXING[name],
        hard(21, 67, dtype=dtype, device=target),
        torch.randint(67, (21, 67)).to(target),
    )


def test_assignments(target):
    def fn(x):
        y = torch.zeros_like(x)
        y[:, 1::2], y[:, 0::2] = x[:, :32], x[:, 32:] * 2
        y[y > 1] = 0.5
        return y

    check(fn, hard(9, 64, device=target))


@pytest.mark.parametrize(
    ("fn", "error"),
    [(lambda x, i: x[i] + 1, IndexError), (lambda x, i: x.gather(0, i) + 1, RuntimeError)],
)
@pytest.mark.parametrize("index", [8, -9, 2**32, -(2**40)])
@pytest.mark.parametrize("row", [(), (1,), (4096,)])
def test_an_index_out_of_range_raises_as_in_eager(fn, error, index, row):
    x, shape = torch.ones(8, *row), (2, *(1 for _ in row))
    for compiled in (qfuse.jit(fn), torch.compile(fn, backend="qfuse")):
        call_fused(compiled, x, torch.tensor([0, 7]).view(shape))
        with pytest.raises(error, match="out of bounds"):
            compiled(x, torch.tensor([0, index]).view(shape))


@pytest.mark.parametrize("count", [1, 2, 7, 15, 16, 255])
def test_bucketize(count, target):
    x, unsorted = hard(40, 33, device=target), torch.randn(count, device=target).round(decimals=1)
    x[::2] = x[::2].round(decimals=1)

    def fn(x, ordered, unsorted):
        right = torch.bucketize(x, ordered, right=True, out_int32=True)
        return right, torch.bucketize(x.bfloat16(), ordered), torch.searchsorted(unsorted, x)

    check(fn, x, unsorted.sort().values, unsorted)


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64, torch.bfloat16, torch.float16])
def test_exponents_and_signs(dtype, target):
    x = hard(30, 33, dtype=dtype, device=target)
    check(
        lambda x: (
            *torch.frexp(x),
            x.nan_to_num().signbit(),
            x.isposinf(),
            x.t().copysign(-x.t().nan_to_num()),
        ),
        x,
    )


@pytest.mark.parametrize("dtype", [torch.int32, torch.float32])
def test_powers_of_two(dtype, target):
    def fn(x, n):
        n = n.floor().clamp(-500, 500) - 3
        return torch.exp2(n), 2.0**n, torch.pow(torch.full_like(x, 2.0), n), torch.ldexp(x, n)

    n = torch.arange(-330, 330, device=target).view(20, 33).to(dtype)
    check(fn, hard(20, 33, device=target), n)


@pytest.mark.parametrize("rounding", [torch.floor, torch.ceil, torch.round])
def test_rounded_logarithms(rounding, target):
    powers = torch.tensor([2 ** (n / 2) for n in range(-298, 256)]).view(torch.int32)
    near = (powers[:, None] + torch.arange(-100, 100, dtype=torch.int32)).flatten()
    bits = torch.cat([near, torch.randint(-(2**31), 2**31, (50_000,)).int()])
    check(lambda x: rounding(x.log2()), torch.cat([bits.view(torch.float32), hard(64)]).to(target))


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_library_functions_of_every_16_bit_value(dtype, target):
    functions = [torch.exp, torch.exp2, torch.log2, torch.rsqrt, torch.sin, F.silu, lambda x: 2**x]
    x = every_value(dtype, target)[1:]
    # In some releases, the tail of a row is rounded differently from the rest.
    varies = not is_identical(torch.cat([part.rsqrt() for part in x.split(15)]), x.rsqrt())
    check(lambda x: [function(x) for function in functions], x, left=["aten.rsqrt"] * varies)


def test_a_strided_16_bit_rsqrt_is_eagers():
    x = every_value(torch.bfloat16, "cpu")[::2]
    assert_identical(torch.compile(lambda x: x.rsqrt() + 1, backend="qfuse")(x), x.rsqrt() + 1)


def test_powers_and_lerp(target):
    x, y, w = (hard(7, 67, device=target) for _ in range(3))
    check(
        lambda x, y, w: (x**3, x**-2, x**1, x.lerp(y, w), x.lerp(y, 0.3), x.lerp(y, 0.9)), x, y, w
    )


def test_packed_fp4_moves_as_bytes(target):
    def fn(x):
        packed = (x * 9).to(torch.uint8).view(torch.float4_e2m1fn_x2)
        return packed.t().contiguous(), packed.view(-1)[4:], packed.clone().view(torch.uint8) + 1

    check(fn, torch.rand(8, 32, device=target))


def test_backward_ops(device):
    def fn(x):
        return x[:, 1::2].relu() * x[2, :8] + x.max(0).values[3:11]

    x = torch.randn(4, 16, device=device, requires_grad=True)
    gradients = [torch.autograd.grad(each(x).sum(), x) for each in (qfuse.jit(fn), fn)]
    assert_identical(*gradients)


def test_what_only_looks_whole_or_alike_is_not():
    z, n = torch.tensor([1.5 + 0j]), torch.ones(64).bfloat16()
    for fn, x in (
        (lambda z: torch.exp2(z.abs()) * 3 + 1, z),
        (lambda n: [torch.pow(0.0, n) * 2, torch.pow(-0.0, n) * 2], n),
    ):
        assert_identical(torch.compile(fn, backend="qfuse")(x), fn(x))


def test_a_number_to_a_power_is_row_major(device):
    x = torch.randn(5, 3, device=device).t()
    check(lambda x: (2 ** x.round() * 3, 3 ** x.half() + 1, torch.ldexp(x, x.round())), x)


@pytest.mark.filterwarnings("ignore:An output with one or more elements was resized")
def test_the_strides_of_ldexp(device):
    def layouts(dtype):
        for a, b, c in ((2, 3, 4), (2, 1, 4), (1, 3, 1), (2, 0, 4)):
            base = (torch.randn(2 * a, b, c, device=device) * 4).to(dtype)
            turned = base.permute(2, 1, 0).contiguous().permute(2, 1, 0)
            yield from (base[:a], turned[::2], turned[:a, :1].expand(a, b, c))
            yield base[:1, :, :1].expand(a, b, c)

    for x, n in itertools.product(layouts(torch.float32), layouts(torch.int32)):
        if {x.shape[1], n.shape[1]} != {0, 3}:
            program, inputs, expected = one_op(torch.ops.aten.ldexp.Tensor, (x, n), {}, x.ldexp(n))
            with Tally() as tally:
                assert_identical(program(inputs), expected)
            assert tally.regions and not tally.fallbacks


def test_a_16_bit_rsqrt_of_no_dimensions_is_eagers():
    x = torch.tensor(9.8125).bfloat16()
    fused = traced(lambda x: x.rsqrt() * 2, x)
    for value in torch.linspace(9, 10, 17).bfloat16():
        assert_identical(fused(value), value.rsqrt() * 2)


@pytest.mark.parametrize("dtype", [torch.int32, torch.int64])
def test_the_strides_of_indexing(dtype, device):
    chooser = random.Random(0)

    def laid_out(shape):
        order = chooser.sample(range(len(shape)), len(shape))
        return torch.empty_permuted(shape, order, dtype=dtype, device=device).zero_()

    for _ in range(300):
        table = laid_out(chooser.choices([1, 1, 3], k=chooser.randint(1, 3)))
        shape = chooser.choices([0, 1, 1, 1, 2, 3], k=chooser.randint(0, 3))
        first = chooser.randrange(table.dim())
        count = chooser.randint(1, table.dim() - first)
        indices = [laid_out(shape[chooser.choice([0, 0, 1]) :]) for _ in range(count)]
        op, args = torch.ops.aten.index.Tensor, (table, [None] * first + indices)
        program, inputs, expected = one_op(op, args, {}, op(*args))
        assert_identical(program(inputs), expected)


def test_the_strides_of_empty_results(device):
    shapes = torch.empty(3, 0, 1, 0, device=device), torch.empty(1, 0, 6, device=device)[..., ::2]
    for op in (torch.ops.aten.isposinf.default, torch.ops.aten.frexp.Tensor):
        for x in shapes:
            program, inputs, expected = one_op(op, (x,), {}, op(x))
            assert_identical(program(inputs), expected)
