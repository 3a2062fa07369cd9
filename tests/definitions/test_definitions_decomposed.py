"""The `quantized_decomposed` ops, through their definitions."""

import pytest
import torch
import torch.ao.quantization.fx._decomposed  # It registers the ops.
from routes import DTYPES, FINITE, check_hard, fallbacks_of, operands, routes

ops = torch.ops.quantized_decomposed
# A NaN has no integer code.
WITHOUT_NAN = [*FINITE, "infinities"]
INT8 = (-128, 127, torch.int8)


@pytest.mark.parametrize("dtype", DTYPES)
def test_per_tensor(device, dtype):
    def fn(x, scale, zero, low, high):
        forms = [
            (ops.quantize_per_tensor.default, ops.dequantize_per_tensor.default, (0.073, 3, *INT8)),
            (
                ops.quantize_per_tensor.tensor,
                ops.dequantize_per_tensor.tensor,
                (scale, zero, *INT8),
            ),
            (
                ops.quantize_per_tensor.tensor2,
                ops.dequantize_per_tensor.tensor2,
                (scale.double() / 7, zero + 301, low, high, torch.int16),
            ),
        ]
        results = []
        for quantize, dequantize, rest in forms:
            codes = quantize(x, *rest)
            results += [codes, dequantize(codes, *rest), dequantize(codes, *rest, out_dtype=dtype)]
        return results

    x, scale, zero = operands(device, dtype)
    low, high = (torch.tensor(end, device=device) for end in (-3000, 3000))
    check_hard(fn, x.t(), scale[:1].clone(), zero[1].long(), low, high, kinds=WITHOUT_NAN)


@pytest.mark.parametrize("dtype", [torch.float8_e4m3fn, torch.float8_e5m2])
def test_per_tensor_to_fp8(device, dtype):
    def fn(x):
        codes = ops.quantize_per_tensor(x, 0.1, 0, -448, 448, dtype)
        return codes, ops.dequantize_per_tensor(codes, 0.1, 0, -448, 448, dtype)

    check_hard(fn, operands(device)[0])


@pytest.mark.parametrize(("dtype", "axis"), [*zip(DTYPES, (0, 1, -1), strict=True)])
def test_per_channel(device, dtype, axis):
    def fn(x, scale, zero):
        codes = ops.quantize_per_channel(x, scale, zero, axis, *INT8)
        wide = ops.quantize_per_channel(x, scale.double(), zero.long(), axis, 0, 15, torch.uint8)
        return (
            wide,
            ops.dequantize_per_channel(codes, scale.double(), zero, axis, *INT8),
            ops.dequantize_per_channel(codes, scale, None, axis, *INT8, out_dtype=dtype),
        )

    check_hard(fn, *operands(device, dtype, shape=(5, 13, 67), axis=axis), kinds=WITHOUT_NAN)


@pytest.mark.parametrize("dtype", DTYPES)
def test_per_token(device, dtype):
    def fn(x):
        scale, zero = ops.choose_qparams_per_token_asymmetric(x, torch.int8)
        codes = ops.quantize_per_token(x, scale, zero, *INT8)
        values = ops.dequantize_per_token(codes, scale, zero, *INT8, dtype)
        return scale, zero, values, ops.choose_qparams_per_token(x, torch.int8)

    check_hard(fn, operands(device, dtype, shape=(5, 13, 67))[0], kinds=FINITE[:3])


def in_groups(x, scale, zero, group=32):
    rest = -8, 7, torch.int8, group
    codes = ops.quantize_per_channel_group(x, scale, zero, *rest)
    return (
        ops.dequantize_per_channel_group(codes, scale, zero, *rest, x.dtype),
        ops.dequantize_per_channel_group(codes, scale, None, *rest, torch.float32),
    )


def group_operands(device, dtype=torch.float32, rows=67):
    x, scale, zero = operands(device, dtype, shape=(rows * 4, 32))
    return x.view(rows, 128), scale.view(rows, 4).to(dtype), (zero.view(rows, 4) - 8).to(dtype)


@pytest.mark.parametrize("dtype", DTYPES)
def test_per_group(device, dtype):
    check_hard(in_groups, *group_operands(device, dtype), kinds=WITHOUT_NAN)


def test_a_group_may_be_longer_than_a_row(device):
    x, scale, zero = operands(device)
    check_hard(lambda *args: in_groups(*args, 256), x, scale[:, None], zero[:, None], kinds=[])


def test_groups_with_changing_sizes(device):
    compiled = torch.compile(in_groups, backend="qfuse", dynamic=True, fullgraph=True)
    for rows in (67, 9):
        assert fallbacks_of(compiled, in_groups, *group_operands(device, rows=rows)) == []


def test_nan_in_a_group_raises():
    x, *rest = group_operands("cpu")
    for compiled in routes(in_groups, x, *rest):
        with pytest.raises((AssertionError, RuntimeError), match="must not contain NaNs"):
            compiled(x.masked_fill(x > 9, torch.nan), *rest)


@pytest.mark.parametrize("dtype", DTYPES)
def test_choosing_parameters(device, dtype):
    def fn(x):
        return (
            ops.choose_qparams.tensor(x, -128, 127, 1e-4, torch.int8),
            ops.choose_qparams.tensor(x.abs() / 1e4, 0, 255, 1e-4, torch.uint8),
            ops.choose_qparams_symmetric.tensor(x, -127, 127, 1e-4, torch.int8),
            ops.choose_qparams_symmetric.tensor(x, 0, 255, 1e-4, torch.uint8),
        )

    check_hard(fn, operands(device, dtype)[0], kinds=FINITE)


def test_fake_quantization_and_conversion(device):
    def fn(x, scale, zero):
        values = ops.fake_quant_per_channel(x, scale, zero, 0, 0, 15)
        return values, ops.convert_element_type.no_fuse(x, torch.bfloat16)

    check_hard(fn, *operands(device))
