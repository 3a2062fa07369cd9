"""AMD Quark's `scaled_fake_quantize`, through its definition."""

import importlib
import os
import subprocess
import sys

import pytest
import torch
from conformance import assert_identical
from routes import DTYPES, check_hard, fallbacks_of, operands

from qfuse._tools.logs.standins import quark_op

INTEGERS = {
    "int2": (-2, 1),
    "uint2": (0, 3),
    "int3": (-4, 3),
    "int4": (-8, 7),
    "uint4": (0, 15),
    "int8": (-128, 127),
    "uint8": (0, 255),
    "int16": (-(2**15), 2**15 - 1),
    "uint16": (0, 2**16 - 1),
    "int32": (-(2**31), 2**31 - 1),
}
FP8 = {"fp8_e4m3": (-448, 448), "fp8_e5m2": (-57344, 57344)}
SMALL_FLOATS = {"fp4": (-6, 6), "fp6_e2m3": (-7.5, 7.5), "fp6_e3m2": (-28, 28)}
SCHEMES = ["per_tensor", "per_channel", "per_group"]


@pytest.fixture(scope="module")
def quark():
    """The real op. Its import builds an extension with `ninja`, and changes Dynamo's limits."""
    pytest.importorskip("quark")
    limits = ["recompile_limit", "accumulated_recompile_limit"]
    kept = {name: getattr(torch._dynamo.config, name) for name in limits}
    with pytest.MonkeyPatch.context() as patch, torch._dynamo.config.patch(kept):
        patch.setenv("QUARK_DISABLE_COMPILE", "1")
        patch.setenv("PATH", os.path.dirname(sys.executable), prepend=os.pathsep)
        importlib.import_module("quark.torch.kernel")
    return torch.ops.quark.scaled_fake_quantize


def quantizer(op, kinds, scheme, axis=None, mode=8):
    axis = (-1 if scheme == "per_group" else 0) if axis is None else axis

    def fn(x, scale, zero):
        ranges = [(kind, *map(float, (INTEGERS | FP8 | SMALL_FLOATS)[kind])) for kind in kinds]
        return [
            op(kind, x, scale, zero, axis, 32, low, high, mode, scheme, "None")
            for kind, low, high in ranges
        ]

    return fn


def quark_operands(scheme, device, dtype=torch.float32, rows=67):
    x, scale, zero = operands(device, dtype, shape=(rows * 4, 32))
    x, zero = x.view(rows, 128), zero % 2
    if scheme == "per_tensor":
        return x, scale[1].to(dtype), zero[1].clone()
    scale[:3] = torch.tensor([0.0, 1e-40, -1.0])
    if scheme == "per_channel":
        return x, scale[:rows].clone(), zero[:rows].clone()
    return x, scale.view(rows, 4).to(dtype), zero.view(rows, 4)


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("scheme", SCHEMES)
def test_every_type(quark, device, scheme, dtype):
    kinds = [*INTEGERS, *FP8] if dtype == torch.float32 else ["uint4", "int32", *FP8]
    check_hard(quantizer(quark, kinds, scheme), *quark_operands(scheme, device, dtype))


@pytest.mark.parametrize("mode", [2, 3])
def test_other_rounding_modes(quark, device, mode):
    x, scale, zero = quark_operands("per_tensor", device)
    fn = quantizer(quark, ["int8"], "per_tensor", mode=mode)
    check_hard(fn, x.t(), torch.full_like(scale, 0.5)[None], zero[None], kinds=["ties"])


@pytest.mark.parametrize(("scheme", "axis"), [("per_channel", 1), ("per_group", 0)])
def test_other_axes(quark, device, scheme, axis):
    x, scale, zero = quark_operands(scheme, device)
    fn = quantizer(quark, ["int4", "fp8_e4m3"], scheme, axis)
    check_hard(fn, x.t().contiguous(), scale, zero, kinds=["ties"])


def test_fp8_pads_the_last_group_of_changing_sizes(quark, device):
    fn = quantizer(quark, FP8, "per_group")
    compiled = torch.compile(fn, backend="qfuse", dynamic=True, fullgraph=True)
    for rows, columns in [(67, 128), (9, 128), (9, 100), (12, 101)]:
        x, *rest = quark_operands("per_group", device, rows=rows)
        assert fallbacks_of(compiled, fn, x[:, :columns].clone(), *rest) == []


@pytest.mark.parametrize(
    ("scheme", "dtype"), [*(("per_group", dtype) for dtype in DTYPES), ("per_channel", DTYPES[0])]
)
def test_fp4_and_fp6(quark, device, scheme, dtype):
    check_hard(quantizer(quark, SMALL_FLOATS, scheme), *quark_operands(scheme, device, dtype))


def test_fp4_and_fp6_on_every_bf16(quark):
    x = torch.arange(2**16).to(torch.int16).view(torch.bfloat16).float().view(-1, 32)
    fn, scale = quantizer(quark, SMALL_FLOATS, "per_group"), torch.ones(len(x), 1)
    assert fallbacks_of(torch.compile(fn, backend="qfuse"), fn, x, scale, scale) == []


def test_another_type_runs_in_pytorch(quark):
    def fn(x, scale, zero):
        return quark("float16", x, scale, zero, -1, 32, -6.0, 6.0, 8, "per_group", "None") * 2

    compiled = torch.compile(fn, backend="qfuse")
    (fallback,) = fallbacks_of(compiled, fn, *quark_operands("per_group", "cpu"))
    assert "doesn't cover these arguments" in fallback.reason


@pytest.mark.parametrize("scheme", SCHEMES)
def test_the_stand_in_for_replay_is_the_real_op(quark, scheme):
    args = quark_operands(scheme, "cpu")
    ours, theirs = (quantizer(op, ["int4", *FP8], scheme) for op in (quark_op(), quark))
    assert_identical(ours(*args), theirs(*args))


@pytest.mark.parametrize("scheme", SCHEMES)
def test_the_stand_in_for_replay_fuses(device, scheme):
    fn = quantizer(quark_op(), ["int4", *FP8], scheme)
    check_hard(fn, *quark_operands(scheme, device, torch.bfloat16), kinds=["ties", "nan"])


def test_a_release_that_rounds_differently_runs_in_pytorch():
    # Its op has the real one's name, so it needs a process without Quark.
    script = """
import torch, qfuse
library = torch.library.Library("quark", "DEF")
library.define(
    "scaled_fake_quantize(str quant_dtype, Tensor inputs, Tensor scale, Tensor zero_point,"
    " SymInt axis, SymInt group_size, float quant_min, float quant_max, SymInt round_mode,"
    " str qscheme, str mx_element_dtype) -> Tensor"
)
def halves_up(_kind, x, scale, zero, _axis, _group, low, high, *_rest):
    scale, zero = scale[:, None].clamp(min=2.0**-126), zero[:, None]
    return (((x * (1 / scale) + 0.5).floor() + zero).clamp(low, high) - zero) * scale
library.impl("scaled_fake_quantize", halves_up, "CPU")
op = torch.ops.quark.scaled_fake_quantize
fn = lambda *args: op("int4", *args, 0, 0, -8.0, 7.0, 8, "per_channel", "None") * 2
args = torch.arange(16.0).view(2, 8) / 2, torch.ones(2), torch.zeros(2, dtype=torch.int32)
recorded = qfuse.jit(fn)
assert all(recorded(*args).equal(fn(*args)) for _ in range(2))
print(*qfuse.explain(recorded, *args).fallbacks)
"""
    ran = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True)
    assert "disagrees with the installed op" in ran.stdout, ran.stderr
