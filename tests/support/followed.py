"""Checks ops whose lowering follows eager's own kernel, on data that shows any other order."""

import contextlib
import platform

import torch
from conformance import assert_identical
from direct import Tally, traced

FLOATS = [torch.float32, torch.bfloat16, torch.float16, torch.float64]
# Part of each reason for which an op is known to stay with PyTorch. Its Arm build has some
# functions and orders that qfuse lacks.
UNMATCHED = ["f64 form", *["other bits on samples"] * (platform.machine() == "aarch64")]


@contextlib.contextmanager
def threads(count):
    before = torch.get_num_threads()
    torch.set_num_threads(count)
    try:
        yield
    finally:
        torch.set_num_threads(before)


def cancelling(shape, dtype, device, dims=None):
    """Large values that cancel along `dims`, among small ones."""
    x = torch.randn(shape, device=device)
    opposed = x - x.flip([*range(x.ndim)] if dims is None else dims)
    return torch.where(opposed.abs() > 1, opposed * 2**9, x / 2**9).to(dtype)


def shifted(x, by):
    """A copy that starts this many elements after an aligned address."""
    return x.new_empty(x.numel() + by)[by:].view(x.shape).copy_(x)


def problem(fn, *args):
    """What keeps `fn` from fusing whole with eager's bits, if anything does."""
    with Tally() as tally:
        actual = traced(fn, *args)(*args)
    # These few are known not to match, and are then checked like the rest.
    if [each for each in tally.fallbacks if not any(part in each.reason for part in UNMATCHED)]:
        return f"{tally.fallbacks[0].op} runs in PyTorch: {tally.fallbacks[0].reason}"
    try:
        assert_identical(actual, fn(*args))
    except AssertionError as difference:
        return f"WRONG: {difference}"
    return None if tally.regions or tally.fallbacks else "no kernel ran"


def assert_followed(cases):
    """Each case is a function and its arguments. All are tried, so a failure shows its kind."""
    problems = []
    for fn, *args in cases:
        if found := problem(fn, *args):
            likes = [(x.dtype, [*x.shape], x.stride(), x.storage_offset()) for x in args[:1]]
            problems.append(f"{getattr(fn, '__name__', fn)} of {likes}: {found}")
    assert not problems, f"{len(problems)} failed:\n" + "\n".join(problems)
