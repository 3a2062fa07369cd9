"""ATen's fake quantization with given parameters. Each op gives the values and a gradient mask."""

import functools
import itertools
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import torch
from torch import Tensor

from qfuse._definitions import samples
from qfuse._definitions.arithmetic import (
    FLOATS,
    ROUNDINGS,
    Rounding,
    along,
    clamped,
    is_per_index,
    like,
    round_then_add,
    to_f32,
    within,
)
from qfuse._graph.registry import Samples, register
from qfuse._torch.ops import DispatchKey, has_kernel_for

ZERO_OUT_OF_RANGE = "`zero_point` must be between `quant_min` and `quant_max`."
# Up to this size, f32 holds every code and every difference of two.
_EXACT_CODES = 2**23
_INT32 = (-(2**31), 2**31 - 1)
_LIBRARY = torch.library.Library("aten", "IMPL")


class Precision(NamedTuple):
    """The dtypes in which a kernel subtracts the zero point, and multiplies by the scale."""

    difference: torch.dtype
    product: torch.dtype


_PRECISIONS = [
    Precision(torch.float32, torch.float32),
    Precision(torch.float64, torch.float32),
    Precision(torch.float64, torch.float64),
]


def covers(x: Tensor, low: int, high: int) -> bool:
    is_exact = -_EXACT_CODES <= low <= high <= _EXACT_CODES
    return x.dtype in FLOATS and (is_exact or (low, high) == _INT32)


def mask_like(x: Tensor, mask: Tensor) -> Tensor:
    return like(x, mask, dtype=torch.bool)


def _values(codes: Tensor, scale: Any, zero: Any, low: int, high: int, at: Precision) -> Any:
    zero = zero if isinstance(zero, int) else zero.to(at.difference)
    return (clamped(codes.to(at.difference), low, high) - zero).to(at.product) * scale


def _per_tensor(x: Tensor, scale: float, zero: int, low: int, high: int, *, at: Precision) -> Any:
    if not (covers(x, low, high) and 1e-37 < scale < 1e37 and low <= zero <= high):
        return NotImplemented
    scale = to_f32(scale)
    codes = round_then_add(x.float(), to_f32(1 / scale), zero)
    values = _values(codes, scale, zero, low, high, at)
    return like(x, values), mask_like(x, within(codes, low, high))


def _per_tensor_of_tensors(
    x: Tensor,
    scale: Tensor,
    zero: Tensor,
    enabled: Tensor,
    low: int,
    high: int,
    *,
    rounding: Rounding,
    at: Precision,
) -> Any:
    if not covers(x, low, high):
        return NotImplemented
    scale, zero = scale.reshape([]).float(), zero.reshape([]).to(torch.int32)
    is_off = enabled.reshape([]).to(torch.int32).eq(0)
    codes = rounding(x.float(), scale.reciprocal(), zero.float())
    values = _values(codes, scale, zero, low, high, at).to(x.dtype)
    return like(x, torch.where(is_off, x, values)), mask_like(x, within(codes, low, high) | is_off)


def _per_channel(
    x: Tensor,
    scale: Tensor,
    zero: Tensor,
    axis: int,
    low: int,
    high: int,
    *,
    rounding: Rounding,
    at: Precision,
) -> Any:
    if not (covers(x, low, high) and is_per_index(x, axis, scale, zero)):
        return NotImplemented
    if not zero.dtype.is_floating_point:
        zero.amin()  # With no channels, this fails as the op does.
        torch._assert_async(within(zero, low, high).all(), ZERO_OUT_OF_RANGE)
    scale, zero = along(scale, x, axis).float(), along(zero, x, axis)
    codes = rounding(x.float(), scale.reciprocal(), zero.float())
    values = _values(codes, scale, zero, low, high, at)
    return like(x, values), mask_like(x, within(codes, low, high))


def _masked(gradient: Tensor, mask: Tensor) -> Any:
    return gradient * mask if gradient.numel() == mask.numel() > 0 else NotImplemented


def _per_tensor_samples(x: Any, *parameters: Any) -> Iterator[tuple[Any, ...]]:
    for rows in samples.both(x, *parameters):
        for row, scale, zero in zip(rows.x, rows.scale.tolist(), rows.zero.tolist(), strict=True):
            yield row, scale, zero, rows.low, rows.high


def _tensor_samples(
    x: Any, scale: Any, zero: Any, enabled: Any, low: int, high: int
) -> Iterator[tuple[Any, ...]]:
    on, off = torch.tensor([[1], [0]], dtype=enabled.dtype, device=x.device)
    for rows in samples.both(x, scale, zero, low, high):
        for operands in rows.each():
            yield *operands, on, rows.low, rows.high
    yield *operands, off, low, high


def per_channel_samples(
    x: Any, scale: Any, zero: Any, _axis: int, low: int, high: int, *rest: Any
) -> Iterator[tuple[Any, ...]]:
    for rows in samples.both(x, scale, zero, low, high):
        yield rows.x, rows.scale, rows.zero, 0, rows.low, rows.high, *rest


def _masked_samples(gradient: Any, mask: Any) -> Iterator[tuple[Any, ...]]:
    values = samples.rows(gradient, None, None, 0, 0).x
    yield values, (values > 0).to(mask.dtype)


def register_shapes(name: str, shapes: Callable[..., Any]) -> None:
    """Without these, symbolic sizes break the graph at ATen's ops, as a second batch size would."""
    has_kernel = functools.partial(has_kernel_for, f"aten::{name}")
    if not has_kernel("Meta") and not has_kernel("CompositeImplicitAutograd"):
        _LIBRARY.impl(name, shapes, "Meta")


def _values_and_mask(x: Tensor, *_parameters: Any) -> tuple[Tensor, Tensor]:
    return torch.empty_like(x), torch.empty_like(x, dtype=torch.bool)


def _variants(fn: Callable[..., Any]) -> list[Callable[..., Any]]:
    choices = itertools.product(ROUNDINGS, _PRECISIONS)
    return [functools.partial(fn, rounding=rounding, at=at) for rounding, at in choices]


def _register(name: str, candidates: list[Callable[..., Any]], hard_calls: Samples) -> None:
    register(f"aten.{name}.default", candidates, hard_calls, varied="scale zero_point axis")
    register_shapes(name, _values_and_mask)


_register(
    "fake_quantize_per_tensor_affine_cachemask",
    [functools.partial(_per_tensor, at=at) for at in _PRECISIONS],
    _per_tensor_samples,
)
_register(
    "_fake_quantize_per_tensor_affine_cachemask_tensor_qparams",
    _variants(_per_tensor_of_tensors),
    _tensor_samples,
)
_register(
    "fake_quantize_per_channel_affine_cachemask", _variants(_per_channel), per_channel_samples
)
for _scheme in ("tensor", "channel"):
    register(
        f"aten.fake_quantize_per_{_scheme}_affine_cachemask_backward", [_masked], _masked_samples
    )

# The per-channel gradient asks for concrete sizes, and is otherwise the per-tensor one. Only
# tracing calls a kernel that is written in Python.
_COMPOSITE = DispatchKey.CompositeImplicitAutograd
_BY_CHANNEL = torch.ops.aten.fake_quantize_per_channel_affine_cachemask_backward.default
if _COMPOSITE not in _BY_CHANNEL.py_kernels:
    _BY_CHANNEL.py_impl(_COMPOSITE)(
        torch.ops.aten.fake_quantize_per_tensor_affine_cachemask_backward.default
    )
