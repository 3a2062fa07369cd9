"""Each exact rewrite at the edges of its precondition, switched on and off, against eager."""

import functools

import pytest
import torch
from conformance import around_every_tie, assert_identical, call_fused
from cuda_without_gpu import Regions
from direct import traced
from torch import bfloat16 as bf16
from torch import float8_e4m3fn as e4m3
from torch import int8, uint8, where
from torch.utils._python_dispatch import TorchDispatchMode

from benchmarks.workloads import WORKLOADS
from qfuse import _native
from qfuse._runtime.observer import Observer


def peak(x):
    return x.abs().amax(-1, keepdim=True)


def power_of_two(x, lowest, highest):
    return ((peak(x).view(torch.int32) >> 23).clamp(lowest, highest) << 23).view(torch.float32)


def dropping_nan(x, low, high):
    x = where(x < high, x, high)
    return where(low < x, x, low)


def restored(x):
    return x + (x.round() - x)


def signs(x):
    return x.round(), x < 0, x == 0


def negative(x):
    """On a CPU, PyTorch 2.11 picks between opposite zeros by their place in its loop."""
    least = torch.minimum(x, -x)
    return least + 0.0 if x.is_cpu and torch.__version__ < "2.12" else least


def codes(x):
    return x.round().clamp(0, 255).to(uint8)


def chosen(x, top, step):
    size = x.abs().clamp(max=top)
    return where(size < 9, (size * 4).clamp(max=99).round(), (size * 0.5).round() + step)


def stepped(size, first=2, least=0.5):
    step = where(size < first, least, where(size < 2 * first, 2.0 * least, 4.0 * least))
    return (size / step).round() * step


def counted(x, edges):
    return sum((x > edge).to(uint8) for edge in edges)


HALVES = (bf16, torch.float16)
BYTE_ENDS = ((0, 15), (1, 255), (0, 256), (-1, 255), (-127, 127), (-129, 5), (-128, 128), (9, 9))

# The first function of each is one that the rewrite changes. The rest stand at the edges of its
# precondition, just inside or just outside. `x` is f32, `n` is int64, and both are in rows.
EDGES = {
    "fold_constants": [
        lambda x, n: x * (torch.full_like(x, 3.0) / torch.full_like(x, 7.0)),
        lambda x, n: x * (torch.full_like(x, 1e-38) * torch.full_like(x, 1e-3)),
        lambda x, n: x + torch.full_like(x, -0.4).round(),
        lambda x, n: n + (torch.full_like(n, 2**62) * 4 + (torch.full_like(n, -1) << 64)),
        lambda x, n: x * torch.full_like(x, 464.0).to(e4m3).float(),
    ],
    "drop_neutral_operand": [
        lambda x, n: x * 1.0 / 1.0 - 0.0,
        lambda x, n: (x + 0.0, x + -0.0, x - -0.0, x * 0.0, x.abs() + 0.0),
        lambda x, n: [n.clamp(lo, hi) & 15 for lo, hi in ((0, 15), (0, 16), (-1, 15))],
        lambda x, n: (n.clamp(0, 14) & 14, n & -1, n | -1, n & 0, n.clamp(0, 2**54) & 2**54 - 1),
    ],
    "drop_idle_op": [
        lambda x, n: x.round().floor().clamp(-3, 3).clamp(-3, 3),
        lambda x, n: (x.clamp(min=0).abs(), x.clamp(min=-0.0).clamp(min=0.0), x.relu().relu()),
        lambda x, n: (x.clamp(-3, 3.5).clamp(-3, 3), x.round().clamp(max=2.5).round()),
        lambda x, n: ((x.round() * 0.5).floor(), (x.round() + 0.5).trunc(), ~~n),
        lambda x, n: torch.maximum(x.clamp(min=2), x.flip(1).clamp(max=2)),
    ],
    "decide_comparison": [
        lambda x, n: where(x.abs() < 0, x, -x),
        lambda x, n: [test(x.clamp(0, 7), 7) for test in (torch.lt, torch.le, torch.gt, torch.ne)],
        lambda x, n: (x.abs() >= 0, x == x, x.nan_to_num() == x.nan_to_num()),
        lambda x, n: (x.abs() > -1, x.double().abs() >= 0, x.abs() <= torch.inf, x * x >= 0),
        lambda x, n: (-x.abs() < 1, where(x.abs() > -1, -1.0, x.abs()), x.abs() != -1),
        lambda x, n: (n.clamp(0, 2**53 + 1) <= 2**53, n.clamp(min=2**53) < 2**53 + 1),
    ],
    "simplify_select": [
        lambda x, n: where(x < 3, x, 3.0),
        lambda x, n: (where(x < 0, x, 0.0), where(x > 0, x, 0.0), where(x <= 0, x, 0.0)),
        lambda x, n: (where(x > -0.0, x, -0.0), where(x == 0, 0.0, x), where(x < 0, x.double(), 0)),
        lambda x, n: (where(x < -x, x, -x), where(x < -x, -x, x), where(~(x < 1), x, 1.0)),
    ],
    "shorten_conversions": [
        lambda x, n: x.double().float() + 1,
        lambda x, n: [x.round().clamp(-top, top).to(bf16).float() for top in (256, 257, 259)],
        lambda x, n: [n.clamp(0, top).float().long() for top in (2**24, 2**24 + 1)],
        lambda x, n: (x.round().clamp(-9, 9).int().float(), x.half().to(bf16), n.short().byte()),
        lambda x, n: (n.char().short(), n.clamp(-128, 128).char().long(), n.byte().char().int()),
        lambda x, n: x.round().clamp(-4, 4).to(torch.float8_e4m3fnuz).float(),
    ],
    "narrow_integers": [
        lambda x, n: (x.clamp(-99, 99).long() * 3 + 1).float(),
        lambda x, n: [n.clamp(-top, top) * 2 for top in (2**30 - 1, 2**30, 2**31)],
        lambda x, n: [x.clamp(-top, top).long() for top in (2.0**31 - 128, 2.0**31)],
        lambda x, n: [n.clamp(-5, 5) >> n.clamp(0, top) for top in (31, 32, 64)],
        lambda x, n: (-n.clamp(-(2**31), 0), n.clamp(0, 1) << 31, n.clamp(-(2**31), 0).abs()),
    ],
    "merge_shifts": [
        lambda x, n: n.int() >> 23 << 23,
        lambda x, n: (n.int() >> 23 << 22, n.int() >> 31 << 31, n.int() >> 32 << 32, n >> 63 << 63),
        lambda x, n: [(n.int() & mask) << 24 for mask in (0xFF, 0x7F, 0x1FF)],
        lambda x, n: [n.int().byte().int() << places for places in (23, 24, 25)],
    ],
    "divide_by_power_of_two": [
        lambda x, n: x / power_of_two(x, 1, 253),
        lambda x, n: [x / power_of_two(x, *ends) for ends in ((0, 254), (1, 254), (1, 255))],
        lambda x, n: [x / torch.full_like(x, 2.0**e) for e in (-126, -127, -128, -149, 127)],
        lambda x, n: x / torch.full_like(x, 1 + 2**-23),
    ],
    "divide_by_choice": [
        lambda x, n: x / where(x < 2, 0.5, where(n > 0, 4.0, -2.0)),
        lambda x, n: [x / where(x < 2, 0.5, step) for step in (3.0, 2.0**127, 2.0**-127, 0.0)],
    ],
    "round_to_step": [
        lambda x, n: stepped(x.abs().clamp(max=6)),
        lambda x, n: [stepped(x.abs().clamp(max=top)) for top in (7.99, 8, 2**22, 2**22 + 2)],
        lambda x, n: [stepped(x.clamp(low, 6)) for low in (-1, -0.0, 0.0)],
        lambda x, n: [stepped(x.abs().clamp(max=6), first=first) for first in (1, 1.75, 4)],
        lambda x, n: [stepped(x.abs().clamp(max=6), least=least) for least in (0.25, 0.75, 8)],
        lambda x, n: stepped((x / peak(x) * 6).abs().clamp(max=6)).copysign(x / peak(x) * 6),
    ],
    "roll_loops": [
        lambda x, n: functools.reduce(lambda y, k: (y - k) / y.abs().amax(1, True), range(5), x),
    ],
    "saturate_in_the_cast": [
        lambda x, n: x.clamp(-448, 448).to(e4m3),
        lambda x, n: [x.clamp(-top, top).to(e4m3) for top in (432, 447, 464, 465, torch.inf)],
        lambda x, n: (where(x < 448, x, 448.0).to(e4m3), x.clamp(min=448).to(e4m3)),
    ],
    "test_bool_directly": [
        lambda x, n: where((x > 0).int().bool(), x, 1.0),
        lambda x, n: ((x > 0).int() != 1, x.clamp(-1, 1).nan_to_num().int() != 0),
    ],
    "straight_through": [
        lambda x, n: restored(x.to(bf16)),
        lambda x, n: (restored(x), restored(x.half()), restored(x).to(bf16)),
        lambda x, n: (x.to(bf16).floor() - x.to(bf16), (x.round() - x).to(bf16)),
    ],
    "shift_bool_by_selecting": [
        lambda x, n: (x < 0).int() << 3,
        lambda x, n: [(x < 0).int() << places for places in (30, 31, 32)],
        lambda x, n: ((x < 0).byte() << 7, (x < 0).byte() << 8, (x < 0).char() << 7),
    ],
    "respell_steps": [
        lambda x, n: counted(x, (0.25, 0.75, 1.25, 1.75, 2.5, 3.5, 5.0)),
        lambda x, n: (counted(x, (-2, -0.0, 1e-40, 1, 1e30)), counted(x.abs(), range(1, 16))),
    ],
    "flatten_extremes": [
        lambda x, n: (y := x - (x.amax(-1, keepdim=True) + 0.0))[:, ::2] + y[:, 1::2],
        lambda x, n: torch.maximum(x[:, ::2], x[:, 1::2]).amax(-1) + 0.0,
        lambda x, n: (x / peak(x))[:, ::2] + (x / peak(x))[:, 1::2],
        lambda x, n: torch.minimum(x[:, ::2], x[:, 1::2]).amax(-1) + 0.0,
        lambda x, n: torch.maximum(x.abs(), -x - 1).amax(-1) + 0.0,
    ],
    "compare_f16_as_bits": [
        lambda x, n: peak(x.half()),
        lambda x, n: (x.half().amax(-1) + 0.0, x.half().amin(-1) + 0.0, x.half().abs().amin(-1)),
    ],
    "keep_low_bits": [
        lambda x, n: (n.byte() + 3) * 5,
        lambda x, n: ((n.byte() + 3) >> 1, (n.byte() * 5).short().byte(), (n.char() + 3).short()),
        lambda x, n: (n.byte() << (n.byte() + 250), where(x > 0, n.char() * 3, 1) - 7),
    ],
    "round_to_bf16_by_splitting": [
        lambda x, n: x.to(bf16).round().clamp(0, 15).to(uint8),
        lambda x, n: [x.to(bf16).float().round().clamp(-top, top).short() for top in (256, 257)],
        lambda x, n: [x.to(bf16).round().clamp(-top, top).short() for top in (65536, 131072)],
    ],
    "round_by_adding": [
        lambda x, n: x.round().clamp(-128, 127).to(int8),
        lambda x, n: [(x.round() + step).clamp(0, 255).to(uint8) for step in (2, 3, 0.5, 65537)],
        lambda x, n: [x.round().clamp(-top, top).short() for top in (65536, 65537, 2**22 + 1)],
        lambda x, n: [(x * by).round().clamp(-8, 7).to(int8) for by in (0.5, 2.0**100, 3)],
        lambda x, n: [x.abs().clamp(max=top).round() for top in (2**23 - 1, 2**23, 2**23 + 1)],
        lambda x, n: x.double().round().clamp(-128, 127).to(int8),
        lambda x, n: dropping_nan(x.round(), -8.0, 7.0).to(int8),
        lambda x, n: dropping_nan(x.to(bf16).float().round(), 0.0, 15.0).to(uint8),
        lambda x, n: where(x.abs() < 4, (x * 2).round().clamp(-8, 8), 9.0).to(int8),
        lambda x, n: (x.round() + n.clamp(-3, 3)).clamp(-128, 127).to(int8),
        lambda x, n: [chosen(x, 60, step) for step in (2, 3, 0.5, -2, 2**23 - 32, 2**23 - 30)],
        lambda x, n: [chosen(x, top, 0) for top in (2**24 - 2, 2**24, 2**25)],
    ],
    "clamp_as_integer": [
        lambda x, n: x.round().clamp(-128, 127).to(int8),
        lambda x, n: [x.clamp(-top, top).int() for top in (7, 7.5, 2**31 - 128)],
        lambda x, n: x.double().clamp(-(2**31) + 1, 2**31 - 1).int(),
        lambda x, n: [(x.double().round() + step).clamp(-9, 9).char() for step in (0, 0.5)],
    ],
    "divide_by_reciprocal": [
        lambda x, n: (x / peak(x) * 100).round(),
        lambda x, n: x / peak(x),
        lambda x, n: [x / peak(x).clamp(2.0**-e, 2.0**e) for e in (59, 60, 61)],
        lambda x, n: ((x / peak(x) * 256).round(), (x / peak(x) * 2.0**60).round(), x / -peak(x)),
        lambda x, n: [signs(x.to(bf16) / peak(x).clamp(1, 2.0**e)) for e in (11, 12, 13, 20)],
        lambda x, n: (signs(x / peak(x)), signs(x.to(bf16) / peak(x) * 2.0**-20)),
        lambda x, n: [x / peak(x) * by + step for by, step in ((1, 1), (256, 1), (1, 2.0**-120))],
        lambda x, n: [x.to(t) / peak(x.to(t)) for t in HALVES],
        lambda x, n: [(x.to(t) / (peak(x.to(t)) / 100)).round() for t in HALVES],
        lambda x, n: (x.to(bf16).float() / peak(x.to(bf16)), (x.to(bf16) / peak(x)).to(bf16)),
        lambda x, n: x[:, ::2] / peak(x[:, 1::2]).clamp(max=1),
        lambda x, n: [(x / peak(x)).clamp(min=low) for low in (1e-5, 1e-40, 0.0)],
        lambda x, n: [x / peak(x) + peak(x).clamp(min=low) for low in (1, 0)],
        lambda x, n: torch.ones_like(x).copysign(x / peak(x).clamp(1, 2.0**50)),
    ],
    "compute_in_pairs": [
        lambda x, n: x.to(bf16) * x.to(bf16).flip(0),
        lambda x, n: [(x.to(t) - peak(x.to(t))) * x.flip(0).to(t) + 3 for t in HALVES],
        lambda x, n: [negative(x.to(t)).clamp(min=-0.0) * 0.5 for t in HALVES],
        lambda x, n: [(x.to(t) * 0.1 + x.to(t) * x, x.to(t) * n.clamp(0, 257)) for t in HALVES],
        lambda x, n: [(x.to(t).float() * x.to(t) + 1).to(t) for t in HALVES],
        lambda x, n: (x.half().float() * 3).to(bf16),
        lambda x, n: [x.to(t).view(-1, 2, 8).amin(1) + 0.0 for t in HALVES],
        lambda x, n: [
            torch.maximum(x[:, ::2].to(t), -x[:, 1::2].to(t)).amax(1) + 0.0 for t in HALVES
        ],
    ],
    "compute_in_bytes": [
        lambda x, n: x.round().clamp(-128, 127).to(int8),
        lambda x, n: [x.round().clamp(*ends).int().to(int8) for ends in BYTE_ENDS],
        lambda x, n: [x.clamp(lo - 0.5, hi + 0.5).int().to(uint8) for lo, hi in BYTE_ENDS],
        lambda x, n: [n.clamp(-999, 999).int().clamp(*ends).to(uint8) for ends in BYTE_ENDS],
        lambda x, n: [codes(x)[:, ::2] ^ codes(x)[:, 1::2] << places for places in (4, 7, 8)],
        lambda x, n: [(x.clamp(max=14.5).relu() * by).byte() for by in (1, 2)],
        lambda x, n: (codes(x) + 200, codes(x) + n.byte() & 0xF7, (codes(x).int() << 1) >> 2),
        lambda x, n: [codes(x) | where(x < zero, 136, 0).byte() for zero in (0.0, -0.0, 1e-45)],
    ],
}
ONLY_ON_CUDA = ("clamp_as_integer", "compute_in_pairs", "compute_in_bytes")


@functools.cache
def operands(device):
    """Neighbours share a row in the first half, and strangers in the second."""
    generator = torch.Generator().manual_seed(0)
    x = around_every_tie(torch.float32).nan_to_num(0, torch.inf, -torch.inf)
    halves = torch.cat([2.0**e + torch.arange(-64, 64) / 2 for e in (8, 16, 22, 23, 24)])
    x = torch.cat([halves, -halves, x])[: len(x) // 16 * 16]
    x = torch.cat([x, x[torch.randperm(len(x), generator=generator)[: 2**17]]]).view(-1, 16)
    powers = torch.tensor([sign * 2**e for e in range(63) for sign in (1, -1)] + [-(2**63)])
    n = powers[torch.randint(len(powers), x.shape, generator=generator)]
    return x.to(device), (n + torch.randint(-2, 3, x.shape, generator=generator)).to(device)


class NanWatch(TorchDispatchMode):
    """Sees whether a NaN becomes an integer, by a cast or through its bits."""

    is_unspecified = False

    def __torch_dispatch__(self, op, _types, args=(), kwargs=None):
        result = op(*args, **kwargs or {})
        converts = op in (torch.ops.aten._to_copy.default, torch.ops.aten.view.dtype)
        if converts and not result.is_floating_point() and result.dtype != torch.bool:
            self.is_unspecified |= bool(args[0].isnan().any())
        return result


def test_every_rewrite_has_its_edges():
    assert sorted(name for name, edges in EDGES.items() if edges) == sorted(_native.rewrites())


@pytest.mark.parametrize("name", EDGES)
def test_at_the_edges(name, target, monkeypatch):
    x, n = operands(target)
    with_nan = where(n % 61 == 0, torch.nan, x)
    for fn in EDGES[name]:
        with NanWatch() as watch:
            cases = [(given, fn(given, n)) for given in (x, with_nan)]
        cases = cases[:1] if watch.is_unspecified else cases
        for disabled in ("", name):
            monkeypatch.setenv("QFUSE_DISABLE", disabled)
            fused = traced(fn, x[:4], n[:4])
            for given, wanted in cases:
                assert_identical(call_fused(fused, given, n), wanted)


def test_tiny_dividends_of_an_ordinary_divisor(target):
    """Elsewhere they share a CPU's chunk with an extreme divisor, and are all divided truly."""
    x, n = operands(target)
    x = where(x.abs() < 1024, x, 0.0)
    x[:, :2] = 0.37 * n[:, :2].abs().clamp(1, 4000)
    for fn in EDGES["divide_by_reciprocal"]:
        assert_identical(call_fused(traced(fn, x[:4], n[:4]), x, n), fn(x, n))


@pytest.mark.parametrize("name", EDGES)
def test_switching_one_off_changes_the_code(name, monkeypatch):
    if name not in ONLY_ON_CUDA and _native.host_target() == "portable":
        pytest.skip("this processor runs no generated code")
    args, listings = [x[:64] for x in operands("cpu")], []
    for disabled in ("", name):
        monkeypatch.setenv("QFUSE_DISABLE", disabled)
        with Regions() if name in ONLY_ON_CUDA else Observer() as seen:
            traced(EDGES[name][0], *args)(*args)
        is_cuda = name in ONLY_ON_CUDA
        listings.append(seen.compile_for(90) if is_cuda else [k.code for k in seen.kernels])
    assert listings[0] and listings[0] != listings[1]


@pytest.mark.parametrize("name", WORKLOADS)
def test_workloads_with_every_rewrite_off(name, device, monkeypatch):
    monkeypatch.setenv("QFUSE_DISABLE", "all")
    fn, args = WORKLOADS[name].fn, WORKLOADS[name].inputs(128, 256, device)
    assert_identical(call_fused(traced(fn, *args), *args), fn(*args))


def test_an_unknown_rewrite_is_named(monkeypatch):
    monkeypatch.setenv("QFUSE_DISABLE", "merge_shifts,merge_shift")
    with pytest.raises(ValueError, match="QFUSE_DISABLE: `merge_shift` is not a rewrite"):
        traced(torch.neg, torch.ones(3))
