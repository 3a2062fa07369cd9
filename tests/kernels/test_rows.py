"""Lookups of whole rows, as in an embedding, and along one dimension of a matrix."""

import pytest
import torch
import torch.nn.functional as F
from conformance import assert_identical
from test_lookups import check, hard

import qfuse

pytestmark = pytest.mark.filterwarnings("error:qfuse")


def scaled_rows(x):
    peak = x.abs().amax(-1, keepdim=True)
    return x / peak, peak


def by_fours(x):
    return x[..., 0::4] + x[..., 1::4], x[..., 2::4] * x[..., 3::4]


# Each takes a table of 24 x 1032 and 37 positions in it, and is one pass over the rows.
ROWS = {
    "an embedding": lambda x, i: scaled_rows(F.embedding(i[:36].view(4, 9), x)),
    "from the end": lambda x, i: scaled_rows(x[i - 24]),
    "unaligned": lambda x, i: scaled_rows(x[1:, 1:1030].index_select(0, i % 23)),
    "with gaps": lambda x, i: scaled_rows(x[:, ::3].index_select(0, i)),
    "short": lambda x, i: scaled_rows(x.view(-1, 4)[i * 99]),
    "of each head": lambda x, i: scaled_rows(x.view(3, 24, 344).index_select(1, i)),
    "by two indices": lambda x, i: scaled_rows(x.view(6, 4, -1)[i[:5, None] % 6, i % 4]),
    "of columns": lambda x, i: scaled_rows(x[:, i * 43]),
    "written transposed": lambda x, i: (x[i] * 2).t().contiguous(),
    "reduced across": lambda x, i: x[i].amax(0),
    "in phases": lambda x, i: by_fours(x[i]),
    "in phases of different rows": lambda x, i: x[i][:, 0::2] + x[23 - i][:, 1::2],
    "one element of each": lambda x, i: x[i][:, 7] * 2,
    "the only one": lambda x, i: x[5:6][i * 0] * 2,
    "found by a reduction": lambda x, _: x[x[:, :24].argmax(1)] * 2,
}


@pytest.mark.parametrize("name", ROWS)
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_rows_are_looked_up_in_one_pass(name, dtype, target):
    args = hard(24, 1032, dtype=dtype, device=target), torch.randint(24, (37,)).to(target)
    check(ROWS[name], *args)
    passes = [kernel for kernel in qfuse.explain(ROWS[name], *args).kernels if kernel.bytes_written]
    assert len(passes) == 1


@pytest.mark.parametrize("dtype", [torch.bool, torch.uint8, torch.int16, torch.int64])
def test_rows_of_every_width(dtype, target):
    def fn(x, i):
        return x[i] ^ x[0], by_fours(x[i // 2])

    x = torch.randint(-3, 3, (9, 4100)).to(target, dtype)
    check(fn, x, torch.randint(9, (21,)).to(target))


def test_rows_of_a_computed_table_in_pieces(target):
    def fn(x, i):
        rows = (x * 3)[i]
        return rows / rows.abs().amax(), (x + 1)[:, i] - 1

    check(fn, torch.randn(9, 4099, device=target), torch.randint(9, (67,)).to(target))


def test_positions_that_were_looked_up(target):
    def fn(x, first, second):
        positions = second.gather(1, first)
        found = x.gather(1, positions)
        return found - found.amax(1, keepdim=True) + positions

    check(fn, torch.randn(300, 67, device=target), *torch.randint(67, (2, 300, 67)).to(target))


@pytest.mark.parametrize(
    ("fn", "table"),
    [(lambda t, c: t.gather(0, c.long()), (16, 256)), (lambda t, c: t[c.long()].amax(2), (16, 4))],
)
def test_narrow_positions_keep_their_order(fn, table):
    codes = torch.randint(16, (64, 256), dtype=torch.uint8)
    (kernel,) = qfuse.explain(lambda *x: fn(*x) * 2, torch.randn(table), codes).kernels
    assert "; copy" not in kernel.code


@pytest.mark.parametrize("target", ["avx512", "avx2"], indirect=True)
def test_a_chain_of_lookups_picks_each_once(target):
    def fn(table, positions):
        total = positions
        for _ in range(8):
            positions = table.gather(1, positions)
            total = total + positions
        return total

    args = torch.randint(67, (2, 300, 67)).unbind()
    check(fn, *args)
    assert sum(kernel.code.count("; pick") for kernel in qfuse.explain(fn, *args).kernels) == 8


def test_an_empty_table_takes_any_index_as_in_eager():
    def fn(x, i):
        return x[i + 0] + 1

    args = torch.empty(5, 0), torch.tensor([7])
    try:
        expected = fn(*args)
    except IndexError:
        pytest.skip("this release checks the index")
    assert_identical(torch.compile(fn, backend="qfuse")(*args), expected)
