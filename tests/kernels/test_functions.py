"""Divisions over the whole range, and the fast mode's accuracy."""

import pytest
import torch
import torch.nn.functional as F
from conformance import assert_identical, call_fused, check, every_value, run_fused
from routes import ROUTES, by_both_routes

import qfuse


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_division_by_a_shared_divisor(target, dtype):
    """Every bf16 dividend, or random bits, over divisors from all through the range."""
    divisors = torch.randint(0, 2**31, (250,)).int().view(torch.float32)
    edges = torch.tensor(
        [0.0, -0.0, -3.0, 2.0**-60, 2.0**60, torch.inf, 1e-45, 2 - 2**-23, 3.0, 7 / 448]
    )
    divisors = torch.cat([divisors, edges, torch.rand(50) + 0.01])[:, None].to(target)
    x = every_value(torch.bfloat16, target).float().expand(len(divisors), -1).contiguous()
    if dtype == torch.float32:
        x.view(torch.int32).add_(torch.randint_like(x.view(torch.int32), 2**16))
    x = x.to(dtype)
    for fn in (
        lambda x, s: x / s,
        lambda x, s: (x / s).round(),
        lambda x, s: (x / s).clamp(-448, 448).to(torch.float8_e4m3fn),
        lambda x, s: x / (s.double() / 3),
    ):
        check(fn, x, divisors)


FUNCTIONS = [
    torch.exp,
    torch.exp2,
    torch.log,
    torch.log2,
    torch.tanh,
    torch.erf,
    torch.sqrt,
    torch.rsqrt,
    torch.sigmoid,
    F.silu,
]


@pytest.mark.parametrize("function", FUNCTIONS)
def test_fast_functions_are_within_a_few_steps(target, function):
    x = every_value(torch.bfloat16, target).float()
    x = torch.cat(
        [x, torch.randn(50_000, device=target) * 3, torch.rand(50_000, device=target) * 2]
    )
    actual = run_fused(lambda x: function(x), x, mode="fast")
    exact, eager = function(x.double()), function(x)
    finite = eager.isfinite()
    assert_identical(actual[~finite], eager[~finite])
    # Eager's own sigmoid and silu give 0 where the exponential overflows.
    step = exact.abs() * 2**-23 + (2**-149 if function not in (torch.sigmoid, F.silu) else 2**-120)
    assert ((actual - exact).abs() / step)[finite].max() <= 2.5


@pytest.mark.parametrize(
    "fn",
    [
        lambda x: x.sum(0),
        lambda x: x.mean(),
        lambda x: x.var(-1),
        lambda x: torch.linalg.vector_norm(x, dim=1),
        lambda x: F.gelu(x),
        lambda x: F.gelu(x, approximate="tanh"),
    ],
)
def test_fast_mode_is_close_to_f64(target, fn):
    compiled = torch.compile(fn, backend="qfuse", mode="fast")
    for shape in ((301, 1031), (3, 200_003)):
        x = torch.randn(shape, device=target) + 1
        exact = fn(x.double())
        assert (call_fused(compiled, x) - exact).norm() <= 3e-7 * exact.norm()


@by_both_routes
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("kind", [torch.nn.LayerNorm, torch.nn.RMSNorm])
@torch.no_grad()
def test_a_norm_joins_its_quantizer_only_in_the_fast_mode(kind, dtype, route, device):
    norm = kind((3, 344), device=device, dtype=dtype)
    x = torch.randn(37, 3, 344, device=device, dtype=dtype) * 3 + 100
    for weights in norm.parameters():
        weights.normal_()

    def fn(x):
        normed = norm(x)
        return normed, normed.abs().amax((1, 2))

    assert_identical(ROUTES[route](fn)(x), fn(x))
    with torch.inference_mode():
        assert_identical(ROUTES[route](fn)(x), fn(x))
    fast = ROUTES[route](fn, mode="fast")
    torch.testing.assert_close(fast(x), fn(x), rtol=2 * torch.finfo(dtype).eps, atol=1e-4)
    report = qfuse.explain(fast, x)
    assert (len(report.kernels), report.fallbacks) == (1, [])


@by_both_routes
@pytest.mark.parametrize("kind", [torch.nn.LayerNorm, torch.nn.RMSNorm])
def test_a_fused_norm_saves_what_its_gradient_needs(kind, route, device):
    norm, (x, tangent) = kind(96, device=device), torch.randn(2, 5, 96, device=device)
    x.requires_grad_()
    fused = ROUTES[route](lambda x: norm(x * 3) * 2, mode="fast")
    fused(x)
    results = call_fused(fused, x), norm(x * 3) * 2
    gradients = (torch.autograd.grad(y, [x, *norm.parameters()], tangent) for y in results)
    torch.testing.assert_close(*gradients, rtol=1e-4, atol=1e-4)


@pytest.mark.parametrize("count", [1, 4096])
def test_an_integer_clamp_holds_whatever_nan_was_cast_to(count, target):
    def fn(x):
        return x.int().clamp(1, 200).byte()

    x = torch.full((count,), torch.nan, device=target)
    assert_identical(run_fused(fn, x), fn(x))
