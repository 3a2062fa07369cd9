"""`qfuse.define`: a user's definition of an opaque op."""

import itertools
import subprocess
import sys
import threading

import pytest
import torch
from routes import DTYPES, check_hard, fallbacks_of, operands, routes

import qfuse
from qfuse._definitions import derived
from qfuse._definitions.check import trusted
from qfuse._graph.nodes import traced
from qfuse._graph.registry import definition_of

_LIBRARY = torch.library.Library("defined", "FRAGMENT")
_NUMBERS = itertools.count()


def opaque(fn, schema="(Tensor x) -> Tensor", shapes=None):
    """A new op that runs `fn`."""
    name = f"op{next(_NUMBERS)}"
    _LIBRARY.define(name + schema)
    _LIBRARY.impl(name, fn, "CompositeExplicitAutograd")
    torch.library.register_fake(f"defined::{name}", shapes or fn, lib=_LIBRARY)
    return getattr(torch.ops.defined, name)


def rounded(x):
    return (x * 4).round().clamp(-8, 7) / 4


def in_groups(x, offset, group=16, *, dtype=torch.int8, bias=None):
    rows, columns = x.shape
    groups = x.float().reshape(rows, columns // group, group)
    scale = groups.abs().amax(-1, keepdim=True).clamp_(min=1e-3) / 7
    codes = (1 - -groups / scale).round_().nan_to_num(0, 0, 0) + offset[:, None, None]
    return codes.to(dtype).view(rows, -1), scale.squeeze(-1) * torch.tensor(2.0, device=x.device)


GROUPS = (
    "(Tensor x, Tensor offset, int group=16, *, ScalarType dtype=1, Tensor? bias=None)"
    " -> (Tensor, Tensor)"
)


@pytest.mark.parametrize("dtype", DTYPES)
def test_a_definition_is_ordinary_pytorch(device, dtype):
    op = opaque(in_groups, GROUPS)
    assert qfuse.define(op, in_groups) is in_groups
    x, _, zero = operands(device, dtype, shape=(150, 64))
    check_hard(lambda x, zero: (op(x * 2, zero), op(x, zero, 32, dtype=torch.int32)), x, zero)


@pytest.mark.parametrize("spelling", ["packet", "overload", "name", "overload's name"])
def test_the_ways_to_name_an_op(spelling):
    op, x = opaque(rounded), operands("cpu")[0]
    assert qfuse.explain(lambda x: op(x), x).kernels == []
    name = f"defined::{op.__name__}"
    spellings = {"packet": op, "overload": op.default, "name": name}
    qfuse.define(spellings.get(spelling, f"{name}.default"), rounded)
    torch._dynamo.reset()
    (kernel,) = qfuse.explain(lambda x: op(x) + 1, x).kernels
    assert kernel.ops == [str(op), "aten.add"]


def test_a_custom_op_by_decorator_keeps_its_own_gradient(device):
    op = torch.library.custom_op(
        f"defined::custom_{device}", rounded, mutates_args=(), schema="(Tensor x) -> Tensor"
    )
    op.register_fake(torch.empty_like)
    op.register_autograd(lambda _, gradient: gradient * 3)

    @qfuse.define(op)
    def definition(x):
        return rounded(x)

    x = operands(device)[0]
    check_hard(lambda x: op(x), x)
    torch.compile(lambda x: op(x), backend="qfuse")(x.requires_grad_()).sum().backward()
    assert (x.grad == 3).all()


def test_sizes_follow_each_call(device):
    op = opaque(in_groups, GROUPS)
    qfuse.define(op, in_groups)

    def fn(x, zero):
        return op(x, zero)

    compiled = torch.compile(fn, backend="qfuse", dynamic=True, fullgraph=True)
    for step, shape in enumerate([(9, 64), (33, 160), (200, 32)]):
        x, _, zero = operands(device, shape=shape)
        with torch.compiler.set_stance("fail_on_recompile" if step else "default"):
            assert fallbacks_of(compiled, fn, x, zero) == []


def test_a_decision_on_a_size_is_guarded(device):
    def by_length(x):
        return x * x.shape[1] if len(x) > 10 else x.round()

    op = opaque(by_length, shapes=torch.empty_like)
    qfuse.define(op, by_length)
    compiled = torch.compile(lambda x: op(x), backend="qfuse", dynamic=True)
    for shape in [(20, 7), (30, 9), (5, 9), (20, 9)]:
        assert fallbacks_of(compiled, op, operands(device, shape=shape)[0]) == []


def zero_from_row_200(x):
    y = x * 2
    y[200:].zero_()
    return y


@pytest.mark.parametrize(
    "definition",
    [
        lambda x: x * 2 if len(x) <= 128 else x * 3,
        lambda x: x * 2 if len(x) <= 128 else x + 2,
        lambda x: [x * 2, x * 3][len(x) > 128],
        lambda x: x * torch.tensor(2.0 if len(x) <= 128 else 3.0),
        lambda x: x * torch.where(torch.arange(len(x)) < 200, 2, 3)[:, None],
        zero_from_row_200,
    ],
)
def test_a_definition_that_is_wrong_only_for_many_rows(definition):
    op = opaque(lambda x: x * 2)
    qfuse.define(op, definition)
    assert reasons_for(op, torch.ones(128, 4)) == []
    (reason,) = reasons_for(op, torch.ones(300, 4))
    assert "disagrees with the installed op" in reason


@pytest.mark.parametrize(
    ("real", "definition"),
    [
        (lambda x: x * 2, lambda x: x * 2 if len(x) % 256 == 0 else NotImplemented),
        (lambda x: x * 2, lambda x: x[:, None].expand(256, 1, 4).squeeze(1) * 2),
        (lambda x: x * 2 if len(x) == 256 else refuses(x), lambda x: x * 2),
        (lambda x: x * (len(x) // 128), lambda x: x * 2),
    ],
)
def test_a_definition_that_is_right_only_for_many_rows(real, definition):
    op = opaque(real)
    qfuse.define(op, definition)
    assert reasons_for(op, torch.ones(256, 4)) == []


@pytest.mark.parametrize("rows", [16, 300])
@pytest.mark.parametrize("view", [lambda x: x[:, :4], lambda x: x[:1].expand_as(x)])
def test_a_branch_on_strides_is_checked(rows, view):
    op, x = opaque(lambda x: x * 2), view(torch.ones(rows, 8))
    qfuse.define(op, lambda x: x * 2)
    assert reasons_for(op, x) == []
    qfuse.define(op, lambda x: x * 2 if x.is_contiguous() or x.t().is_contiguous() else x * 3)
    (reason,) = reasons_for(op, x)
    assert "disagrees with the installed op" in reason


def test_a_definition_may_use_defined_ops_and_literals(device):
    def shifted(x):
        values = torch.fake_quantize_per_tensor_affine(x, 0.1, 0, -8, 7)
        return values + torch.tensor([1.0, 2.5, -3.0], device=x.device)

    op = opaque(shifted, shapes=torch.empty_like)
    qfuse.define(op, shifted)
    check_hard(lambda x: op(x), operands(device, shape=(67, 3))[0])


def test_codes_stay_within_a_table(device):
    def decoded(codes, table):
        return table[codes.long()]

    op = opaque(decoded, "(Tensor codes, Tensor table) -> Tensor")
    qfuse.define(op, decoded)
    codes = torch.randint(16, (67, 131), dtype=torch.uint8, device=device)
    check_hard(lambda *args: op(*args), codes, torch.randn(16, device=device))


def test_a_result_never_shares_an_argument():
    op = opaque(torch.clone)
    qfuse.define(op, lambda x: x)
    x = operands("cpu")[0]
    for compiled in routes(lambda x: op(x), x):
        assert fallbacks_of(compiled, op, x) == []
        assert compiled(x).data_ptr() != x.data_ptr()


def test_results_never_share_each_other():
    op = opaque(lambda x: (x * 2, x * 2), "(Tensor x) -> (Tensor, Tensor)")
    qfuse.define(op, lambda x: (x * 2,) * 2)
    x = operands("cpu")[0]
    for compiled in routes(lambda x: op(x), x):
        assert fallbacks_of(compiled, op, x) == []
        first, second = compiled(x)
        assert first.data_ptr() != second.data_ptr()


@pytest.mark.parametrize(
    "real",
    [
        lambda x: (x, x * 2),
        lambda x: (x[1:], x * 2),
        lambda x: (torch.from_dlpack(x), x * 2),
        lambda x: (x * 2,) * 2,
        lambda x: (x * 2).chunk(2),
    ],
)
def test_an_op_whose_results_share_memory_is_refused(real):
    op = opaque(real, "(Tensor x) -> (Tensor, Tensor)")
    qfuse.define(op, real)
    with pytest.raises(ValueError, match="results share memory"):
        checked(op, torch.ones(4, 8))


def refuses(x):
    raise RuntimeError("not today")


OUTSIDE = torch.ones(1)


@pytest.mark.parametrize(
    ("real", "definition", "reason"),
    [
        (rounded, lambda x: (x * 4 + 0.5).floor().clamp(-8, 7) / 4, "disagrees with the installed"),
        (rounded, lambda x: rounded(x).nan_to_num(), "it gives 0.0 for nan"),
        (rounded, lambda x: rounded(x).double(), "it gives torch.float64"),
        (rounded, lambda x: (rounded(x), x), "disagrees with the installed"),
        (rounded, lambda x: NotImplemented, "doesn't cover these arguments"),
        (rounded, refuses, "raises RuntimeError: not today"),
        (rounded, lambda x: rounded(x) * OUTSIDE, "isn't one of its arguments"),
        (rounded, lambda x: rounded(x) * (x.amax().item() != -1), "reads a tensor's value"),
        (lambda x: x.cumsum(0), lambda x: x.cumsum(0), "aten.cumsum: qfuse has no lowering"),
    ],
)
def test_the_op_runs_in_pytorch_with_a_reason(real, definition, reason):
    op = opaque(real)
    qfuse.define(op, definition)

    def fn(x):
        return op(x) * 2

    x = operands("cpu")[0]
    for compiled in routes(fn, x):
        (fallback,) = fallbacks_of(compiled, fn, x)
        assert fallback.op == str(op)
        assert reason in fallback.reason


def test_the_check_leaves_the_random_stream_alone(device):
    def stochastic(x):
        return (x + torch.rand_like(x)).floor()

    op, x = opaque(stochastic), operands(device)[0]
    qfuse.define(op, stochastic)
    results = []
    for fn in (op, torch.compile(lambda x: op(x), backend="qfuse")):
        torch.manual_seed(1)
        results.append(fn(x))
    assert results[0].equal(results[1])


def noisy(x):
    return x + torch.rand_like(x)


def noisy_if_it_can(x):
    try:
        return noisy(x)
    except RuntimeError:
        return x.clone()


def reasons_for(op, *args):
    return [each.reason for each in qfuse.explain(qfuse.jit(lambda *xs: op(*xs)), *args).fallbacks]


def checked(op, *args):
    """Checks the op's definition for these tensors, and calls the op for nothing else."""
    call = [derived.Like.of(traced(x)) for x in args], {}
    return trusted(op.default, definition_of(op.default), *derived.cut_down(call))


@pytest.mark.parametrize(
    ("real", "definition"),
    [
        (noisy, rounded),
        (noisy_if_it_can, torch.clone),
        (opaque(noisy), rounded),
        (lambda x: torch.dropout(x, 0.5, True), rounded),
        (lambda x: noisy(x) if x.isnan().any() else rounded(x), rounded),
        (rounded, noisy),
    ],
)
def test_the_check_stops_before_a_draw(real, definition):
    op, state = opaque(real, shapes=torch.empty_like), torch.get_rng_state()
    qfuse.define(op, definition)
    with pytest.raises(ValueError, match="draws random numbers"):
        checked(op, torch.ones(4, 8))
    assert torch.get_rng_state().equal(state)


def test_another_thread_draws_no_repeats_during_the_check():
    drawn = []

    def draw():
        drawn.append(torch.randint(2**62, ()).item())

    def interrupted(x):
        thread = threading.Thread(target=draw)
        thread.start()
        thread.join()
        return rounded(torch.dropout(x, 0.5, False))

    op = opaque(interrupted, shapes=torch.empty_like)
    qfuse.define(op, rounded)
    assert checked(op, torch.ones(4, 8)) is rounded
    draw()
    assert len(set(drawn)) == len(drawn) > 1


def test_a_check_on_values_is_kept():
    def doubled(x):
        torch._assert_async((x != 1).all(), "found a one")
        y = x.clone()
        y[:, :5] *= 2
        return y

    op, x = opaque(doubled, shapes=torch.empty_like), operands("cpu")[0]
    qfuse.define(op, doubled)
    for compiled in routes(lambda x: op(x), x):
        assert fallbacks_of(compiled, op, x) == []
        with pytest.raises(RuntimeError, match="found a one"):
            compiled(torch.ones_like(x))


def test_a_definition_that_calls_its_own_op():
    op = opaque(rounded)
    qfuse.define(op, lambda x: op(x))
    (fallback,) = qfuse.explain(lambda x: op(x), operands("cpu")[0]).fallbacks
    assert "calls the op itself" in fallback.reason


def test_the_check_is_small_and_happens_once():
    shapes = []

    def watched(x):
        shapes.append(x.shape)
        return rounded(x)

    op = opaque(watched, shapes=torch.empty_like)
    qfuse.define(op, rounded)
    state = torch.get_rng_state()
    counts = []
    for rows in (1000, 2000):
        assert qfuse.explain(lambda x: op(op(x)), torch.ones(rows, 8)).fallbacks == []
        counts.append(len(shapes))
    assert counts[0] == counts[1] > 0
    assert set(shapes) == {(128, 8)}
    assert torch.get_rng_state().equal(state)


@pytest.mark.parametrize(
    ("op", "fn", "error", "message"),
    [
        (rounded, rounded, TypeError, "define takes an op from torch.ops"),
        ("quantize", rounded, ValueError, "name is like 'mylib::quantize'"),
        ("defined::missing", rounded, ValueError, "there is no op defined::missing"),
        ("aten::cumsum.missing", rounded, ValueError, "there is no op aten::cumsum.missing"),
        ("aten::cumsum", 3, TypeError, "a definition is a function, not int"),
        ("aten::cumsum", rounded, TypeError, "can't take the arguments of aten::cumsum"),
        (torch.ops.aten.round_, rounded, ValueError, "writes to an argument"),
        (torch.ops.aten.t.default, rounded, ValueError, "returns a view"),
    ],
)
def test_bad_arguments(op, fn, error, message):
    with pytest.raises(error, match=message):
        qfuse.define(op, fn)


def test_jit_imports_no_dynamo():
    script = """
import sys, torch, qfuse
library = torch.library.Library("mine", "DEF")
library.define("quantize(Tensor x, float step) -> Tensor")
library.impl("quantize", lambda x, step: (x / step).round().clamp(-8, 7) * step, "CPU")
@qfuse.define("mine::quantize")
def definition(x, step):
    return x.view(len(x), -1).div(step).round_().clamp_(-8, 7).mul_(step)
quantizer = torch.ao.quantization.FusedMovingAvgObsFakeQuantize()
recorded = qfuse.jit(lambda x: quantizer(torch.ops.mine.quantize(x, 0.1)))
for _ in range(3):
    recorded(torch.randn(8, 8))
from qfuse._runtime.observer import Observer
with Observer() as observed:
    recorded(torch.randn(8, 8))
assert "mine.quantize" in observed.kernels[0].ops
assert "torch._dynamo" not in sys.modules
"""
    ran = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True)
    assert ran.returncode == 0, ran.stderr


@pytest.mark.parametrize("scales", [(16, 1), (64,), (), (16, 4)])
def test_a_product_with_the_reciprocal_is_no_definition_of_a_quotient(scales):
    def spread(scale):
        return scale.repeat_interleave(16, 1) if scales == (16, 4) else scale

    @torch.library.custom_op(f"qfuse_tests::quotient{len(scales)}_{sum(scales)}", mutates_args=())
    def quantize(x: torch.Tensor, scale: torch.Tensor) -> torch.Tensor:
        return (x / spread(scale)).round()

    quantize.register_fake(lambda x, scale: torch.empty_like(x))
    qfuse.define(quantize, lambda x, scale: (x * (1 / spread(scale))).round())
    jitted = qfuse.jit(lambda x, scale: quantize(x, scale))
    (fallback,) = qfuse.explain(jitted, torch.zeros(16, 64), torch.ones(scales)).fallbacks
    assert "disagrees with the installed op" in fallback.reason
