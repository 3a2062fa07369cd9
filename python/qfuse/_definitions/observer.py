"""ATen's fused observer: it updates a running range, chooses parameters and fake-quantizes."""

import itertools
import math
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from qfuse._definitions import samples
from qfuse._definitions.arithmetic import FLOATS, fma, like, over, sizes, to_f32
from qfuse._definitions.aten import mask_like
from qfuse._graph.registry import register

aten = torch.ops.aten
_SMALLEST_CPU_SCALE = to_f32(6.1e-5)


@dataclass(frozen=True)
class _Observer:
    # Whether the moving average is one FMA, and what converting NaN makes of a zero point.
    fuses: bool
    zero_of_nan: int

    def __call__(
        self,
        x: Tensor,
        observes: Tensor,
        quantizes: Tensor,
        least: Tensor,
        greatest: Tensor,
        scale: Tensor,
        zero: Tensor,
        rate: float,
        low: int,
        high: int,
        axis: int,
        per_channel: bool,
        symmetric: bool,
    ) -> Any:
        fits = axis == 0 and x.ndim >= 2 if per_channel else axis < x.ndim
        if not (fits and x.dtype in FLOATS and 0 < high - low < 2**24 and abs(rate) < 1e38):
            return NotImplemented
        count = x.size(0) if per_channel else 1
        dims = [*range(1 if per_channel else 0, x.ndim)]
        seen = [end.reshape([count]).to(least.dtype) for end in (x.amin(dims), x.amax(dims))]
        state = [least, greatest, scale, zero]
        if per_channel and least.numel() == 0:
            if scale.numel() != 1 or zero.numel() != 1:
                return NotImplemented
            state = _first_state(seen[0], scale, zero, count)
        old = [part.reshape([count]) for part in state]
        is_fma = self.fuses and least.dtype == torch.float32
        ends = [
            torch.where(_is_set(observes), _averaged(running, now, rate, is_fma), running)
            for running, now in zip(old, seen, strict=False)
        ]
        chosen = self._parameters(ends[0].float(), ends[1].float(), low, high, symmetric)
        parameters = [
            torch.where(_is_set(quantizes), new.to(was.dtype), kept).to(was.dtype).reshape([count])
            for new, was, kept in zip(chosen, (scale, zero), old[2:], strict=True)
        ]
        quantize = _per_channel if per_channel else _per_tensor
        updated = zip(state, (*ends, *parameters), strict=True)
        return (
            *quantize(x, parameters[0], parameters[1], quantizes, low, high),
            *(like(part, new.reshape(sizes(part))) for part, new in updated),
        )

    def _parameters(
        self, least: Tensor, greatest: Tensor, low: int, high: int, symmetric: bool
    ) -> tuple[Tensor, Tensor]:
        span = high - low
        if symmetric:
            straddles = (least < 0) & (greatest > 0)
            below, above = -(span // 2 + 1), span // 2
            step = torch.maximum(over(least, below).abs(), over(greatest, above).abs())
            least = torch.where(straddles, step * below, least)
            greatest = torch.where(straddles, step * above, greatest)
        least, greatest = (
            torch.where(least > 0, 0.0, least),
            torch.where(greatest < 0, 0.0, greatest),
        )
        scale = over(greatest.double() - least.double(), span).float()
        scale = torch.where(scale.reciprocal().isinf(), 0.1, scale)
        if scale.device.type == "cpu":
            scale, least, greatest = _raised(scale, least, greatest, span)
        first, last = least.double() / scale.double(), greatest.double() / scale.double()
        # The end with the smaller terms gives the more exact zero point.
        from_first = first.abs() + abs(low) < last.abs() + abs(high)
        zero = torch.where(from_first, low - first, high - last)
        if symmetric:
            zero = torch.where((least < 0) & (greatest > 0), (low + high) / 2, zero)
        return scale, torch.where(zero.isnan(), self.zero_of_nan, zero.clamp(low, high).round())


def _first_state(ends: Tensor, scale: Tensor, zero: Tensor, count: int) -> list[Tensor]:
    """The op gives an empty range a value for each channel. Its new parameters are undefined."""
    infinities = [torch.full_like(ends, end) for end in (math.inf, -math.inf)]
    parameters = [part.reshape([1]).expand([count]).clone() for part in (scale, zero)]
    return [part.reshape([count]) for part in infinities + parameters]


def _is_set(flag: Tensor) -> Tensor:
    whole = flag.reshape([]).to(torch.int64)
    return whole.ne(0) if flag.device.type == "cpu" else whole.eq(1)


def _averaged(running: Tensor, now: Tensor, rate: float, is_fma: bool) -> Tensor:
    weight, change = torch.full_like(running, to_f32(rate)), now - running
    moved = fma(change, weight, running) if is_fma else running + change * weight
    return torch.where(running.isinf(), now, moved)


def _raised(scale: Tensor, least: Tensor, greatest: Tensor, span: int) -> list[Tensor]:
    """The CPU keeps a scale above f16's subnormals, and widens the range to match."""
    floor, width = torch.full_like(scale, _SMALLEST_CPU_SCALE), to_f32(_SMALLEST_CPU_SCALE * span)
    gain, starts_at_0, ends_at_0 = floor / scale, least.eq(0), greatest.eq(0)
    wider = [
        floor,
        torch.where(starts_at_0, least, torch.where(ends_at_0, -width, least * gain)),
        torch.where(starts_at_0, width, torch.where(ends_at_0, greatest, greatest * gain)),
    ]
    pairs = zip(wider, (scale, least, greatest), strict=True)
    return [torch.where(scale < floor, new, old) for new, old in pairs]


def _per_tensor(x: Tensor, scale: Tensor, zero: Tensor, flag: Tensor, low: int, high: int) -> Any:
    op = aten._fake_quantize_per_tensor_affine_cachemask_tensor_qparams.default
    return op(x, scale, zero, flag.to(torch.int64), low, high)


def _per_channel(x: Tensor, scale: Tensor, zero: Tensor, flag: Tensor, low: int, high: int) -> Any:
    is_off = flag.reshape([]).to(torch.int64).eq(0)
    # A zero point that isn't used may be out of range.
    zero = torch.where(is_off, low, zero).to(zero.dtype).reshape([-1])
    op = aten.fake_quantize_per_channel_affine_cachemask.default
    values, mask = op(x, scale, zero, 0, low, high)
    return like(x, torch.where(is_off, x, values)), mask_like(x, mask | is_off)


# A factor and an offset for each row of data, and the running range before it.
_RANGES = [
    (1.0, 0.0, math.inf, -math.inf),
    (1.37, 0.9, 0.617, -0.331),
    (0.77, -0.4, 1.113, -0.719),
    (0.31, 9.1, -2.3, 0.013),
    (0.9, -17.0, 7.7, -0.77),
    (1e-5, 0.0, -3e-5, 2e-5),
    (1e-6, 1e-4, math.inf, -math.inf),
    (1e-6, -1e-4, math.inf, -math.inf),
    (0.0, 0.0, 0.0, 0.0),
]


def _samples(x: Any, *operands: Any) -> Iterator[tuple[Any, ...]]:
    def tensor(values: Any, operand: Any) -> Tensor:
        return torch.as_tensor(values, device="cpu").to(operand.dtype).to(x.device)

    def call(data: Tensor, flags: tuple[int, int], ends: Tensor) -> tuple[Any, ...]:
        count = len(ends)
        state = [[flags[0]], [flags[1]], ends[:, 0], ends[:, 1], [0.5] * count, [low] * count]
        tensors = [tensor(*pair).contiguous() for pair in zip(state, operands, strict=False)]
        return tensor(data, x), *tensors, 0.3, low, high, 0, per_channel, symmetric

    low, high, _, per_channel, symmetric = operands[7:]
    table = torch.tensor(_RANGES, dtype=torch.float32, device="cpu")
    steps = torch.arange(-11, 21, dtype=torch.float32, device="cpu") * 0.37
    data, ends = steps * table[:, :1] + table[:, 1:2] + 0.0, table[:, 2:]
    parts = [slice(None)] if per_channel else [slice(n, n + 1) for n in range(len(table))]
    for part in parts:
        yield call(data[part], (1, 1), ends[part])
    yield from (call(data[parts[0]], flags, ends[parts[0]]) for flags in ((0, 1), (1, 0)))
    if not per_channel:
        yield call(samples.rows(x, None, None, low, high).x.cpu(), (1, 1), ends[:1])


register(
    "aten._fused_moving_avg_obs_fq_helper_functional",
    [_Observer(*choice) for choice in itertools.product((False, True), (-(2**31), 0))],
    _samples,
    varied="averaging_const ch_axis",
)
