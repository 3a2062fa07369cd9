"""Asks the running PyTorch how it computes, with a few tiny ops on one kind of device.

Each probe compares what eager gives with every behaviour that qfuse can reproduce, and answers
`None` if it is none of them.
"""

import math
from collections.abc import Callable, Sequence
from typing import Any, TypeVar

import torch
from torch import Tensor

_Answer = TypeVar("_Answer")
# Enough elements that the first are computed by a vector loop.
_LENGTH = 64
_NAN, _INF = math.nan, math.inf


def _tensor(values: Sequence[float], device: torch.device, dtype: torch.dtype) -> Tensor:
    padding = [1] * (_LENGTH - len(values))
    return torch.tensor([*values, *padding], dtype=dtype, device="cpu").to(device)


def _which(result: Tensor, known: dict[_Answer, Sequence[float]]) -> _Answer | None:
    """The behaviour whose values the result starts with. Spelling tells zeros and NaNs apart."""
    found = result.tolist()
    for answer, values in known.items():
        if all(repr(float(a)) == repr(float(b)) for a, b in zip(found, values, strict=False)):
            return answer
    return None


def _cast(values: Sequence[float], device: torch.device, dtype: torch.dtype) -> Tensor:
    return _tensor(values, device, torch.float32).to(dtype)


def e4m3_saturates(device: torch.device) -> bool | None:
    result = _cast([1.0625, 1.1875, 464, _NAN, 465, -1e9, _INF], device, torch.float8_e4m3fn)
    alike = [1, 1.25, 448, _NAN]
    return _which(result, {True: [*alike, 448, -448, 448], False: [*alike, _NAN, _NAN, _NAN]})


def e8m0_rounds_subnormals_up(device: torch.device) -> bool | None:
    result = _cast([1.25, 1.5, 3, 0, 1.25 * 2**-127], device, torch.float8_e8m0fnu)
    alike = [127, 128, 129, 0]
    return _which(result.view(torch.uint8), {True: [*alike, 1], False: [*alike, 0]})


def other_casts_are_standard(device: torch.device) -> bool | None:
    """Ties go to even, and an overflow gives infinity, or NaN in a format that has none."""
    for dtype, step, overflow in (
        (torch.bfloat16, 2**-7, _INF),
        (torch.float16, 2**-10, _INF),
        (torch.float8_e5m2, 2**-2, _INF),
        (torch.float8_e4m3fnuz, 2**-3, _NAN),
        (torch.float8_e5m2fnuz, 2**-2, _NAN),
    ):
        result = _cast([1 + step / 2, 1 + 1.5 * step, 3.4e38, _NAN], device, dtype)
        if not _which(result, {True: [1, 1 + 2 * step, overflow, _NAN]}):
            return None
    return True


def _rounds_once(device: torch.device, dtype: torch.dtype) -> bool | None:
    step = torch.finfo(dtype).eps
    just_past_a_tie = _tensor([1 + step / 2 + 2**-40], device, torch.float64)
    return _which(just_past_a_tie.to(dtype), {True: [1 + step], False: [1]})


def f64_rounds_once(device: torch.device) -> bool | None:
    return _rounds_once(device, torch.bfloat16)


def f64_to_f16_rounds_once(device: torch.device) -> bool | None:
    return _rounds_once(device, torch.float16)


def u16_casts_wrap(device: torch.device) -> bool:
    """C++ leaves this open, and on Arm it depends on the dtype."""
    floats = (torch.float16, torch.bfloat16, torch.float32, torch.float64)
    negatives = (torch.full((2 * _LENGTH + 6,), -1, dtype=each, device=device) for each in floats)
    parts = (part for x in negatives for part in (x[: _LENGTH + 3], x[::2]))
    return all(set(part.to(torch.uint16).tolist()) == {2**16 - 1} for part in parts)


def wide_clamp_bounds(device: torch.device) -> bool:
    """A clamp whose bounds don't fit is left to PyTorch unless it ignores them."""
    try:
        return bool(_which(_tensor([5], device, torch.int8).clamp(0, 255), {True: [5]}))
    except RuntimeError:
        return False


def _tie(device: torch.device, greater: Callable[[Tensor, float], Tensor]) -> str | None:
    results = [
        greater(_tensor([zero, _NAN], device, torch.float32), -zero)[:2] for zero in (-0.0, 0.0)
    ]
    known = {"first": (-0.0, 0.0), "second": (0.0, -0.0), "ordered": (0.0, 0.0)}
    return _which(torch.cat(results), {name: [a, _NAN, b, _NAN] for name, (a, b) in known.items()})


def clamp_tie(device: torch.device) -> str | None:
    return _tie(device, lambda x, bound: x.clamp(min=bound))


def extreme_tie(device: torch.device) -> str | None:
    return _tie(device, lambda x, other: torch.maximum(x, torch.full_like(x, other)))


def division(device: torch.device) -> str | None:
    """By a Python number: `true`, or the dtype in which its reciprocal is taken."""
    x = _tensor([1, 41], device, torch.float32)
    # The f32 nearest to the first divisor has a different reciprocal in f32 than it has itself,
    # and 41 times the f32 nearest to its reciprocal falls short of 1.
    result = torch.stack([(x / (1 + 0.49 * 2**-23))[0], (x / 41)[1]])
    short = 1 - 2**-24
    by_reciprocal = {"f32": [1, short], "f64": [short, short]} if device.type == "cuda" else {}
    return _which(result, {"true": [1.0, 1.0], **by_reciprocal})


def _contracts(device: torch.device, square_less: Callable[[Tensor, float], Tensor]) -> bool | None:
    """`square_less(x, c)` is `x * x - c`, where `x` has one value. It is asked of the vector loop,
    its tail and the strided loop, in both dtypes that have an FMA, and they must all agree.
    """
    answers = set()
    for dtype, step in ((torch.float32, 2.0**-15), (torch.float64, 2.0**-30)):
        # Only the exact square of 1/4 + step has a term in step squared.
        x = torch.full((2 * _LENGTH + 6,), 0.25 + step, dtype=dtype, device=device)
        for part in (x[: _LENGTH + 3], x[::2]):
            found = square_less(part, 0.0625 + step / 2).tolist()
            answers |= {{step * step: True, 0.0: False}.get(value) for value in found}
    return answers.pop() if len(answers) == 1 else None


def add_contracts(device: torch.device) -> bool | None:
    return _contracts(device, lambda x, c: torch.full_like(x, -c).add(x, alpha=x[0].item()))


def lerp_contracts(device: torch.device) -> bool | None:
    return _contracts(device, lambda x, c: torch.full_like(x, -c).lerp(x - c, x))


# Each field of the dialect, with what it decides.
PROBES: dict[Callable[[torch.device], Any], str] = {
    e4m3_saturates: "casts to float8_e4m3fn",
    e8m0_rounds_subnormals_up: "casts to float8_e8m0fnu",
    other_casts_are_standard: "casts to narrow floats",
    f64_rounds_once: "casts from float64 to narrow floats",
    f64_to_f16_rounds_once: "casts from float64 to float16",
    u16_casts_wrap: "casts of floats to uint16",
    wide_clamp_bounds: "integer clamps",
    clamp_tie: "clamps to numbers",
    extreme_tie: "minimum, maximum and clamps to tensors",
    division: "divisions by a number",
    add_contracts: "sums with an alpha",
    lerp_contracts: "lerp",
}
