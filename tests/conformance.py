"""What "identical to eager" means."""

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
