"""Kernels store straight into inputs, and a write costs the bytes that it changes."""

import sys

import pytest
import torch
import torch.nn.functional as F
from conformance import assert_identical, call_fused
from routes import ROUTES, by_both_routes, observed

import qfuse
from benchmarks.algorithms import UPDATES
from qfuse._torch.copies import copied

pytestmark = pytest.mark.usefixtures("fuse_at_any_size")
ROWS, COLS = 67, 96


def put(x, at, value):
    x[at] = value


def twice(first, second):
    return lambda x, y, at: (first(x, y, at), second(x, y, at), None)[2]


def swap(x, y, at):
    old = x.clone()
    x.copy_(y)
    y.copy_(old)


def old_value(x, y, at):
    before = x.float() * 2
    x.fill_(3)
    return before


S = slice(None)
# Each with the elements that it changes, and its kernels where there are no indices to check.
WRITES = {
    "whole": (lambda x, y, at: x.add_(y).mul_(2), ROWS * COLS, 1),
    "out": (lambda x, y, at: torch.mul(y, 3, out=x), ROWS * COLS, 1),
    "row": (lambda x, y, at: put(x, 5, y[7] * 2), COLS, 1),
    "column": (lambda x, y, at: put(x, (S, 5), y[:, 7] * 2), ROWS, 1),
    "box": (lambda x, y, at: x[3:9, 8:40].mul_(y[:6, :32]), 6 * 32, 1),
    "stepped": (lambda x, y, at: x[1::5, 2:50:3].sub_(1), 14 * 16, 1),
    "through a view": (lambda x, y, at: x.view(ROWS, 4, -1)[:, 1].add_(1), ROWS * COLS // 4, 1),
    "transposed": (lambda x, y, at: x.t()[4].copy_(y[:, 0] + 1), ROWS, 1),
    "half from half": (lambda x, y, at: x[:, :48].add_(x[:, 48:].abs()), ROWS * 48, 1),
    "two slices": (
        twice(lambda x, y, at: x[:4].add_(1), lambda x, y, at: x[9].neg_()),
        5 * COLS,
        2,
    ),
    "mask": (lambda x, y, at: put(x, y > 0, 0.5), ROWS * COLS, None),
    "mask of rows": (lambda x, y, at: put(x, y[:, 0] > 0, y[3] * 2), ROWS * COLS, 1),
    "masked_fill": (lambda x, y, at: x.masked_fill_(y < 0, -1), ROWS * COLS, 1),
    "own maximum": (lambda x, y, at: x.div_(x.amax(1, keepdim=True)), ROWS * COLS, 1),
    "swap": (swap, 2 * ROWS * COLS, None),
    "rows": (lambda x, y, at: put(x, at, y[:5] * 2), 5 * COLS, None),
    "from the end": (lambda x, y, at: put(x, -1 - at, 7.0), 5 * COLS, None),
    "columns": (lambda x, y, at: put(x, (S, at), y[:, :5] + 1), 5 * ROWS, None),
    "elements": (lambda x, y, at: put(x, (at, at + 3), y[0, :5] + 1), 5, None),
    "index_copy": (lambda x, y, at: x.index_copy_(1, at, y[:, :5] * 2), 5 * ROWS, None),
    "in a slice": (lambda x, y, at: put(x[:, 8:24], at, y[:5, :16] * 2), 5 * 16, None),
}
# These read what they write at other places, or write a place twice.
TANGLED = {
    "shifted": lambda x, y, at: put(x, slice(1, None), x[:-1] * 2),
    "by its first row": lambda x, y, at: x.sub_(x[0].clone()),
    "by its first column": lambda x, y, at: x.sub_(x[:, :1].clone()),
    "by its transpose": lambda x, y, at: x[:, :ROWS].add_(x[:, :ROWS].t() * 2),
    "by its maximum": lambda x, y, at: x.div_(x.abs().amax()),
    "by its column maxima": lambda x, y, at: x.div_(x.amax(0)).add_(y.amax(1, keepdim=True)),
    "overlapping": twice(lambda x, y, at: x[:9].add_(1), lambda x, y, at: x[5:20].mul_(y[:15])),
    "all and then rows": twice(lambda x, y, at: x.mul_(2), lambda x, y, at: put(x, at, y[:5])),
    "rows and then all": twice(lambda x, y, at: put(x, at, y[:5]), lambda x, y, at: x.mul_(2)),
    "rows twice": twice(
        lambda x, y, at: put(x, at, y[:5]), lambda x, y, at: put(x, at + 1, y[5:10])
    ),
    "rows from rows": lambda x, y, at: put(x, at, x[at + 1] + 1),
    "moving indices": twice(lambda x, y, at: put(x, at, y[:5] * 2), lambda x, y, at: at.add_(1)),
    "put back": lambda x, y, at: (old := x[2].clone(), x[:4].zero_(), x[2].copy_(old), None)[3],
    "old value": old_value,
    "read after": lambda x, y, at: (put(x, at, y[:5] * 2), x.abs().amax(1))[1],
    "a copy read twice": lambda x, y, at: (put(x, at, y[:5]), x.sum(), x.amax(0) + 1)[1:],
    "a copy": lambda x, y, at: (x * 2).index_put((at,), y[:5]) + 1,
    "a stepped copy": lambda x, y, at: torch.slice_scatter(x, y[:, :9], 1, 3, 30, 3) + 1,
}


def operands(device, dtype=torch.float32):
    x, y = torch.randn(2, ROWS, COLS, device=device).to(dtype).unbind()
    return x.clone(), y.clone(), torch.tensor([9, 2, 40, 3, 17], device=device)


@by_both_routes
@pytest.mark.parametrize("name", WRITES)
def test_a_write_costs_the_bytes_that_it_changes(target, route, name):
    fn, changed, kernels = WRITES[name]
    report = observed(route, fn, *operands(target))
    assert not report.fallbacks
    assert kernels is None or len(report.kernels) == kernels
    positions = 5 * 4
    assert (
        0 <= sum(k.bytes_written for k in report.kernels) - 4 * changed <= positions
        or name == "swap"
    )


@by_both_routes
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("name", TANGLED)
def test_nothing_is_read_after_it_is_written_over(target, route, name, dtype):
    assert not observed(route, TANGLED[name], *operands(target, dtype)).fallbacks


@by_both_routes
@pytest.mark.parametrize("name", UPDATES)
def test_an_update_is_one_pass(target, route, name):
    if "simulator" in sys.modules and name == "adam_8bit":
        pytest.skip("the simulator has no CPU's square root")
    args = UPDATES[name].inputs(128, 512, target)
    report = observed(route, UPDATES[name].fn, *args)
    assert {each.op for each in report.fallbacks} <= (
        {"aten.randint", "aten.rand_like"} if target == "cpu" else set()
    )
    large = [kernel for kernel in report.kernels if kernel.bytes_written > 8 * 128]
    assert len(report.kernels if target == "cuda" else large) == 1


@by_both_routes
@pytest.mark.parametrize("threads", [1, 4])
def test_the_last_of_repeated_indices_wins_on_a_cpu(target, route, threads):
    x, y = torch.zeros(50, 4096), torch.randn(400, 4096)
    if target != "cpu" or "cuda" in qfuse.explain(lambda x: x + 1, x).kernels[0].target:
        pytest.skip("a GPU keeps either, as in eager")
    at, expected, before = torch.randint(50, (400,)), x.clone(), torch.get_num_threads()
    for row, place in zip(y, at, strict=True):
        expected[place] = row * 2
    compiled = ROUTES[route](lambda x, y, at: put(x, at, y * 2))
    try:
        # Eager's own threads race.
        torch.set_num_threads(1)
        compiled(x.clone(), y, at)
        torch.set_num_threads(threads)
        call_fused(compiled, x, y, at)
    finally:
        torch.set_num_threads(before)
    assert_identical(x, expected)


def from_its_own_transpose(x, at):
    x.index_copy_(0, at.flatten(), (x[:24].view(4, 6, 8).transpose(0, 1) * 2).reshape(24, 8))


def by_transposed_indices(x, at):
    x[at.t()] = x[:24].view(4, 6, 8).transpose(0, 1) * 2
    return x[0] * 2 + 1


@by_both_routes
@pytest.mark.parametrize("fn", [from_its_own_transpose, by_transposed_indices])
def test_repeated_indices_go_in_eagers_order(route, fn):
    compiled, x = ROUTES[route](fn), torch.randn(30, 8)
    compiled(x.clone(), torch.arange(24).view(4, 6))
    at, expected = torch.randint(5, (4, 6)), x.clone()
    assert_identical((compiled(x, at), x), (fn(expected, at), expected))


@by_both_routes
@pytest.mark.filterwarnings("ignore:Use of index_put_ on expanded", "ignore:qfuse")
def test_an_input_that_overlaps_itself(route):
    def fn(x, at, y):
        x[at] = y * 2

    compiled, at, y = ROUTES[route](fn), torch.tensor([1]), torch.randn(1, 8)
    for _ in range(2):
        compiled(x := torch.zeros(1, 8).expand(10, 8), at, y)
        assert_identical(x[9], y[0] * 2)


@by_both_routes
def test_deterministic_algorithms_fill_what_is_empty(device, route):
    def fn(x):
        padded = x.new_empty(8, 8)
        padded[:4] = x
        return padded * 2

    compiled, x = ROUTES[route](fn), torch.randn(4, 8, device=device)
    torch.use_deterministic_algorithms(True)
    try:
        assert_identical([compiled(x), compiled(x)], [fn(x)] * 2)
    finally:
        torch.use_deterministic_algorithms(False)


@by_both_routes
@pytest.mark.parametrize(
    "fn", [lambda x, y: torch._foreach_mul_([x, y], 2), lambda x, y: x.data.mul_(y)]
)
def test_a_write_counts_if_eager_counts_it(device, route, fn):
    compiled = ROUTES[route](fn)
    for _ in range(3):
        ours, theirs = operands(device)[:2], operands(device)[:2]
        compiled(*ours), fn(*theirs)
        assert [x._version > 0 for x in ours] == [x._version > 0 for x in theirs]


@by_both_routes
def test_an_inference_tensor_is_written_only_in_inference_mode(device, route):
    compiled = ROUTES[route](lambda x: x.add_(1) * 2)
    compiled(operands(device)[0])
    with torch.inference_mode():
        x = operands(device)[0]
        compiled(x)
    with pytest.raises(RuntimeError, match="inference tensor"):
        compiled(x)


@by_both_routes
@pytest.mark.filterwarnings("ignore:qfuse")
def test_a_write_to_a_saved_tensor_stops_only_the_backward_pass(route):
    def fn(x, y):
        product = x * y
        y.add_(1)
        return product

    x, y = torch.randn(64, 64, requires_grad=True), torch.ones(64, 64)
    product = ROUTES[route](fn)(x, y)
    assert torch.equal(product, x) and (y == 2).all()
    with pytest.raises(RuntimeError, match="inplace"):
        product.sum().backward()


@by_both_routes
def test_a_write_to_a_tensor_with_gaps_that_is_then_read(target, route):
    def fn(x, y):
        x[3] = y[3, :48] * 2
        return x[:4] + 1

    x, y, _ = operands(target)
    report = observed(route, fn, x[:, :48], y)
    assert not report.fallbacks
    assert sum(kernel.bytes_written for kernel in report.kernels) == 5 * 48 * 4


def attend(query, key, at, cache):
    cache.index_copy_(2, at, key * 0.5)
    return F.scaled_dot_product_attention(query, cache, cache)


def residual_block(x, residual, weight):
    residual += x
    return residual @ weight, residual[0]


@by_both_routes
def test_later_ops_read_the_written_input_itself(device, route):
    query, key = torch.randn(2, 1, 4, 1, 64, device=device)
    cache, at = torch.randn(1, 4, 512, 64, device=device), torch.tensor([7], device=device)
    report = observed(route, attend, query.clone(), key.clone(), at, cache)
    assert sum(kernel.bytes_written for kernel in report.kernels) <= key.nbytes + 4
    x, residual, weight = (torch.randn(64, 64, device=device) for _ in range(3))
    report = observed(route, residual_block, x, residual, weight)
    assert [kernel.bytes_written for kernel in report.kernels] == [x.nbytes]


@by_both_routes
def test_a_lazy_copy_gets_its_own_memory_first(device, route):
    original, compiled = (
        torch.ones(64, 64, device=device),
        ROUTES[route](lambda x: x.mul_(3).add_(1)),
    )
    compiled(original.clone())
    lazy = torch._lazy_clone(original)
    call_fused(compiled, lazy)
    assert (original == 1).all() and (lazy == 4).all()


@by_both_routes
def test_inputs_that_come_to_overlap_are_written_as_in_eager(device, route):
    def fn(x, y):
        x.add_(1)
        return y * 2

    compiled, memory = ROUTES[route](fn), torch.randn(40, 64, device=device)
    for _ in range(2):
        compiled(memory[:16].clone(), memory[8:24].clone())
    ours, theirs = copied([memory[:16], memory[8:24]]), copied([memory[:16], memory[8:24]])
    assert_identical((compiled(*ours), ours), (fn(*theirs), theirs))


@by_both_routes
def test_a_write_has_its_own_source_line(device, route):
    def fn(x, y):
        doubled = y * 2
        x.copy_(doubled)
        return doubled + 1

    (kernel,) = observed(route, fn, *operands(device)[:2]).kernels
    lines = ["doubled = y * 2", "x.copy_(doubled)", "return doubled + 1"]
    assert [line.text for line in kernel.source_lines] == lines
