"""Asks eager for every answer of a library function, where there are few enough to keep."""

import functools
from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor

from qfuse._torch.compare import is_identical
from qfuse._torch.dialect import really_running

Function = Callable[[Tensor], Tensor]

# The floats on each side of a step that are tried, to see that there is just one.
_NEIGHBOURS = 48
# The least grain of eager's parallel loops.
_UNSHARED = 2048


def _on_this_thread(function: Function, x: Tensor) -> Tensor:
    """A worker thread may flush subnormals, so on a CPU no piece is large enough to be shared."""
    pieces = x.split(max(1, _UNSHARED // x[0].numel())) if x.is_cpu else [x]
    return torch.cat([function(piece) for piece in pieces])


class Table(NamedTuple):
    values: Tensor
    # Whether eager gives other values where the inner stride isn't 1.
    dense_only: bool


@functools.lru_cache(maxsize=256)
def of_every_value(function: Function, dtype: torch.dtype, device: torch.device) -> Table | None:
    """For a 16-bit dtype, by an input's bits. It is `None` if an element's position matters."""
    with really_running():
        x = torch.arange(2**16, device=device).to(torch.int16).view(dtype)
        values = _on_this_thread(function, x)
        # Rows this short are all tail, and have no vector loop.
        tails = _on_this_thread(function, x.view(-1, 4).repeat(1, 2)[:, :4]).flatten()
        strided = _on_this_thread(function, x.repeat_interleave(2)[::2])
        if values.dtype != dtype or not is_identical(tails, values):
            return None
        unlike = (strided.view(torch.int16) != values.view(torch.int16)) & ~values.isnan()
        doubtful = unlike.nonzero().flatten()[::64][:64].tolist()
        if not all(is_identical(function(x[n : n + 1]), values[n : n + 1]) for n in doubtful):
            return None
        return Table(values, bool(doubtful))


@functools.cache
def log2_steps(rounding: Function, device: torch.device) -> Tensor | None:
    """For each f32 exponent, the least float with it whose rounded `log2` is one more.

    Just under a power of two the logarithm rounds up, at a point that the library decides.
    """
    with really_running():
        exponents = torch.arange(-149, 128, dtype=torch.float64, device="cpu")
        low = torch.tensor([2.0**n for n in range(-149, 128)], dtype=torch.float32, device="cpu")
        first = low.view(torch.int32)[:, None]
        end = torch.cat([first[1:], first.new_tensor([[0x7F80_0000]])])

        def excess(bits: Tensor) -> Tensor:
            x = bits.clamp(first, end - 1).view(torch.float32).to(device)
            return rounding(_on_this_thread(torch.log2, x)).cpu() - exponents[:, None]

        below, step = first - 1, end
        for _ in range(24):
            middle = below + (step - below + 1) // 2
            raised = (excess(middle) > 0) | (middle >= end)
            below, step = torch.where(raised, below, middle), torch.where(raised, middle, step)
        near = torch.arange(-_NEIGHBOURS, _NEIGHBOURS, dtype=torch.int32, device="cpu")
        tried = torch.cat([point + near for point in (first, step, end)], 1).clamp(first, end - 1)
        if not torch.equal(excess(tried), (tried >= step).double()):
            return None
        return step.flatten().view(torch.float32).to(device)


@functools.cache
def gives_powers_of_two(function: Function, dtype: torch.dtype, device: torch.device) -> bool:
    """Whether a function of whole numbers is exactly two to their power, rounded to f32."""
    with really_running():
        whole = [*range(-160, 140), -1000, 1000]
        if not dtype.is_floating_point:
            whole = [n for n in whole if torch.iinfo(dtype).min <= n <= torch.iinfo(dtype).max]
        x = torch.tensor(whole, device="cpu").to(device, dtype)
        exact = torch.tensor([2.0**n for n in x.tolist()], dtype=torch.float64, device="cpu")
        both = (x, x.repeat_interleave(2)[::2])
        return all(is_identical(function(each).cpu(), exact.float()) for each in both)
