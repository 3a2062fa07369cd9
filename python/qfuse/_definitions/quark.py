"""AMD Quark's `scaled_fake_quantize`, to integers, FP8, FP6 and FP4."""

import functools
import math
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor

from qfuse._definitions import samples
from qfuse._definitions.arithmetic import (
    FLOATS,
    along,
    clamped,
    is_per_index,
    like,
    round_then_add,
    sizes,
)
from qfuse._graph.registry import register

aten = torch.ops.aten
# Logs are rebuilt with this op, which has the schema of Quark's and can live beside it.
STAND_IN = "quark::replayed_fake_quantize"
_INTEGERS = frozenset("int2 uint2 int3 int4 uint4 int8 uint8 int16 uint16 int32".split())
_FP8 = {"fp8_e4m3": torch.float8_e4m3fn, "fp8_e5m2": torch.float8_e5m2}
# The bits of the exponent and of the mantissa. These have no infinity.
_SMALL_FLOATS = {"fp4": (2, 1), "fp6_e2m3": (2, 3), "fp6_e3m2": (3, 2)}
# What Quark's GPU kernel does for each `round_mode`. In f64, adding a half is exact.
_GPU_ROUNDINGS: dict[int, Callable[[Tensor], Tensor]] = {
    2: lambda steps: (steps.double() + 0.5).floor(),
    3: lambda steps: torch.copysign((steps.double().abs() + 0.5).floor(), steps).float(),
    8: lambda steps: steps.round(),
}


def _channels(x: Tensor, scale: Tensor, zero: Tensor, axis: int, low: int, high: int) -> Any:
    scale, zero = along(scale, x, axis), along(zero, x, axis)
    scale = scale.clamp(min=torch.finfo(torch.float32).tiny)
    return (round_then_add(x, scale.reciprocal(), zero).clamp(low, high) - zero) * scale


def _channels_by_aten(*args: Any) -> Any:
    """As releases 0.8 and 0.9 have it."""
    return aten.fake_quantize_per_channel_affine_cachemask.default(*args)[0]


def scaled_fake_quantize(
    kind: str,
    x: Tensor,
    scale: Tensor,
    zero: Tensor,
    axis: int,
    group: int,
    low: float,
    high: float,
    round_mode: int,
    scheme: str,
    _element_kind: str,
    *,
    channels: Callable[..., Tensor] = _channels,
) -> Any:
    if x.dtype not in FLOATS or scale is None:
        return NotImplemented
    if scheme != "per_tensor" and not -x.ndim <= axis < x.ndim:
        return NotImplemented
    if kind in _FP8:
        return _to_fp8(x, scale, axis, group, scheme, _FP8[kind])
    if kind in _SMALL_FLOATS:
        return _to_small_float(x, scale, axis, group, scheme, *_SMALL_FLOATS[kind])
    if kind not in _INTEGERS or zero is None:
        return NotImplemented
    scale, bounds = scale.float(), (int(low), int(high))
    if scheme == "per_tensor":
        return _whole_tensor(x, scale, zero, round_mode, *bounds)
    if scheme == "per_channel" and is_per_index(x, axis, scale, zero):
        return channels(x.float(), scale, zero, axis, *bounds).to(x.dtype)
    if scheme != "per_group":
        return NotImplemented
    grouped_last, shape = x.transpose(axis, -1), _swapped(x, axis)
    groups = grouped_last.reshape([-1, group] if group > 0 else shape).float()
    values = channels(groups, scale.reshape([-1]), zero.reshape([-1]), 0, *bounds)
    return values.to(x.dtype).reshape(shape).transpose(axis, -1)


def _swapped(x: Tensor, axis: int) -> list[int]:
    shape = sizes(x)
    shape[axis], shape[-1] = shape[-1], shape[axis]
    return shape


def _whole_tensor(x: Tensor, scale: Tensor, zero: Tensor, mode: int, low: int, high: int) -> Any:
    if x.device.type == "cpu":
        enabled = torch.ones_like(scale).to(torch.int64).reshape([1])
        op = aten._fake_quantize_per_tensor_affine_cachemask_tensor_qparams.default
        return op(x.float(), scale, zero, enabled, low, high)[0].to(x.dtype)
    if mode not in _GPU_ROUNDINGS:
        return NotImplemented
    scale, zero = scale.reshape([]), zero.reshape([])
    steps = x.float().clone(memory_format=torch.contiguous_format) * scale.reciprocal()
    codes = (_GPU_ROUNDINGS[mode](steps) + zero).float()
    return ((clamped(codes, low, high) - zero) * scale).to(x.dtype)


def _through(x: Tensor, scale: Tensor, dtype: torch.dtype) -> Tensor:
    largest = torch.finfo(dtype).max
    steps = (x / scale).clamp(-largest, largest)
    return like(steps, steps.to(dtype)) * scale


def _to_fp8(
    x: Tensor, scale: Tensor, axis: int, group: int, scheme: str, dtype: torch.dtype
) -> Any:
    if scheme == "per_tensor":
        return _through(x, scale, dtype)
    if scheme == "per_channel":
        shape = sizes(scale) + [1] * (x.ndim - 1 - axis % x.ndim)
        return _through(x, scale.to(x.dtype).reshape(shape), dtype)
    if scheme != "per_group" or group <= 0:
        return NotImplemented
    return _in_groups(x, scale, axis, group, functools.partial(_through, dtype=dtype))


def _through_small_float(x: Tensor, scale: Tensor, exponent: int, mantissa: int) -> Tensor:
    """Ties go to even, a zero is positive, and what isn't finite stays as it is."""
    steps, bias = x / scale, 2 ** (exponent - 1) - 1
    size = steps.abs().clamp(max=2.0 ** (bias + 1) * (2 - 2.0**-mantissa))
    binade = (size.view(torch.int32) & 0x7F800000).clamp(min=(128 - bias) << 23)
    # A sum with this has no bits below the format's last.
    offset = (binade + ((23 - mantissa) << 23)).view(torch.float32)
    rounded = torch.copysign(size + offset - offset, steps) + 0.0
    return torch.where(steps.abs() < math.inf, rounded, steps) * scale


def _to_small_float(
    x: Tensor, scale: Tensor, axis: int, group: int, scheme: str, exponent: int, mantissa: int
) -> Any:
    through = functools.partial(_through_small_float, exponent=exponent, mantissa=mantissa)
    if scheme == "per_group" and group > 0:
        return _in_groups(x, scale, axis, group, through)
    # Per channel, Quark's kernel takes any dtype for f32.
    if scheme != "per_channel" or x.dtype != torch.float32 or not x.is_contiguous():
        return NotImplemented
    shape = sizes(scale) + [1] * (x.ndim - 1 - axis % x.ndim)
    return through(x, _without_zeros(scale).float().reshape(shape))


def _without_zeros(scale: Tensor) -> Tensor:
    return scale.masked_fill(mask=scale.eq(0), value=torch.finfo(torch.float32).eps)


def _in_groups(
    x: Tensor, scale: Tensor, axis: int, group: int, through: Callable[[Tensor, Tensor], Tensor]
) -> Any:
    scale = _without_zeros(scale).float().reshape(sizes(scale) + [1] * (scale.ndim < 3))
    rows = x.float().transpose(axis, -1).reshape([-1, x.size(axis)])
    if missing := int(-x.shape[axis] % group):
        rows = torch.constant_pad_nd(rows, [0, missing], 0)
    values = through(rows.reshape([rows.size(0), -1, group]), scale)
    values = aten.slice(values.reshape([rows.size(0), -1]), 1, 0, x.size(axis), 1)
    values = values.reshape(_swapped(x, axis))
    # Without a conversion, the result is a view with the padding between its rows.
    return (values if x.dtype == torch.float32 else values.to(x.dtype)).transpose(axis, -1)


def _samples(
    kind: str, x: Any, scale: Any, zero: Any, _axis: int, _group: int, *rest: Any
) -> Iterator[tuple[Any, ...]]:
    low, high, _, scheme, _ = rest
    bounds = (int(low), int(high)) if kind in _INTEGERS and math.isfinite(high - low) else (0, 0)
    rows = samples.rows(x, scale, zero, *bounds)
    if kind in _SMALL_FLOATS:
        # Their ties are closer together than an integer's.
        rows = rows._replace(x=rows.x / 8)
    if scheme == "per_tensor":
        for row, step, offset in rows.each():
            step = step if scale is None else samples.shaped(step, scale)
            yield kind, row, step, offset, 0, 0, *rest
        return
    for steps in (rows.scale, rows.scale * (rows.scale > 0.2)):
        if scheme == "per_channel":
            yield kind, rows.x, steps, rows.zero, 0, 0, *rest
        else:
            halves = [vector[:, None].repeat(1, 2) for vector in (steps, rows.zero)]
            yield kind, rows.x, *halves, -1, samples.COLUMNS // 2, *rest


for _name in ("quark.scaled_fake_quantize", STAND_IN.replace("::", ".")):
    _older = functools.partial(scaled_fake_quantize, channels=_channels_by_aten)
    register(_name, [scaled_fake_quantize, _older], _samples, varied="axis group_size")
