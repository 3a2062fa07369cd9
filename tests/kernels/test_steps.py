"""Step functions, in each spelling, on the floats around each of their steps."""

import pytest
import torch
from conformance import assert_identical, call_fused, check, every_value

import qfuse
from benchmarks.layouts import NF4_EDGES
from benchmarks.workloads import _to_e2m1

FP4_EDGES = (0.25, 0.75, 1.25, 1.75, 2.5, 3.5, 5.0)
CROWDED = (1e-9, 1e-3, 0.002, 1.0, 1.0000001, 300.0)


def counted(x, edges):
    return sum((x > edge).to(torch.uint8) for edge in edges)


def fp4_by_comparing(x):
    size = x.abs()
    code = sum((size >= edge if n % 2 else size > edge).int() for n, edge in enumerate(FP4_EDGES))
    return (code + 8 * torch.signbit(x)).to(torch.uint8)


def fp4_by_bits(x):
    bits, size = x.view(torch.int32), x.abs()
    small = (size + 2.0**22).view(torch.int32) - (149 << 23)
    normal = (size.view(torch.int32) - (126 << 23) + 2**21 - 1 + (bits >> 22 & 1)) >> 22
    code = torch.where(size < 6, torch.where(size < 1, small, normal), 7)
    return (code | (bits >> 28 & 8)).to(torch.uint8)


def nearest_level(x):
    levels = torch.full_like(x, -1.0)
    for edge in NF4_EDGES:
        levels = torch.where(x > edge, edge + 0.05, levels)
    return levels


SPELLINGS = {
    "rounded": _to_e2m1,
    "compared": fp4_by_comparing,
    "bits": fp4_by_bits,
    "ties away": lambda x: counted(x.abs(), FP4_EDGES) | ((x < 0).to(torch.uint8) << 3),
    "nf4": lambda x: counted(x, NF4_EDGES),
    "falling": lambda x: sum((x < edge).int() for edge in NF4_EDGES) * 3,
    "crowded": lambda x: counted(x, CROWDED + tuple(-edge for edge in CROWDED)),
    "zero": lambda x: counted(x, (*FP4_EDGES, 0.0, -0.5)) + (x >= 0),
    "levels": nearest_level,
}


@pytest.mark.parametrize("name", SPELLINGS)
def test_each_float_near_a_step(name, target):
    edges = torch.tensor([*FP4_EDGES, *NF4_EDGES, *CROWDED, 0.0, 0.5, 1.0, 2.0, 4.0, 6.0]).abs()
    near = (edges.view(torch.int32)[:, None] + torch.arange(-3, 4)).clamp(min=0).int().flatten()
    near = near.view(torch.float32)
    x = torch.cat([near, -near, every_value(torch.bfloat16).float()]).to(target)
    check(SPELLINGS[name], x)


@pytest.mark.parametrize("name", SPELLINGS)
def test_of_a_quotient(name, target):
    x = every_value(torch.bfloat16, target).roll(5).view(-1, 32)
    x = torch.where(x.isnan(), 0, x)
    scale = torch.tensor([0.25, 3.0, 0.37, 1e-3, -2.0, 7e4, 0.1, 1e-30], device=target)
    check(lambda x, scale: SPELLINGS[name](x / scale), x, scale.repeat(len(x) // 8)[:, None])


@pytest.mark.parametrize("op", [torch.add, torch.sub, torch.mul, torch.div])
def test_a_constant_in_host_memory_is_part_of_the_kernel(op, device):
    def fn(x):
        return op(x, torch.tensor(0x4A80_0001, dtype=torch.int32).view(torch.float32)), op(
            x, torch.tensor(0.1)
        )

    x = torch.randn(64, 256, device=device)
    assert_identical(call_fused(qfuse.jit(fn), x), fn(x))
    assert len(qfuse.explain(fn, x).kernels) == 1
