"""The hard values on which built-in definitions are checked: a scale and a zero point a row."""

import functools
import math
from collections.abc import Iterator
from typing import Any, NamedTuple

import torch
from torch import Tensor


def _a_third_past(tie: float) -> float:
    """The least f32 above a third of a number between 1 and 1.5."""
    return (math.floor(tie / 3 * 2**25) + 1) / 2**25


# Three times each of the last two is just past a tie of bf16 or f16, and on it in f32.
_SCALES = [0.1, 0.25, 0.73, 1.5, 0.37, _a_third_past(1 + 2**-8), _a_third_past(1 + 5 * 2**-11)]
_ZEROS = [0, 3, -7, 21, 64, 1, 2]
_FRACTIONS = [0.0, 0.5, -0.3, 0.0, 0.0, 0.7, 0.0]
_SPECIAL = [math.nan, math.inf, -math.inf, 1e30, -1e30, 5e18, 3e9, -0.0, -0.02, 1e-40]
ROWS, COLUMNS = len(_SCALES), 96
# The first column after the special values. From there on, each value is on or near a tie.
ORDINARY = len(_SPECIAL)


class Rows(NamedTuple):
    x: Tensor
    scale: Tensor
    zero: Tensor
    low: int
    high: int

    def each(self) -> Iterator[tuple[Tensor, Tensor, Tensor]]:
        """Each row, with its parameters as vectors of one element."""
        return zip(self.x, self.scale[:, None], self.zero[:, None], strict=True)


@functools.cache
def _values() -> Tensor:
    steps = range(-62, COLUMNS - ORDINARY - 62)
    table = [_SPECIAL + [scale * step / 2 for step in steps] for scale in _SCALES]
    return torch.tensor(table, dtype=torch.float32, device="cpu")


def dtype_of(operand: Any, default: torch.dtype) -> torch.dtype:
    return getattr(operand, "dtype", default)


def rows(x: Any, scale: Any, zero: Any, low: int, high: int) -> Rows:
    """Tensors in the dtypes of these operands, which may be numbers. `x` may hold codes."""

    def tensor(values: Any, dtype: torch.dtype) -> Tensor:
        if isinstance(values, list):
            values = torch.tensor(values, dtype=torch.float64, device="cpu")
        return values.to(dtype).to(x.device, copy=True)  # type: ignore[no-any-return]

    zeros: list[float] = [max(low, min(zero, high - 3)) for zero in _ZEROS]
    if (zero_dtype := dtype_of(zero, torch.int32)).is_floating_point:
        zeros = [whole + part for whole, part in zip(zeros, _FRACTIONS, strict=True)]
    values = _values()
    if not x.dtype.is_floating_point:
        values = (torch.arange(ROWS * COLUMNS, device="cpu") * 7 - 300).view(ROWS, COLUMNS)
    scales = tensor(_SCALES, dtype_of(scale, torch.float32))
    return Rows(tensor(values, x.dtype), scales, tensor(zeros, zero_dtype), low, high)


def both(x: Any, scale: Any, zero: Any, low: int, high: int) -> list[Rows]:
    """Rows with a range that tells all candidates apart, and rows with the call's."""
    return [rows(x, scale, zero, -40, 120), rows(x, scale, zero, low, high)]


def shaped(vector: Tensor, operand: Any) -> Tensor:
    """One element, with no dimension if the operand has none: promotion depends on that."""
    return vector[0] if operand.ndim == 0 else vector
