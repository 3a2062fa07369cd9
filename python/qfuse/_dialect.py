"""Asks the running PyTorch how it computes, with a few tiny ops on each kind of device."""

import contextlib
import functools
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch._subclasses.fake_tensor import unset_fake_temporarily
from torch.utils._python_dispatch import _disable_current_modes

from qfuse import _native

# Enough elements that the first is computed by a vector loop.
_LENGTH = 64


@contextlib.contextmanager
def really_running() -> Iterator[None]:
    """Runs ops on real tensors, whatever is being traced."""
    plain = torch._C._DisablePythonDispatcher()
    with unset_fake_temporarily(), _disable_current_modes(), plain, torch.no_grad():
        yield


def target_of(device: torch.device) -> str:
    if device.type == "cpu":
        return _native.host_target()
    major, minor = torch.cuda.get_device_capability(device)
    return f"cuda sm_{major}{minor}"


def dialect_of(device: torch.device, fast: bool) -> _native.Dialect:
    return _native.Dialect(**probe(device), default_float=torch.get_default_dtype(), fast=fast)


@functools.cache
def probe(device: torch.device) -> dict[str, Any]:
    def full(value: float, dtype: torch.dtype = torch.float32) -> torch.Tensor:
        return torch.full((_LENGTH,), value, dtype=dtype, device="cpu").to(device)

    def code(value: float, dtype: torch.dtype) -> int:
        return int(full(value).to(dtype).view(torch.uint8)[0])

    def tie(greater: Callable[[torch.Tensor, float], torch.Tensor]) -> str:
        first_wins = [
            _is_negative(greater(full(-0.0), 0.0)),
            not _is_negative(greater(full(0.0), -0.0)),
        ]
        return "first" if all(first_wins) else "ordered" if first_wins[1] else "second"

    with really_running():
        just_past_a_tie = full(1 + 2**-8 + 2**-40, torch.float64)
        return {
            "cuda": device.type == "cuda",
            "reciprocal_in": _reciprocal_in(full(1.0)) if device.type == "cuda" else None,
            "e4m3_saturates": code(1e9, torch.float8_e4m3fn) == 0x7E,
            "e8m0_rounds_subnormals_up": code(1.25 * 2**-127, torch.float8_e8m0fnu) == 1,
            "f64_rounds_once": just_past_a_tie.to(torch.bfloat16).tolist()[0] != 1,
            "wide_clamp_bounds": _accepts(lambda: full(1, torch.int8).clamp(0, 255)),
            "clamp_tie": tie(lambda x, bound: x.clamp(min=bound)),
            "extreme_tie": tie(lambda x, other: torch.maximum(x, full(other))),
        }


def _is_negative(x: torch.Tensor) -> bool:
    return str(x.tolist()[0]).startswith("-")


def _accepts(call: Callable[[], object]) -> bool:
    try:
        call()
    except RuntimeError:
        return False
    return True


def _reciprocal_in(ones: torch.Tensor) -> torch.dtype | None:
    """The dtype in which a division by a Python number takes its reciprocal, if it takes one."""
    # The f32 nearest to this divisor has a different reciprocal in f32 than it has itself.
    divisor = 1 + 0.49 * 2**-23
    if (ones / divisor).tolist()[0] != 1:
        return torch.float64
    # 41 times the f32 nearest to its reciprocal falls short of 1.
    return None if (ones * 41 / 41).tolist()[0] == 1 else torch.float32
