"""Packed, transposed and unaligned layouts, on every target, against eager."""

import pytest
import torch
from conformance import assert_identical, call_fused, check
from cuda_without_gpu import regions_of

import qfuse
from benchmarks.generated import generate
from benchmarks.layouts import LAYOUTS
from qfuse._tools.verify.hard import hardened

GENERATED = [*generate(0, 48).values()]
QUICK = 16


@pytest.mark.parametrize("name", LAYOUTS)
def test_a_layout_is_one_kernel(name, target):
    fn, inputs = LAYOUTS[name].fn, LAYOUTS[name].inputs
    jitted = qfuse.jit(fn)
    for kind in (None, "ties"):
        x, *rest = inputs(384, 640, target)
        x = hardened(x, kind) if kind and x.itemsize > 1 else x
        assert_identical(call_fused(jitted, x, *rest), fn(x, *rest))
    report = qfuse.explain(jitted, x, *rest)
    assert (len(report.kernels), report.fallbacks) == (1, [])


@pytest.mark.parametrize("number", range(len(GENERATED)))
def test_a_generated_recipe(number, target, long):
    if number >= QUICK and not (long or target == "cuda"):
        pytest.skip("this is part of the long form")
    workload = GENERATED[number]
    args = workload.inputs(*[(384, 512), (512, 384), (128, 128)][number % 3], target)
    assert_identical(call_fused(qfuse.jit(workload.fn), *args), workload.fn(*args))


@pytest.mark.parametrize("dtype", [torch.int8, torch.float16, torch.float32])
@pytest.mark.parametrize(("start", "width"), [(0, 67), (1, 130), (3, 1021), (6, 2055)])
def test_rows_that_start_and_end_anywhere(target, dtype, start, width):
    def fn(x, weights):
        rows = x[:, start : start + width]
        places = torch.arange(width, device=x.device)
        peak = (rows * weights).amax(1, keepdim=True)
        return rows - peak, (rows > 0).sum(1), (rows + places).to(torch.int8), rows.t().contiguous()

    # What lies around the rows would win any maximum.
    x = torch.full((77, width + 9), 100, dtype=dtype, device=target)
    x[:, start : start + width] = torch.randint(-9, 9, (77, width), device=target)
    weights = torch.randint(1, 4, (width + 1,), device=target).to(dtype)[1:]
    check(fn, x, weights)
    check(fn, x.flatten()[width + 10 : -width - 8].view(-1, width + 9), weights)


@pytest.mark.parametrize("widths", [(1, 16), (2, 15), (3, 65), (4, 8, 5)])
def test_records_of_any_size(target, widths):
    def fn(x):
        head, *fields = (x[:, : width + n][:, n:] * (n + 1) for n, width in enumerate(widths))
        return torch.cat([head + x.amax(1, keepdim=True), *fields], 1)

    check(fn, torch.randint(256, (2051, 72), dtype=torch.uint8, device=target))


@pytest.mark.parametrize(
    "fn",
    [
        lambda x: (x > 3).sum(-1).int() >> 8,
        lambda x: ((x & 15) >> 4).amax(-1),
        lambda x: (x.argmax(-1, keepdim=True).int() << 8 | x & 255).byte(),
        lambda x: (x.float().sum(-1, keepdim=True).view(torch.int32) << 8 | x & 255).byte(),
    ],
)
def test_a_reduction_whose_bits_are_all_dropped(fn, target):
    check(fn, torch.randint(9, (64, 32), dtype=torch.int32, device=target))


def test_a_negative_divisor_keeps_the_sign_of_a_zero_that_is_seen(target):
    x = torch.randn(64, 256, device=target).half().float() * (torch.arange(256, device=target) % 3)
    scale = torch.randn(64, 1, device=target)
    check(lambda x, scale: x / scale, x, scale)
    check(lambda x, scale: (x / scale + 8.5).clamp(0, 15).to(torch.uint8), x, scale)


@pytest.mark.parametrize(("rows", "reads_around"), [(16, True), (15, False)])
def test_a_gpu_reads_no_aligned_word_that_passes_a_tensors_end(rows, reads_around):
    x = torch.randn(rows, 4099, dtype=torch.bfloat16)
    (code,) = regions_of(lambda x: x.abs().amax(1), x).compile_for(90)
    assert ("load_skewed" in code) == reads_around
