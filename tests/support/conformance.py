"""What "identical to eager" means."""

import torch
from torch.utils._pytree import tree_leaves

from qfuse import _native
from qfuse._torch.compare import differs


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


def every_value(dtype, device="cpu"):
    """Each bit pattern of a dtype of 8 or 16 bits."""
    if dtype == torch.bool:
        return torch.tensor([False, True] * 32, device=device)
    raw = torch.int16 if dtype.itemsize == 2 else torch.int8
    return torch.arange(2 ** (8 * dtype.itemsize), device=device).to(raw).view(dtype)


def around_every_tie(dtype):
    """Each tie of a narrow float is a bf16 or f16, or lies halfway between two."""
    points = torch.cat(
        [every_value(narrow).to(dtype) for narrow in (torch.bfloat16, torch.float16)]
    )
    points = torch.cat([points, (points[1:] + points[:-1]) / 2])
    return torch.cat([points, points.nextafter(points * 2), points.nextafter(points / 2)])


def bytes_read(report):
    """Those of the inputs. A CPU also reads a table for a 16-bit `silu`."""
    on_cpu = (kernel for kernel in report.kernels if "cuda" not in kernel.target)
    tables = sum(kernel.ops.count("aten.silu") for kernel in on_cpu)
    return sum(kernel.bytes_read for kernel in report.kernels) - tables * 2**17
