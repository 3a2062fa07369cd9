"""The instructions that CUDA kernels are meant to get. None of this needs a GPU."""

import pytest
import torch
from cuda_without_gpu import regions_of

import qfuse
from benchmarks.workloads import WORKLOADS

pytestmark = pytest.mark.skipif(torch.version.cuda is None, reason="this PyTorch ships no NVRTC")


def last_kernel(name, architecture=90):
    workload = WORKLOADS[name]
    fused = qfuse.jit(lambda *x: workload.fn(*x), mode="fast" if workload.inexact else "default")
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


def test_only_newer_gpus_overlap_launches():
    waits = ["griddepcontrol.wait" in last_kernel("mxfp8", sm) for sm in (80, 89, 90, 100)]
    assert waits == [False, False, True, True]
