"""Steps that the built-in definitions share."""

import math
import struct
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from qfuse._definitions.phantoms import Phantom

FLOATS = (torch.float32, torch.bfloat16, torch.float16)
_INT64_END = 2.0**63

# The codes of f32 values before they are clamped, from a scale's reciprocal and a zero point.
Rounding = Callable[[Tensor, Any, Any], Tensor]


def to_f32(value: float) -> float:
    return float(struct.unpack("f", struct.pack("f", value))[0])


def sizes(x: Tensor) -> list[int]:
    return [x.size(dim) for dim in range(x.ndim)]


def along(vector: Tensor, x: Tensor, axis: int) -> Tensor:
    """The view fails unless the vector has an element for each index of the axis."""
    return vector.reshape([x.size(axis) if dim == axis else 1 for dim in range(x.ndim)])


def is_per_index(x: Tensor, axis: int, *vectors: Tensor) -> bool:
    return 0 <= axis < x.ndim and all(vector.ndim == 1 for vector in vectors)


def like(model: Tensor, values: Tensor, **options: Any) -> Tensor:
    """The values in what `zeros_like` makes of `model`, which may overlap itself."""
    return torch.ops.aten.copy(torch.zeros_like(model, **options), values)  # type: ignore[no-any-return]


def over(x: Tensor, divisor: int) -> Tensor:
    """A true division. CUDA would multiply by a number's reciprocal."""
    return x / torch.full_like(x, divisor)


def fma(a: Tensor, b: Tensor, c: Tensor) -> Tensor:
    """`a * b + c` in f32 with one rounding. `b` broadcasts to the shape of the others."""
    if isinstance(a, Phantom) and a.recorder:
        return a.recorder.own_op(fma, a, b, c)
    # The product is exact in f64. A sum that is rounded to odd can be rounded again.
    product, addend = a.double() * b.double(), c.double()
    total = product + addend
    share = total - product
    error = (product - (total - share)) + (addend - share)
    is_off = (error.abs() > 0) & (total.view(torch.int64) & 1 == 0)
    return torch.where(is_off, total.nextafter(error * math.inf), total).float()


# That is the name of its lowering.
fma.__name__ = "qfuse.fma"


def round_then_add(x: Tensor, inverse: Any, zero: Any) -> Any:
    return (x * inverse).round() + zero


def _add_then_round(x: Tensor, inverse: Tensor, zero: Tensor) -> Tensor:
    return (x * inverse + zero).round() + 0.0


def _fused_keeping_sign(x: Tensor, inverse: Tensor, zero: Tensor) -> Tensor:
    return fma(x, inverse, zero).round()


def _fused(x: Tensor, inverse: Tensor, zero: Tensor) -> Tensor:
    """A code that has been an integer is never -0."""
    return _fused_keeping_sign(x, inverse, zero) + 0.0


def _through_x86_int64(rounding: Rounding) -> Rounding:
    """On x86, whatever an int64 can't hold converts to the least one."""

    def converted(x: Tensor, inverse: Tensor, zero: Tensor) -> Tensor:
        codes = rounding(x, inverse, zero)
        return torch.where(codes < _INT64_END, codes, -math.inf)

    return converted


def _through_arm_int64(rounding: Rounding) -> Rounding:
    """On Arm the conversion saturates, and takes NaN to 0."""

    def converted(x: Tensor, inverse: Tensor, zero: Tensor) -> Tensor:
        codes = rounding(x, inverse, zero)
        return torch.where(codes.isnan(), 0.0, codes)

    return converted


def _convert_then_add(x: Tensor, inverse: Tensor, zero: Tensor) -> Tensor:
    """A GPU's conversion saturates and takes NaN to the least int64. The sum may then wrap."""
    steps = (x * inverse).round()
    wraps_from = torch.where(zero > 0, _INT64_END, math.nan)
    codes = torch.where(steps >= wraps_from, -math.inf, steps + zero)
    return torch.where(steps > -_INT64_END, codes, torch.where(zero < 0, math.inf, -math.inf))


# The ways in which ATen's kernels round, by release, device and compiler.
ROUNDINGS: list[Rounding] = [
    round_then_add,
    _through_x86_int64(round_then_add),
    _convert_then_add,
    _through_x86_int64(_fused),
    _fused,
    _fused_keeping_sign,
    _through_x86_int64(_add_then_round),
    _add_then_round,
    *map(_through_arm_int64, (round_then_add, _fused, _add_then_round)),
]


def clamped(codes: Tensor, low: int, high: int) -> Tensor:
    """NaN lands on the lowest code."""
    return torch.where(codes > low, codes, float(low)).clamp(max=high)


def within(codes: Tensor, low: int, high: int) -> Tensor:
    return (codes >= low) & (codes <= high)
