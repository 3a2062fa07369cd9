"""ATen's fake quantization with learned parameters, and its gradients."""

import itertools
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from qfuse._definitions import samples
from qfuse._definitions.arithmetic import (
    ROUNDINGS,
    Rounding,
    along,
    clamped,
    fma,
    is_per_index,
    like,
    to_f32,
    within,
)
from qfuse._definitions.aten import (
    ZERO_OUT_OF_RANGE,
    covers,
    per_channel_samples,
    register_shapes,
)
from qfuse._graph.registry import Function, Samples, register

aten = torch.ops.aten


def _checked(zero: Tensor) -> Tensor:
    """NaN is the one zero point that a clamp leaves out of range."""
    torch._assert_async(zero.eq(zero).all(), ZERO_OUT_OF_RANGE)
    return zero


def _per_tensor(x: Tensor, scale: Tensor, zero: Tensor, low: int, high: int, _factor: float) -> Any:
    if not (covers(x, low, high) and is_per_index(scale, 0, scale, zero)):
        return NotImplemented
    whole = _checked(zero.float()).round().clamp(low, high).to(torch.int32).reshape([1])
    enabled = torch.ones_like(whole).to(torch.int64).reshape([1])
    op = aten._fake_quantize_per_tensor_affine_cachemask_tensor_qparams.default
    return op(x, scale.float(), whole, enabled, low, high)[0]


def _per_channel(
    x: Tensor, scale: Tensor, zero: Tensor, axis: int, low: int, high: int, _factor: float
) -> Any:
    if not (covers(x, low, high) and is_per_index(x, axis, scale, zero)):
        return NotImplemented
    whole = _checked(zero).round().clamp(low, high).to(torch.int32).reshape([-1])
    op = aten.fake_quantize_per_channel_affine_cachemask.default
    return op(x, scale, whole, axis, low, high)[0]


@dataclass(frozen=True)
class Gradients:
    """The backward of either op. Its arguments are those of the op, after the output's gradient."""

    per_channel: bool
    rounding: Rounding
    # Whether a value's error is one FMA, and whether the results have the input's dtype or f32.
    fuses: bool
    narrows: bool

    def __call__(self, dy: Tensor, x: Tensor, scale: Tensor, zero: Tensor, *rest: Any) -> Any:
        low, high, factor = rest[-3:]
        fits = x.numel() > 0 and [*dy.shape] == [*x.shape] and scale.ndim == zero.ndim == 1
        if not (fits and -(2**23) <= low <= 0 <= high <= 2**23 and abs(factor) < 1e38):
            return NotImplemented
        dtype = x.dtype if self.narrows else torch.float32
        dy, x, scale, zero = dy.float(), x.float(), scale.float(), _checked(zero.float())
        if not self.per_channel:
            scale, zero = scale.reshape([]), (zero.reshape([]) + 0.5).clamp(low, high).trunc()
        elif x.ndim >= 2 and is_per_index(x, rest[0]):
            scale, zero = (along(v, x, rest[0]) for v in (scale, zero.round().clamp(low, high)))
        else:
            return NotImplemented
        inverse, factor = scale.reciprocal(), to_f32(factor)
        codes = self.rounding(x, inverse, zero)
        inside, steps = within(codes, low, high), clamped(codes, low, high) - zero
        error = fma(steps, scale, -x) if self.fuses else steps * scale - x
        for_scale = torch.where(inside, dy * error * inverse, dy * steps) * factor
        for_zero = torch.where(inside, 0.0, -dy * scale * factor)
        dims = [dim for dim in range(x.ndim) if not self.per_channel or dim != rest[0]]
        sums = (like(x, terms).sum(dims).reshape([-1]).to(dtype) for terms in (for_scale, for_zero))
        return like(x, dy * inside).to(dtype), *sums


def _per_tensor_samples(
    x: Any, scale: Any, zero: Any, low: int, high: int, factor: float
) -> Iterator[tuple[Any, ...]]:
    for rows in samples.both(x, scale, zero, low, high):
        for operands in rows.each():
            yield *operands, rows.low, rows.high, factor


def _backward_samples(dy: Any, *operands: Any) -> Iterator[tuple[Any, ...]]:
    forward = per_channel_samples if len(operands) == 7 else _per_tensor_samples
    few = slice(samples.ORDINARY + 1, samples.ORDINARY + 4)
    for x, scale, zero, *rest, _ in forward(*operands):
        weights = torch.arange(x.numel(), dtype=torch.float32, device=x.device) % 13 * 0.17 - 1
        gradient = weights.view(x.shape)
        yield gradient.to(dy.dtype), x, scale, zero, *rest, 0.3
        # A sum of many terms, or one in 16 bits, would hide the last bits of each.
        parts = gradient[..., few], x[..., few], scale, zero
        yield *(part.float().contiguous() for part in parts), *rest, 0.3


def _gradient_shapes(_dy: Tensor, x: Tensor, scale: Tensor, zero: Tensor, *_rest: Any) -> Any:
    return torch.empty_like(x), torch.empty_like(scale), torch.empty_like(zero)


def _register(scheme: str, forward: Function, hard_calls: Samples) -> None:
    name = f"_fake_quantize_learnable_per_{scheme}_affine"
    choices = itertools.product([scheme == "channel"], ROUNDINGS, (True, False), (False, True))
    backward = [Gradients(*choice) for choice in choices]
    register(f"aten.{name}.default", [forward], hard_calls, varied="axis grad_factor")
    register(f"aten.{name}_backward", backward, _backward_samples, varied="axis grad_factor")
    register_shapes(name, lambda x, *_: torch.empty_like(x))
    register_shapes(f"{name}_backward", _gradient_shapes)


_register("tensor", _per_tensor, _per_tensor_samples)
_register("channel", _per_channel, per_channel_samples)
