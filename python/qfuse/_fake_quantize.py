"""What the fake-quantization ops of ATen and AMD Quark compute, in plain PyTorch."""

import struct
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

# Up to this size, f32 holds every code and every difference of two.
_EXACT_CODES = 2**23
_INT64_END = 2.0**63
_QUARK_INTEGERS = frozenset(
    ["int2", "uint2", "int3", "int4", "uint4", "int8", "uint8", "int16", "uint16", "int32"]
)


def _along(vector: Tensor, x: Tensor, rank: int, axis: int) -> Tensor:
    """The view fails unless the vector has an element for each index of the axis."""
    return vector.view([x.size(axis) if dim == axis else 1 for dim in range(rank)])


def _is_per_index(x: Tensor, axis: int, *vectors: Tensor) -> bool:
    return 0 <= axis < x.ndim and all(v.ndim == 1 and v.device == x.device for v in vectors)


def _aten_results(
    x: Tensor, codes: Tensor, scale: Any, zero: Any, low: int, high: int, product: torch.dtype
) -> tuple[Tensor, Tensor]:
    """The values and the mask, laid out like `x`. NaN lands on the lowest code."""
    clamped = torch.where(codes > low, codes, low).clamp(max=high)
    values = ((clamped - zero).to(product) * scale).to(x.dtype)
    mask = (codes >= low) & (codes <= high)
    copy = torch.ops.aten.copy
    return copy(x, values), copy(torch.zeros_like(x, dtype=torch.bool), mask)


def _add_as_floats(steps: Tensor, zero: Tensor) -> Tensor:
    return steps + zero


def _add_then_convert(steps: Tensor, zero: Tensor) -> Tensor:
    """On x86, whatever an int64 can't hold converts to the least one."""
    return torch.where(steps < _INT64_END, steps + zero, -torch.inf)


def _convert_then_add(steps: Tensor, zero: Tensor) -> Tensor:
    """A GPU's conversion saturates and takes NaN to the least int64. The sum may then wrap."""
    wraps_from = torch.where(zero > 0, _INT64_END, torch.nan)
    codes = torch.where(steps >= wraps_from, -torch.inf, steps + zero)
    return torch.where(steps > -_INT64_END, codes, torch.where(zero < 0, torch.inf, -torch.inf))


# The ways in which releases and devices add the zero point. They differ only far out of range.
OVERFLOWS = (_add_as_floats, _add_then_convert, _convert_then_add)


def aten_per_channel(
    x: Tensor,
    scale: Tensor,
    zero: Tensor,
    axis: int,
    low: int,
    high: int,
    *,
    overflow: Callable[[Tensor, Tensor], Tensor],
    product: torch.dtype,
) -> Any:
    typical = scale.dtype == torch.float32 and zero.dtype == torch.int32
    if not (
        typical
        and -_EXACT_CODES <= low <= high <= _EXACT_CODES
        and _is_per_index(x, axis, scale, zero)
    ):
        return NotImplemented
    zero.amin()  # With no channels, this fails as the op does.
    in_range = ((zero >= low) & (zero <= high)).all()
    torch._assert_async(in_range, "`zero_point` must be between `quant_min` and `quant_max`.")
    scale, zero = _along(scale, x, x.ndim, axis), _along(zero, x, x.ndim, axis).float()
    codes = overflow((x.float() * scale.reciprocal()).round(), zero)
    return _aten_results(x, codes, scale, zero, low, high, product)


def _to_f32(value: float) -> float:
    return float(struct.unpack("f", struct.pack("f", value))[0])


def aten_per_tensor(
    x: Tensor, scale: float, zero: int, low: int, high: int, *, product: torch.dtype
) -> Any:
    if not (isinstance(scale, float) and 1e-37 < scale < 1e37):
        return NotImplemented
    if not -_EXACT_CODES <= low <= zero <= high <= _EXACT_CODES:
        return NotImplemented
    scale = _to_f32(scale)
    codes = (x.float() * _to_f32(1 / scale)).round() + zero
    return _aten_results(x, codes, scale, zero, low, high, product)


def _quark_results(x: Tensor, scale: Tensor, zero: Tensor, low: int, high: int) -> Tensor:
    scale = scale.float().clamp(min=torch.finfo(torch.float32).tiny)
    codes = ((x.float() * scale.reciprocal()).round() + zero).clamp(low, high)
    return (codes - zero) * scale


def quark_integer(
    quant_dtype: str,
    inputs: Tensor,
    scale: Tensor,
    zero_point: Tensor,
    axis: int,
    group_size: int,
    quant_min: float,
    quant_max: float,
    round_mode: int,
    qscheme: str,
    mx_element_dtype: str,
) -> Any:
    """Quark's `scaled_fake_quantize` to integers, per channel or group, which ignore the mode."""
    if quant_dtype not in _QUARK_INTEGERS:
        return NotImplemented
    rank, bounds = inputs.ndim, (int(quant_min), int(quant_max))
    if qscheme == "per_channel" and _is_per_index(inputs, axis, scale, zero_point):
        scale, zero = (_along(vector, inputs, rank, axis) for vector in (scale, zero_point))
        return _quark_results(inputs, scale, zero, *bounds).to(inputs.dtype)
    if qscheme != "per_group" or group_size <= 0 or not -rank <= axis < rank:
        return NotImplemented
    grouped_last = inputs.transpose(axis, -1)
    groups = grouped_last.reshape([-1, group_size])
    scale, zero = (_along(vector.reshape([-1]), groups, 2, 0) for vector in (scale, zero_point))
    values = _quark_results(groups, scale, zero, *bounds).to(inputs.dtype)
    return values.reshape([grouped_last.size(dim) for dim in range(rank)]).transpose(axis, -1)
