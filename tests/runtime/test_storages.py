"""What a program can see of its tensors' storages: sharing, offsets, versions and side effects."""

import pytest
import torch
from conformance import assert_identical, call_fused
from direct import traced
from routes import ROUTES, by_both_routes
from torch.fx import Graph

from qfuse._runtime.observer import Observer
from qfuse._runtime.program import Program
from qfuse._torch.copies import copied

aten = torch.ops.aten


@by_both_routes
def test_a_copy_on_write_input_is_read_where_it_is(route, device):
    def fn(x):
        return (x * 3).round()

    fused, original = ROUTES[route](fn), torch.randn(9, 64, device=device)
    lazy = torch._lazy_clone(original)[2:]
    fused(lazy)
    assert_identical(call_fused(fused, lazy), fn(original[2:]))
    assert torch._C._is_cow_tensor(lazy) and torch._C._is_cow_tensor(original)


ALIASES = {
    "a reshape": lambda y: (y, y.view(-1)),
    "the view first": lambda y: (y.t(), y),
    "two parts": lambda y: (y[1:], y[:, ::2]),
    "another dtype": lambda y: (y, y.view(torch.uint8)),
    "a detached one": lambda y: (y, y.detach()),
    "a split": lambda y: y.split(2),
    "one that PyTorch reads": lambda y: (y, flat := y.view(-1), flat.cumsum(0)),
}


@by_both_routes
@pytest.mark.parametrize("name", ALIASES)
def test_results_on_one_storage_share_a_version(name, route, device):
    def fn(x):
        return ALIASES[name](x * 2)

    def seen(results):
        results[1].add_(1)
        return results, [each._version for each in results]

    fused, x = ROUTES[route](fn), torch.randn(4, 6, device=device)
    fused(x)
    assert_identical(seen(call_fused(fused, x)), seen(fn(x)))


def test_copies_on_one_storage_share_a_version():
    x = torch.arange(12.0)
    originals = x[3:], x.view(3, 4).t(), x.view(torch.int16)[1:]
    copies = copied(originals)
    before = [each._version for each in copies]
    copies[2].add_(1), originals[2].add_(1)
    assert_identical(copies, originals)
    assert [each._version - 1 for each in copies] == before


def _outcome(fn, x):
    try:
        return fn(x)
    except RuntimeError as error:
        assert "storage_offset" in str(error)
        return "misaligned"


WIDENINGS = {
    "an input": lambda part: (part.view(torch.int32) >> 4) & 15,
    "a slice of one": lambda part: part[4:].view(-1, 4).view(torch.int16) + 1,
    "two steps": lambda part: part.view(torch.int16).view(torch.int32) + 1,
    "a view of PyTorch's": lambda part: part.unfold(0, 8, 4).view(torch.int32) + 1,
}


@by_both_routes
@pytest.mark.parametrize("name", WIDENINGS)
def test_a_wider_view_at_each_offset(name, route, device):
    fn, slab = WIDENINGS[name], torch.randint(256, (300,), dtype=torch.uint8, device=device)
    fused = ROUTES[route](fn)
    fused(slab[:256])
    parts = [slab[start : start + 256] for start in (4, 1, 2, 8)]
    assert_identical([_outcome(fused, x) for x in parts], [_outcome(fn, x) for x in parts])
    call_fused(fused, parts[0])


def test_a_wider_view_that_no_offset_can_spoil_is_fused():
    def fn(x):
        return (
            x.view(torch.uint8).view(torch.int16) + (x * 2).to(torch.int8).view(torch.int16)[:, :1]
        )

    x = torch.randn(8, 8)
    with Observer() as seen:
        assert_identical(traced(fn, x)(x), fn(x))
    assert len(seen.kernels) == 1 and not seen.fallbacks


@pytest.mark.parametrize(
    "write",
    [
        lambda x: aten.copy(x, x + 1),
        lambda x: x.slice_scatter(x[:4] + 1, 0, 0, 4),
        lambda x: x.select_scatter(x[0] + 1, 0, 3),
    ],
)
@pytest.mark.parametrize(
    "read", [lambda y: y.as_strided([4], [2], 8) * 2, lambda y: y.view(torch.int32) + 1]
)
def test_a_written_input_keeps_its_place_for_an_op_that_sees_it(write, read):
    def fn(x):
        return read(write(x))

    slab = torch.arange(64, dtype=torch.uint8)
    fused = traced(fn, slab[4:36])
    for part in (slab[4:36], slab[8:40], slab[5:37]):
        assert_identical(_outcome(fused, part), _outcome(fn, part))


# Each of these clears its argument, which its schema doesn't say.
LIBRARY = torch.library.Library("qfuse_effects", "DEF")
LIBRARY.define("clear(Tensor x) -> ()")
LIBRARY.define("clear_and_count(Tensor x) -> Tensor")
LIBRARY.impl("clear", lambda x: clear_in_python(x.data), "CPU")
LIBRARY.impl("clear_and_count", lambda x: x.data.zero_().sum(), "CPU")


@torch.fx.node.has_side_effect
def clear_in_python(x):
    x.zero_()


def _around(effect, x):
    """The program for `a = x * 2; effect(x); b = x + 1; return a + b`."""
    graph = Graph()
    given = graph.placeholder("x")
    a = graph.call_function(aten.mul.Tensor, (given, 2))
    effect(graph, given)
    b = graph.call_function(aten.add.Tensor, (given, 1))
    total = graph.call_function(aten.add.Tensor, (a, b))
    graph.output((total,))
    for node in (given, a, b, total):
        node.meta["val"] = x
    return Program(graph, {}, fast=False)


@pytest.mark.parametrize(
    "op",
    [
        torch.ops.qfuse_effects.clear.default,
        torch.ops.qfuse_effects.clear_and_count.default,
        clear_in_python,
    ],
)
def test_nothing_moves_across_an_op_with_effects(op):
    x = torch.randn(8, 8)
    expected = x * 2 + 1
    program = _around(lambda graph, given: graph.call_function(op, (given,)), x)
    assert_identical(call_fused(program, [x]), expected)


@pytest.mark.parametrize(
    ("op", "args", "kernels"),
    [(aten._print.default, ("",), 2), (aten._assert_scalar.default, (True, ""), 1)],
)
def test_a_print_is_a_barrier_and_an_assertion_is_not(op, args, kernels):
    x = torch.randn(8, 8)
    with Observer() as seen:
        _around(lambda graph, _given: graph.call_function(op, args), x)([x])
    assert len(seen.kernels) == kernels


def test_a_storage_is_read_before_it_is_freed():
    def fn(w):
        y = (w * 3).round()
        w.untyped_storage().resize_(0)
        return y

    fused, w = ROUTES["compile"](fn), torch.randn(64, 256)
    for _ in range(2):
        assert_identical(fused(w.clone()), fn(w.clone()))
