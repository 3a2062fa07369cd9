"""The instructions that CUDA kernels are meant to get. None of this needs a GPU."""

import pytest
import torch
from cuda_without_gpu import regions_of

import qfuse
from benchmarks.workloads import WORKLOADS

pytestmark = pytest.mark.skipif(torch.version.cuda is None, reason="this PyTorch ships no NVRTC")


def last_kernel(name, architecture=90):
    workload = WORKLOADS[name]
    fused = qfuse.jit(lambda *x: workload.fn(*x))
    return regions_of(fused, *workload.inputs(512, 4096, "cpu")).compile_for(architecture)[-1]


@pytest.mark.parametrize(
    ("name", "wanted", "unwanted"),
    [
        # The peak is found two values at a time, and one instruction clamps, rounds and packs two.
        ("per_token_fp8", "max.NaN.bf16x2 cvt.rn.satfinite.e4m3x2 exact_quotient", "pack_bytes"),
        ("per_token_int8", "min.NaN.bf16x2 cvt.pack.sat.s8", "pack_bytes"),
        # A quotient that is only rounded to bf16 is one product.
        ("group_int4", "fma.rn.bf16x2 reciprocal_of cvt.pack.sat.u8", "exact_quotient"),
        ("dequant_int4", "fma.rn.bf16x2", "round_bf16"),
        # A power of two divides as a product, and the small float is rounded by additions.
        ("mxfp4", "is_negative cvt.pack.sat.u8", "reciprocal_of rintf"),
        ("mxfp8_both_ways", "swizzled<", "reciprocal_of"),
    ],
)
def test_the_intended_instructions(name, wanted, unwanted):
    code = last_kernel(name)
    assert [word for word in wanted.split() if word not in code] == []
    assert [word for word in unwanted.split() if word in code] == []


def only_kernel(fn, *args):
    (code,) = regions_of(qfuse.jit(fn), *args).compile_for(90)
    return code


def test_packed_codes_are_stored_as_words():
    def six_bits(x):
        a, b, c, d = (x * 9).to(torch.uint8).unflatten(1, (-1, 4)).unbind(-1)
        return torch.stack((a << 2 | b >> 4, b << 4 | c >> 2, c << 6 | d), -1)

    code = only_kernel(six_bits, torch.rand(512, 4096).bfloat16())
    assert "store_run<12, 4" in code and "copy<16>(out" in code


def test_a_row_that_is_looked_up_is_loaded_as_words():
    table, positions = torch.rand(512, 4096).bfloat16(), torch.arange(256)
    assert "*(const Words<4, 16>*)(in0" in only_kernel(lambda x, i: x[i] * 2, table, positions)


def test_a_large_table_is_addressed_in_64_bits():
    rows = torch.empty(2**19, 4096, dtype=torch.bfloat16)
    small, large = (
        only_kernel(lambda x, i: x[i] * 2, x, torch.arange(9)) for x in (rows[:9], rows)
    )
    assert "(int)v" in small
    assert "(long long)v" in large


def test_one_thread_takes_a_short_column():
    def columns(x):
        return (x / x.abs().amax(1, keepdim=True) * 127).to(torch.int8)

    assert "combine_" not in only_kernel(columns, torch.rand(64, 16, 4096).bfloat16())


def test_reductions_share_a_barrier():
    code = only_kernel(lambda x: (x - x.amin(1, True)) / x.amax(1, True), torch.rand(512, 4096))
    assert (code.count("offer<"), code.count("__syncthreads")) == (2, 1)


def test_only_a_computed_dividend_is_divided_behind_a_branch():
    x, by = torch.rand(512, 4096).bfloat16(), torch.rand(512, 1)
    assert "if (ordinary)" not in only_kernel(lambda x, by: x / by, x, by)
    assert "if (ordinary)" in only_kernel(lambda x, by: (x + by) / by, x, by)


def test_a_long_row_leaves_room_for_a_second_block():
    code = only_kernel(lambda x: (x / x.amax(1, keepdim=True)).char(), torch.rand(256, 14336))
    assert "__launch_bounds__(256)" in code


def test_only_newer_gpus_overlap_launches():
    waits = ["griddepcontrol.wait" in last_kernel("mxfp8", sm) for sm in (80, 89, 90, 100)]
    assert waits == [False, False, True, True]
