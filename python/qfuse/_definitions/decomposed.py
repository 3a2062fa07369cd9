"""The `quantized_decomposed` ops, which PyTorch 2 export quantization puts in graphs.

`fake_quant_per_channel` is missing because it is never opaque: tracing sees the ops inside it.
"""

import math
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor

from qfuse._definitions import samples
from qfuse._definitions.arithmetic import round_then_add, sizes
from qfuse._graph.registry import Samples, register

_Dtype = torch.dtype


def _is_number(value: Any) -> bool:
    return isinstance(value, int | float)


def _quantize_tensor(x: Tensor, scale: Any, zero: Any, low: Any, high: Any, dtype: _Dtype) -> Any:
    """Each parameter is a number, or a tensor that the op reads as one."""
    if not _is_number(scale):
        scale, zero = scale.reshape([]).double(), zero.reshape([]).float()
        torch._assert_async(scale.ne(0), "ZeroDivisionError")
        inverse = scale.reciprocal().float()
    elif scale == 0:
        return NotImplemented
    else:
        inverse = 1 / scale
    if not _is_number(low):
        limits: Any = torch.finfo(dtype) if dtype.is_floating_point else torch.iinfo(dtype)
        low, high = low.reshape([]).double(), high.reshape([]).double()
        fits = (low >= limits.min) & (high <= limits.max)
        torch._assert_async(fits, "quant_min or quant_max is out of bounds for the dtype")
        low, high = low.float(), high.float()
    return round_then_add(x.float(), inverse, zero).clamp(low, high).to(dtype)


def _dequantize_tensor(
    codes: Tensor, scale: Any, zero: Any, *_range: Any, out_dtype: _Dtype | None
) -> Any:
    dtype = out_dtype or torch.float32
    if _is_number(scale):
        return (codes.to(dtype) - zero) * scale
    # The op reads numbers. Beside 16 bits, only the CPU rounds one, and only to subtract it.
    wide = torch.float64 if dtype == torch.float64 else torch.float32
    zero = zero.reshape([]).to(dtype if codes.device.type == "cpu" else wide).to(wide)
    steps = (codes.to(dtype).to(wide) - zero).to(dtype)
    return (steps.to(wide) * scale.reshape([]).to(wide)).to(dtype)


def _leading(vector: Tensor, scale: Tensor, rank: int) -> Tensor:
    return vector.view([scale.size(0)] + [1] * (rank - 1))


def _quantize_channels(
    x: Tensor, scale: Tensor, zero: Tensor, axis: int, low: int, high: int, dtype: _Dtype
) -> Any:
    if not (-x.ndim <= axis < x.ndim and scale.ndim):
        return NotImplemented
    inverse, zero = _leading(scale, scale, x.ndim).reciprocal(), _leading(zero, scale, x.ndim)
    codes = round_then_add(x.float().transpose(0, axis), inverse, zero)
    return codes.clamp(low, high).transpose(0, axis).to(dtype)


def _dequantize_channels(
    codes: Tensor, scale: Tensor, zero: Any, axis: int, *_range: Any, out_dtype: _Dtype | None
) -> Any:
    if not (-codes.ndim <= axis < codes.ndim and scale.ndim):
        return NotImplemented
    steps = codes.transpose(0, axis)
    steps = steps if zero is None else steps - _leading(zero, scale, codes.ndim)
    values = steps * _leading(scale, scale, codes.ndim)
    return values.to(out_dtype or torch.float32).transpose(0, axis)


def _codes(x: Tensor, scale: Tensor, zero: Tensor, low: int, high: int, dtype: _Dtype) -> Tensor:
    """Tokens and groups take the zero point before they are rounded."""
    return (x * scale.reciprocal() + zero).round().clamp(low, high).to(dtype)


def _quantize_tokens(x: Tensor, scale: Tensor, zero: Tensor, *rest: Any) -> Any:
    fits = math.prod(x.shape[:-1]) == scale.numel() == zero.numel()
    return _codes(x, scale, zero, *rest) if fits else NotImplemented


def _dequantize_tokens(codes: Tensor, scale: Tensor, zero: Tensor, *rest: Any) -> Tensor:
    return ((codes - zero) * scale).to(rest[-1])


def _in_groups(x: Tensor, scale: Tensor, group: int) -> Tensor | None:
    """A row for each group. A lone group may be shorter than its stated size."""
    if group <= 1 or x.ndim != 2 or scale.ndim == 0:
        return None
    if scale.shape[-1] == 1 and x.shape[1] < group:
        return x.reshape([-1, x.size(1)])
    return x.reshape([-1, group]) if x.shape[1] % group == 0 else None


def _quantize_groups(
    x: Tensor, scale: Tensor, zero: Tensor, low: int, high: int, dtype: _Dtype, group: int
) -> Any:
    if (groups := _in_groups(x, scale, group)) is None:
        return NotImplemented
    torch._assert_async(groups.eq(groups).all(), "the tensor to quantize must not contain NaNs")
    codes = _codes(groups, scale.reshape([-1, 1]), zero.reshape([-1, 1]), low, high, dtype)
    return codes.reshape(sizes(x))


def _dequantize_groups(codes: Tensor, scale: Tensor, zero: Any, *rest: Any) -> Any:
    group, dtype = rest[-2:]
    if (groups := _in_groups(codes, scale, group)) is None:
        return NotImplemented
    steps = groups - (0 if zero is None else zero.reshape([-1, 1]))
    return (steps * scale.reshape([-1, 1])).reshape(sizes(codes)).to(dtype)


def _range_with_zero(x: Tensor, dims: list[int]) -> tuple[Tensor, Tensor]:
    least, greatest = x.amin(dims, keepdim=True), x.amax(dims, keepdim=True)
    origin = torch.zeros_like(least)
    return torch.minimum(least, origin), torch.maximum(greatest, origin)


def _choose(x: Tensor, low: int, high: int, smallest: float, _dtype: _Dtype) -> Any:
    least, greatest = (end.reshape([1]) for end in _range_with_zero(x, []))
    scale = ((greatest - least) / float(high - low)).float().clamp(min=smallest)
    zero = low - (least / scale).round().to(torch.int32)
    return scale.double(), zero.clamp(low, high).to(torch.int64)


def _choose_symmetric(x: Tensor, low: int, high: int, smallest: float, dtype: _Dtype) -> Any:
    peak = x.abs().amax([]).reshape([1])
    scale = (peak / ((high - low) / 2)).float().clamp(min=smallest)
    middle = 128 if dtype == torch.uint8 else 0
    return scale.double(), torch.full_like(scale, middle, dtype=torch.int64)


def _choose_for_tokens(x: Tensor, _dtype: _Dtype) -> Any:
    peak = x.abs().amax([-1], keepdim=True)
    scale = (peak.float() if x.dtype == torch.float16 else peak).clamp(min=1e-5) / 127
    return scale, torch.zeros_like(scale)


def _choose_for_tokens_asymmetric(x: Tensor, _dtype: _Dtype) -> Any:
    least, greatest = _range_with_zero(x, [-1])
    scale = ((greatest - least) / 255.0).clamp(min=torch.finfo(torch.float32).eps)
    first, last = least / scale, greatest / scale
    zero = torch.where((first + -128) + (last + 127) > 0, -128 - first, 127 - last)
    return scale.double(), zero.clamp(-128, 127).round().to(torch.int64)


def _convert(x: Tensor, dtype: _Dtype) -> Tensor:
    return x.clone() if x.dtype == dtype else x.to(dtype)


def _tensor_samples(
    x: Any, scale: Any, zero: Any, low: Any, high: Any, dtype: _Dtype
) -> Iterator[tuple[Any, ...]]:
    bounds: list[Any] = [low, high] if _is_number(low) else [0, 100]
    rows = samples.rows(x, scale, zero, *bounds)
    if not _is_number(low):
        pairs = zip(bounds, (low, high), strict=True)
        bounds = [torch.tensor(end, dtype=like.dtype, device=x.device) for end, like in pairs]
    for row, step, offset in rows.each():
        parameters = (step.item(), offset.item()) if _is_number(scale) else (step, offset)
        yield row, *parameters, *bounds, dtype


def _channel_samples(x: Any, scale: Any, zero: Any, _axis: int, *rest: Any) -> Iterator[Any]:
    rows = samples.rows(x, scale, zero, *rest[:2])
    yield rows.x, rows.scale, None if zero is None else rows.zero, 0, *rest


def _token_samples(x: Any, scale: Any, zero: Any, *rest: Any) -> Iterator[tuple[Any, ...]]:
    rows = samples.rows(x, scale, zero, *rest[:2])
    yield rows.x, rows.scale[:, None], None if zero is None else rows.zero[:, None], *rest


def _group_samples(*args: Any) -> Iterator[tuple[Any, ...]]:
    for x, *rest in _token_samples(*args):
        yield x[:, 1:].contiguous(), *rest[:5], samples.COLUMNS - 1, *rest[6:]


def _data_samples(x: Any, *rest: Any) -> Iterator[tuple[Any, ...]]:
    values = samples.rows(x, None, None, 0, 0).x
    ordinary = values[:, samples.ORDINARY :].contiguous()
    parts = [
        values,
        values[:, 1:],
        ordinary,
        ordinary[:, :40],
        ordinary[:, 70:],
        ordinary[:, 62:63],
    ]
    yield from ((part.contiguous(), *rest) for part in parts)


_OPS: dict[str, tuple[Any, Samples]] = {
    "quantize_per_tensor": (_quantize_tensor, _tensor_samples),
    "dequantize_per_tensor": (_dequantize_tensor, _tensor_samples),
    "quantize_per_channel": (_quantize_channels, _channel_samples),
    "dequantize_per_channel": (_dequantize_channels, _channel_samples),
    "quantize_per_token": (_quantize_tokens, _token_samples),
    "dequantize_per_token": (_dequantize_tokens, _token_samples),
    "quantize_per_channel_group": (_quantize_groups, _group_samples),
    "dequantize_per_channel_group": (_dequantize_groups, _group_samples),
    "choose_qparams": (_choose, _data_samples),
    "choose_qparams_symmetric": (_choose_symmetric, _data_samples),
    "choose_qparams_per_token": (_choose_for_tokens, _data_samples),
    "choose_qparams_per_token_asymmetric": (_choose_for_tokens_asymmetric, _data_samples),
    "convert_element_type": (_convert, _data_samples),
}
for _name, (_fn, _samples) in _OPS.items():
    _varied = "scale zero_point axis group_size"
    register(f"quantized_decomposed.{_name}", [_fn], _samples, _varied)
