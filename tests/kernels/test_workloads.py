"""Every workload, on every target, against eager."""

import pytest
import torch
from conformance import assert_identical, bytes_read, call_fused
from torch.utils._pytree import tree_leaves

import qfuse
from benchmarks.recipes import LOOKUPS, RECIPES
from benchmarks.workloads import WORKLOADS
from qfuse._tools.verify.hard import KINDS, hardened

every_workload = pytest.mark.parametrize("name", WORKLOADS)


def specified(name, kind, results):
    """The results without what eager itself doesn't hold steady."""
    results = tree_leaves(results)
    if name == "group_int4":
        # The zero that comes out of `amin` has either sign.
        results[2] = results[2] + 0.0
    if name.startswith("mx") and kind == "nan":
        # These read the bits of a NaN, which lies in the first 32 rows and columns.
        results = [result[32:] for result in results]
    return results


def arguments(name, rows, cols, device, kind=None):
    args = WORKLOADS[name].inputs(rows, cols, device)
    if kind is None:
        return args
    return tuple(hardened(x, kind) if x.is_floating_point() and x.dim() > 1 else x for x in args)


@every_workload
def test_hard_values(name, target):
    fn = WORKLOADS[name].fn
    compiled = torch.compile(fn, backend="qfuse", dynamic=False)
    for kind in (None, *KINDS):
        args = arguments(name, 256, 640, target, kind)
        actual, expected = call_fused(compiled, *args), fn(*args)
        assert_identical(specified(name, kind, actual), specified(name, kind, expected))


@every_workload
@pytest.mark.in_turn
def test_sizes_through_one_dynamic_graph(name, target):
    fn = WORKLOADS[name].fn
    compiled = torch.compile(fn, backend="qfuse", dynamic=True)
    for rows, cols in ((384, 256), (128, 128), (640, 1152), (128, 4096)):
        args = arguments(name, rows, cols, target)
        assert_identical(call_fused(compiled, *args), fn(*args))


def _layouts(x):
    """The same values transposed in memory, with gaps, at an odd address, and in repeated rows."""
    order = list(range(x.dim()))[::-1]
    yield x.permute(order).contiguous().permute(order)
    yield x.new_zeros(*x.shape[:-1], 3 * x.shape[-1] + 1)[..., 1::3].copy_(x)
    yield x.new_zeros(x.numel() + 1)[1:].view(x.shape).copy_(x)
    yield x.new_zeros(*x.shape[:-1], x.shape[-1] + 3)[..., 3:].copy_(x)
    yield x[:1].expand(x.shape)


@every_workload
@pytest.mark.in_turn
def test_layouts(name, target):
    fn = WORKLOADS[name].fn
    x, *rest = arguments(name, 128, 256, target)
    compiled = torch.compile(fn, backend="qfuse", dynamic=False)
    for laid_out in _layouts(x):
        assert_identical(call_fused(compiled, laid_out, *rest), fn(laid_out, *rest))


@pytest.mark.parametrize(
    "name",
    [
        "per_channel_int8_rows",
        "fake_quant_int4",
        "per_token_int8",
        "per_tensor_fp8",
        "rms_norm_fp8",
    ],
)
def test_ragged_sizes(name, target):
    fn = WORKLOADS[name].fn
    compiled = torch.compile(fn, backend="qfuse", dynamic=True)
    sizes = [(3, 5), (1, 1), (1, 67), (67, 1), (37, 4099), (2, 150_001), (70_001, 3)]
    for rows, cols in sizes + [(2, cols) for cols in (7, 8, 9, 15, 16, 17, 33, 63, 65)]:
        args = arguments(name, rows, cols, target)
        assert_identical(call_fused(compiled, *args), fn(*args))


@every_workload
def test_passes_over_memory(name, device):
    workload = WORKLOADS[name]
    args = arguments(name, 2048, 2048, device)
    report = qfuse.explain(workload.fn, *args)
    inputs = sum(x.nbytes for x in args)
    outputs = sum(x.nbytes for x in tree_leaves(workload.fn(*args)))
    assert report.fallbacks == []
    assert len(report.kernels) == (1 if workload.passes == 1 else 3)
    # Partial results add a little, and so does a function's table.
    slack = inputs * 0.01 * workload.passes
    assert abs(bytes_read(report) - workload.passes * inputs) <= slack
    assert abs(sum(k.bytes_written for k in report.kernels) - outputs) <= min(slack, outputs * 0.1)


@every_workload
def test_pytorch_runs_no_kernel(name, device):
    """The profiler sees every op that PyTorch runs, whatever `explain` says."""
    args, fn = arguments(name, 128, 256, device), WORKLOADS[name].fn
    compiled = torch.compile(fn, backend="qfuse")
    compiled(*args)
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU]) as profile:
        call_fused(compiled, *args)
    ops = [event for event in profile.events() if event.name.startswith("aten::")]
    outermost = {op.name.replace("::", ".") for op in ops if op.cpu_parent not in ops}
    assert outermost <= {"aten.empty_strided"}


def _in_f64(name, args):
    """What the workload stands for, before it rounds to codes."""
    x = args[0].double()
    if name == "rms_norm_fp8":
        return x * torch.rsqrt(x.pow(2).mean(-1, keepdim=True) + 1e-6) * args[1].double()
    if name == "silu_mul_fp8":
        return torch.nn.functional.silu(x) * args[1].double()
    return WORKLOADS[name].fn(x)


def _error(results, reference):
    if isinstance(results, tuple):
        codes, scale = results
        results = (codes.double().view(*scale.shape, -1) * scale[..., None]).view(codes.shape)
    return ((results - reference).norm() / reference.norm()).item()


@pytest.mark.parametrize("name", ["rms_norm_fp8", "silu_mul_fp8", "clip_search"])
def test_fast_mode_is_as_accurate_as_eager(name, target):
    fn, args = WORKLOADS[name].fn, arguments(name, 256, 2048, target)
    fast = call_fused(torch.compile(fn, backend="qfuse", mode="fast"), *args)
    reference = _in_f64(name, args)
    assert _error(fast, reference) <= 1.05 * _error(fn(*args), reference)


def _is_wide_float_matrix(x):
    return x.is_floating_point() and x.itemsize > 1 and x.dim() > 1


@pytest.mark.parametrize("name", RECIPES | LOOKUPS)
def test_further_recipes(name, target):
    recipe = (RECIPES | LOOKUPS)[name]
    jitted, args = qfuse.jit(recipe.fn), recipe.inputs(256, 768, target)
    assert not qfuse.explain(jitted, *args).fallbacks
    for kind in ("ties", "subnormals"):
        hard = [hardened(x, kind) if _is_wide_float_matrix(x) else x for x in args]
        hard = [torch.empty_like(x).copy_(y) for x, y in zip(args, hard, strict=True)]
        assert_identical(call_fused(jitted, *hard), recipe.fn(*hard))
