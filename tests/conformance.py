"""What "identical to eager" means, and the inputs that test it hardest."""

import math

import torch
from torch.utils._pytree import tree_leaves

from qfuse import _native
from qfuse._measure.compare import differs


def assert_identical(actual, expected, *, strides=True):
    """Every bit, dtype, shape and stride is eager's."""
    actual, expected = tree_leaves(actual), tree_leaves(expected)
    for position, (a, e) in enumerate(zip(actual, expected, strict=True)):
        if not isinstance(e, torch.Tensor):
            assert a == e
            continue
        assert (a.dtype, a.shape, a.device) == (e.dtype, e.shape, e.device), f"result {position}"
        assert not strides or a.stride() == e.stride(), (
            f"result {position}: {a.stride()} != {e.stride()} for {e.shape}"
        )
        wrong = differs(a, e).nonzero()
        if len(wrong):
            at = tuple(wrong[0].tolist())
            raise AssertionError(
                f"result {position} has {len(wrong)} of {e.numel()} elements wrong; "
                f"at {at} it has {a[at].item()!r} for {e[at].item()!r}"
            )


def run_fused(fn, *args, **options):
    """Calls `fn` compiled, and asserts that a kernel ran: Dynamo may fall back silently."""
    return call_fused(torch.compile(fn, backend="qfuse", **{"dynamic": False} | options), *args)


def call_fused(compiled, *args):
    before = _native.kernels_run()
    result = compiled(*args)
    assert _native.kernels_run() > before, "no qfuse kernel ran"
    return result


def check(fn, *args, **options):
    assert_identical(run_fused(fn, *args, **options), fn(*args))


def special_values(dtype):
    """Finite values at the edges of a float dtype, with ties and both zeros."""
    info = torch.finfo(dtype)
    sizes = [0.0, 0.5, 1.5, 2.5, 3.5, 127.5, 448.0, 464.0, info.max, info.tiny, info.tiny / 4]
    sizes += [info.tiny * info.eps, 1 + info.eps, 0.5 - info.eps / 4]
    return torch.tensor(
        [sign * size for size in sizes for sign in (1, -1)], dtype=torch.float64
    ).to(dtype)


def hardened(x, kind):
    """A copy of a tensor, seen as a matrix, with hard values of one kind planted in it."""
    hard = x.cpu().clone(memory_format=torch.contiguous_format)
    rows = hard.view(-1, hard.shape[-1] if hard.dim() <= 2 else math.prod(hard.shape[2:]))
    generator = torch.Generator().manual_seed(1)

    def sprinkle(where, values, share):
        picks = values.to(x.dtype)[torch.randint(len(values), where.shape, generator=generator)]
        where.copy_(torch.where(torch.rand(where.shape, generator=generator) < share, picks, where))

    special = special_values(x.dtype)
    if kind == "ties":
        # A peak of 127.5, 448, 6 or 7.5 makes a scale that is a power of two, so halves stay ties.
        for start, peak in enumerate((127.5, 448.0, 6.0, 7.0, 7.5)):
            part = rows[start::5]
            steps = torch.randint(-255, 256, part.shape, generator=generator) / 4
            part.copy_(steps.clamp(-peak, peak))
            part[:, 0::16], part[:, 1::16] = peak, -peak
    elif kind == "zeros":
        rows[::2] = 0.0
        rows[1::4] = -0.0
        sprinkle(rows[3::4], torch.tensor([0.0, -0.0]), 0.5)
    elif kind == "tiny":
        rows[0::3] *= torch.finfo(x.dtype).tiny / 8
        rows[1::3] *= 2.0**-100
        sprinkle(rows[2::3], special[special.abs() < 1e-3], 0.2)
    elif kind == "extremes":
        sprinkle(rows, special, 0.02)
    elif kind == "infinities":
        sprinkle(rows[::3], torch.tensor([math.inf, -math.inf]), 0.01)
    elif kind == "nan":
        sprinkle(rows[:32, :32], torch.tensor([math.nan, -math.nan]), 0.03)
    return hard.to(x.device)


HARD_KINDS = ("ties", "zeros", "tiny", "extremes", "infinities", "nan")
