"""Results whose order in memory isn't their operands'. A GPU gathers them in shared memory."""

import random

import pytest
import torch
from conformance import assert_identical, call_fused
from cuda_without_gpu import Regions
from direct import traced
from routes import observed


def transposed(x):
    return (x.t() + x.t()).contiguous()


def in_pairs(x):
    return torch.stack((x.t(), -x.t()), -1)


def side_by_side(x):
    return torch.cat((x.t()[:, :3], x.t()), -1)


def blocks_swapped(x):
    return (
        x.unflatten(1, (-1, 8)).permute(1, 2, 0).flatten(0, 1).unflatten(0, (4, -1)).mT.contiguous()
    )


def group_peaks(x):
    groups = x.unflatten(1, (-1, 8))
    peak = groups.amax(-1, keepdim=True)
    return (groups - peak).flatten(1).t().contiguous(), peak.squeeze(-1).t().contiguous()


def in_threes(x):
    runs = x.t().unflatten(0, (-1, 8))
    return torch.stack([runs[:, n] + runs[:, 7 - n] for n in range(3)], -1)


def spread(x):
    """The result is the larger, so it is the operand that is transposed."""
    return (x.t()[..., None] * torch.arange(8, device=x.device).to(x.dtype)).contiguous()


@pytest.mark.parametrize(
    "fn", [transposed, in_pairs, in_threes, spread, side_by_side, blocks_swapped, group_peaks]
)
@pytest.mark.parametrize("dtype", [torch.int8, torch.float16, torch.float32, torch.int64], ids=str)
def test_at_ragged_sizes(fn, dtype, device):
    for shape in ((3, 8), (37, 72), (130, 264), (256, 1024), (1000, 520)):
        x = torch.randint(1, 60, shape, device=device).to(dtype)
        assert_identical(call_fused(traced(fn, x), x), fn(x))


def random_layouts(seed, device):
    """A tensor less its peaks along some axes, and the peaks, each in an order of its own."""
    rng = random.Random(seed)
    sizes = [1, 2, 3, 4, 8, 16, 24, 32, 33, 64, 100, 128, 130, 256, 520]
    while not 100 < torch.Size(shape := rng.choices(sizes, k=rng.randint(2, 4))).numel() < 300_000:
        pass
    given, wide, narrow = (rng.sample(range(len(shape)), len(shape)) for _ in range(3))
    reduced = rng.sample(range(len(shape)), rng.randint(1, len(shape) - 1))
    dtypes = rng.choices([torch.int8, torch.bfloat16, torch.float32, torch.float64], k=3)

    def fn(x):
        peak = x.amax(reduced, keepdim=True)
        results = (peak - x).permute(wide).to(dtypes[1]), peak.permute(narrow).to(dtypes[2])
        return [each.contiguous() for each in results]

    return fn, torch.randint(1, 99, shape, device=device).to(dtypes[0]).permute(given)


@pytest.mark.parametrize("batch", range(4))
def test_random_layouts(batch, device, long):
    for seed in range(batch, 1000 if long else 40, 4):
        fn, x = random_layouts(seed, device)
        assert_identical(call_fused(traced(fn, x), x), fn(x))


@pytest.mark.skipif(torch.version.cuda is None, reason="this PyTorch ships no NVRTC")
@pytest.mark.parametrize("fn", [transposed, side_by_side, group_peaks, torch.neg])
def test_only_scattered_stores_are_gathered(fn):
    """A smaller kernel may do better with small blocks that store whole sectors."""
    x = torch.ones(4000, 2056).half()
    with Regions() as seen:
        traced(fn, x)(x)
    assert any("stage" in code for code in seen.compile_for(90)) == (fn is not torch.neg)


@pytest.mark.usefixtures("fuse_at_any_size")
@pytest.mark.parametrize("offset", [0, 1, 2, 4])
def test_a_transposed_write_to_an_input_that_is_not_aligned(target, offset):
    def fn(x, y):
        x.copy_(y * 2), y.neg_()

    memory = torch.zeros(offset + 67 * 6 * 256, dtype=torch.float16, device=target)
    x = memory[offset:].view(6, 67, 256).transpose(0, 1)
    y = torch.randn(67, 256, 6, device=target).half().mT
    assert not observed("jit", fn, x, y).fallbacks
    assert not observed("jit", fn, memory[offset:].view(256, -1).t(), y.reshape(-1, 256)).fallbacks
