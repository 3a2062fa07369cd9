"""Library functions and their neighbours have eager's bits, in each of eager's loops."""

from functools import partial

import pytest
import torch
import torch.nn.functional as F
from conformance import assert_identical, every_value
from followed import FLOATS, assert_followed, problem, threads

import qfuse

by_dtype = pytest.mark.parametrize("dtype", FLOATS, ids=str)
FUNCTIONS = [
    *(torch.sqrt, torch.exp, torch.exp2, torch.expm1, torch.log, torch.log2, torch.log1p),
    *(torch.tanh, torch.erf, torch.sin, torch.cos, torch.sigmoid, F.silu, F.softplus),
    partial(F.softplus, beta=2.5, threshold=3),
    partial(F.gelu, approximate="tanh"),
    *(partial(torch.pow, exponent=n) for n in (2.4, -0.3, 0, 4, -7, 1 / 3)),
    partial(torch.pow, 1.7),
]


def values(dtype, device):
    if dtype.itemsize == 2:
        return every_value(dtype, device)[torch.randperm(2**16, device=device)]
    wide = every_value(torch.bfloat16, device)[::3].double() * 1.001
    mixed = torch.cat(
        [wide, torch.randn(2**16 - len(wide), dtype=torch.float64, device=device) * 4]
    )
    return mixed[torch.randperm(2**16, device=device)].to(dtype)


def layouts(x):
    return x, x[:-5], x[::2], x.view(-1, 128)[:, :77], x.view(-1, 64).t(), x[:3], x[0]


@by_dtype
def test_functions(target, dtype):
    x = values(dtype, target)
    assert_followed((fn, x) for fn in FUNCTIONS)


@pytest.mark.parametrize("count", [1, 3])
def test_functions_in_every_kind_of_loop(count):
    x = values(torch.float32, "cpu").repeat(2)
    with threads(count):
        assert_followed((fn, view) for fn in FUNCTIONS[7:] for view in layouts(x))


def assert_always_identical(fn, make, calls=60):
    """A few elements seldom differ, so it takes many calls to see it."""
    fused = qfuse.jit(fn)
    for _ in range(calls):
        args = make()
        assert_identical(fused(*args), fn(*args))


@pytest.mark.filterwarnings("error:qfuse")
@pytest.mark.parametrize("shape", [(), (1,), (1, 1), (3,)], ids=str)
@pytest.mark.parametrize("fn", [F.gelu, *FUNCTIONS[11:]])
def test_functions_of_very_few_elements(fn, shape):
    assert_always_identical(lambda x: fn(x * 2), lambda: [torch.rand(shape)])


@pytest.mark.filterwarnings("error:qfuse")
@pytest.mark.parametrize("single", [(), (1,), (1, 1)], ids=str)
@pytest.mark.parametrize("shape", [(1,), (1, 1), (33,), (1, 130)], ids=str)
def test_powers_and_quotients_by_a_single_element(shape, single, device):
    def fn(x, y):
        narrow = (x * 100).bfloat16(), y.bfloat16().expand(torch.broadcast_shapes(shape, single))
        return (
            x**y,
            y**x,
            narrow[0] // narrow[1],
            narrow[0].div(y.bfloat16(), rounding_mode="trunc"),
        )

    assert_always_identical(
        fn, lambda: [torch.rand(s, device=device) + 0.1 for s in (shape, single)]
    )


def test_a_repeated_divisor_that_is_converted_is_no_single_element(device):
    def make():
        return torch.randn(512, device=device).bfloat16() * 900, torch.randint(3, 99, [1]).to(
            device
        )

    assert_always_identical(lambda x, n: x // n.int().expand(512), make, calls=20)


@pytest.mark.parametrize("exponent", [65536.0, -1e6, -15.5])
def test_a_large_power_of_values_near_one(exponent, device):
    assert_followed([(lambda x: x**exponent, 1 + torch.randn(100, 257, device=device) / exponent)])


@pytest.mark.filterwarnings("error:qfuse")
@pytest.mark.parametrize(
    "out", [lambda: torch.empty(100, 32), lambda: torch.empty(100, 64)[:, ::2]]
)
@pytest.mark.parametrize("is_turned", [False, True])
def test_the_layout_of_out_chooses_the_loop(out, is_turned):
    def make():
        return [torch.randn(32, 100).t() if is_turned else torch.randn(100, 32)]

    assert_always_identical(lambda x: torch.sigmoid(x * 2, out=out()) + 1, make, calls=3)


@by_dtype
def test_gelu(device, dtype):
    """oneDNN has other formulas on some processors, and then it stays in PyTorch."""
    x = values(dtype, device)
    assert "WRONG" not in (problem(F.gelu, x) or "")
    with torch.backends.mkldnn.flags(enabled=False, allow_tf32=None):
        assert_followed((F.gelu, view) for view in layouts(x)[:4])


@by_dtype
def test_powers_of_tensors(device, dtype):
    x, y = values(dtype, device), values(dtype, device)
    pairs = [(x, y), (x.abs()[:-3], y[:-3] / 4), (x[::2], y[::2]), (x.view(-1, 64), y[:64])]
    pairs.append((x.view(-1, 64).abs(), y[:1024, None]))
    assert_followed((torch.pow, *pair) for pair in pairs)


def test_powers_of_integers(target):
    x = torch.arange(-100, 100, device=target)
    assert_followed(
        (partial(torch.pow, exponent=n), x.to(dtype))
        for n in (0, 3, 13)
        for dtype in (torch.int8, torch.int64)
    )


@by_dtype
def test_rounding_divisions(device, dtype):
    x, y = values(dtype, device), values(dtype, device)
    quotients = [torch.floor_divide, partial(torch.div, rounding_mode="trunc")]
    by_number = [partial(fn, other=-1.3) for fn in (*quotients, torch.remainder, torch.fmod)]
    assert_followed([*((fn, x, y) for fn in quotients), *((fn, x) for fn in by_number)])


@by_dtype
def test_scaled_sums_and_decimals(device, dtype):
    operands = [values(dtype, device) for _ in range(3)]
    scaled = [partial(fn, value=n) for fn in (torch.addcmul, torch.addcdiv) for n in (1, -0.013)]
    rounded = [partial(torch.round, decimals=n) for n in (2, 0, -1, 3)]
    assert_followed([*((fn, *operands) for fn in scaled), *((fn, operands[0]) for fn in rounded)])


@by_dtype
def test_linspace(device, dtype):
    def scaled(x, ends):
        return x * torch.linspace(*ends, len(x), dtype=dtype, device=device)

    cases = [((0.5, 1), 20), ((-3.3, 7), 1001), ((2, 1), 1), ((0.1, -0.7), 2)]
    assert_followed(
        (partial(scaled, ends=ends), torch.ones(n, dtype=dtype, device=device)) for ends, n in cases
    )


def test_roll(target):
    x = torch.randn(6, 20, 32, device=target)
    shifts = [(3, 2), (-1, 0), ((1, 25), (0, 1)), (7, ()), (32, -1), (16, 2)]
    assert_followed((lambda x, by=by: x.roll(*by) + 1, view) for by in shifts for view in (x, x.mT))


@pytest.mark.parametrize("dtype", [torch.int32, torch.int64, torch.uint8], ids=str)
def test_integer_scatter_add(target, dtype):
    def packed(words, places, codes):
        return words.scatter_add(1, places, codes * 77)

    def case(width, count):
        words, codes = (
            torch.randint(0, 200, (50, n), device=target).to(dtype) for n in (width, count + 2)
        )
        return packed, words, torch.randint(0, width, (50, count), device=target), codes

    assert_followed([case(3, 32), case(100, 5), case(1, 1)])
