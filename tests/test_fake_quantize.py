"""ATen's and Quark's opaque fake-quantization ops, through their definitions."""

import subprocess
import sys

import pytest
import torch
from conformance import assert_identical, call_fused, check, run_fused

import qfuse
from qfuse import _definitions
from qfuse._verify.hard import KINDS, hardened

DTYPES = [torch.float32, torch.bfloat16, torch.float16]


def operands(device, dtype=torch.float32, shape=(67, 131), axis=0):
    scale = torch.rand(shape[axis], device=device) + 0.05
    zero = torch.randint(0, 16, (shape[axis],), dtype=torch.int32, device=device)
    return (torch.randn(shape, device=device) * 4).to(dtype), scale, zero


def check_hard(fn, x, *rest):
    compiled = torch.compile(fn, backend="qfuse")
    for kind in KINDS:
        hard = torch.empty_like(x).copy_(hardened(x, kind))
        assert_identical(call_fused(compiled, hard, *rest), fn(hard, *rest))
    assert qfuse.explain(fn, x, *rest).fallbacks == []


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("axis", [0, 1])
def test_aten_per_channel(target, dtype, axis):
    def fn(x, scale, zero):
        return torch.ops.aten.fake_quantize_per_channel_affine_cachemask(
            x.t(), scale, zero - 8, 1 - axis, -8, 7
        )

    check_hard(fn, *operands(target, dtype, axis=axis))


@pytest.mark.parametrize("dtype", DTYPES)
def test_aten_per_tensor(target, dtype):
    check_hard(
        lambda x: torch.fake_quantize_per_tensor_affine(x, 0.073, -3, -128, 127),
        operands(target, dtype)[0],
    )


def per_channel(x, scale, zero):
    return torch.fake_quantize_per_channel_affine(x, scale, zero, 0, 0, 15)


def test_the_gradient_is_masked(device):
    x, scale, zero = operands(device)
    x.requires_grad_()
    gradients = [
        torch.autograd.grad(y, x, x.detach())
        for y in (run_fused(per_channel, x, scale, zero), per_channel(x, scale, zero))
    ]
    assert_identical(*gradients)
    assert (gradients[0][0] == 0).any()


@pytest.mark.parametrize("target", ["avx512", "avx2", "portable"], indirect=True)
def test_a_zero_point_out_of_range_raises(target):
    x, scale, zero = operands(target)
    zero[-1] = 16
    with pytest.raises(RuntimeError, match="`zero_point` must be between"):
        run_fused(per_channel, x, scale, zero)


@pytest.mark.parametrize("device", ["cuda"], indirect=True)
def test_a_zero_point_out_of_range_is_a_device_assertion(device):
    # The assertion ends the CUDA context, so it gets a process of its own.
    script = """
import torch
fn = lambda *args: torch.fake_quantize_per_channel_affine(*args, 0, 0, 15)
fn = torch.compile(fn, backend="qfuse")
fn(torch.ones(2, 8).cuda(), torch.ones(2).cuda(), torch.tensor([0, 16], dtype=torch.int32).cuda())
torch.cuda.synchronize()
"""
    ran = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True)
    assert ran.returncode != 0
    assert "`zero_point` must be between" in ran.stdout + ran.stderr


def test_a_float_zero_point_runs_in_pytorch(device):
    x, scale, zero = operands(device)
    check(lambda *args: per_channel(*args) * 2, x, scale, zero.float())
    (fallback,) = qfuse.explain(per_channel, x, scale, zero.float()).fallbacks
    assert "no definition that covers" in fallback.reason


class QuarkStandIn:
    """Registers an op with Quark's schema, and the arithmetic of its release 0.13."""

    def __init__(self):
        self.rounds = torch.round
        self.library = torch.library.Library("quark", "FRAGMENT")
        self.library.define(
            "scaled_fake_quantize(str quant_dtype, Tensor inputs, Tensor scale, Tensor zero_point,"
            " SymInt axis, SymInt group_size, float quant_min, float quant_max, SymInt round_mode,"
            " str qscheme, str mx_element_dtype) -> Tensor"
        )
        self.library.impl("scaled_fake_quantize", self.run, "CompositeExplicitAutograd")
        self.library.impl("scaled_fake_quantize", lambda _, x, *rest: torch.empty_like(x), "Meta")

    def run(self, _dtype, x, scale, zero, axis, group_size, low, high, _mode, scheme, _element):
        if scheme == "per_group":
            scale, zero = (
                t.view(len(x), -1).repeat_interleave(group_size, -1) for t in (scale, zero)
            )
        elif axis == 0:
            scale, zero = scale[:, None], zero[:, None]
        scale = scale.float().clamp(min=2.0**-126)
        codes = (self.rounds(x.float() * (1 / scale)) + zero).clamp(int(low), int(high))
        return ((codes - zero) * scale).to(x.dtype)


@pytest.fixture(scope="module")
def _registered():
    return QuarkStandIn()


@pytest.fixture
def quark(_registered):
    _registered.rounds = torch.round
    _definitions._trusted.cache_clear()
    return _registered


def quark_per_channel(x, scale, zero):
    return torch.ops.quark.scaled_fake_quantize(
        "int4", x, scale, zero, 0, 0, 0.0, 15.0, 0, "per_channel", "haha"
    )


@pytest.mark.parametrize("dtype", DTYPES)
def test_quark_per_channel(quark, target, dtype):
    x, scale, zero = operands(target, dtype)
    scale[:3] = torch.tensor([0.0, 1e-40, -1.0])
    check_hard(quark_per_channel, x, scale, zero)
    (kernel,) = qfuse.explain(quark_per_channel, x, scale, zero).kernels
    assert kernel.ops == ["quark.scaled_fake_quantize"]


def test_quark_per_group(quark, target):
    def fn(x, scale, zero):
        return torch.ops.quark.scaled_fake_quantize(
            "uint4", x, scale, zero, -1, 32, 0.0, 15.0, 8, "per_group", "None"
        )

    x, scale, zero = operands(target, torch.bfloat16, shape=(67 * 4, 32))
    check_hard(fn, x.view(67, 128), scale.view(67, 4), zero.view(67, 4))


def test_a_quark_release_that_rounds_differently_runs_in_pytorch(quark, device):
    quark.rounds = lambda x: (x + 0.5).floor()
    args = operands(device)
    check(lambda *args: quark_per_channel(*args) * 2, *args)
    (fallback,) = qfuse.explain(quark_per_channel, *args).fallbacks
    assert fallback.op == "quark.scaled_fake_quantize"
