"""`qfuse.jit`: what it replays, what it notices, and what it leaves to eager."""

import argparse
import collections
import copy
import dataclasses
import functools
import gc
import pickle
import random
import subprocess
import sys
import time
import types
import weakref

import pytest
import torch
from conformance import assert_identical, call_fused
from torch.utils.checkpoint import checkpoint

import qfuse
from benchmarks.workloads import WORKLOADS
from qfuse import _native
from qfuse._jit import cache_of, costs
from qfuse._torch.copies import copied

pytestmark = pytest.mark.filterwarnings("error:qfuse")

OFFSET = 1.0


def replayed(jitted, *args, **kwargs):
    """Calls it, and asserts that a recording served the call."""
    traces = cache_of(jitted).traces
    before = traces.hits
    result = jitted(*args, **kwargs)
    assert traces.hits == before + 1, "the call wasn't replayed"
    return result


def check(fn, *args, **kwargs):
    """Both the recorded call and a replay on other values are eager's, in what they write too."""
    jitted = qfuse.jit(fn)
    others = [x.flip(-1).clone() if isinstance(x, torch.Tensor) else x for x in args]
    for call, given in ((jitted, args), (functools.partial(replayed, jitted), others)):
        ours, theirs = copied(given), copied(given)
        assert_identical(call(*ours, **kwargs), fn(*theirs, **kwargs))
        assert_identical(ours, theirs)
    return jitted


@pytest.mark.parametrize("name", WORKLOADS)
def test_every_workload_is_identical_and_explained(name, target):
    workload = WORKLOADS[name]
    jitted = qfuse.jit(workload.fn)
    for _ in range(2):
        args = workload.inputs(128, 256, target)
        assert_identical(call_fused(jitted, *args), workload.fn(*args))
    assert cache_of(jitted).traces.hits == 1
    report = qfuse.explain(jitted, *args)
    assert report.kernels[0].source_lines[0].file.endswith("workloads.py")
    assert not report.fallbacks


def test_dynamo_is_never_imported():
    program = """
import sys, torch, qfuse
fn = qfuse.jit(lambda x, s: (x / s).round().clamp_(-8, 7) * s + torch.tensor(2.0) * s.item())
x, s = torch.randn(4, 8, requires_grad=True), torch.tensor(0.3)
for _ in range(2):
    fn(x, s).sum().backward()
assert qfuse.explain(fn, x, s).kernels
assert "torch._dynamo" not in sys.modules and "sympy" not in sys.modules
"""
    subprocess.run([sys.executable, "-W", "error::UserWarning", "-c", program], check=True)


@dataclasses.dataclass
class Settings:
    scale: torch.Tensor
    levels: int = 7


Pair = collections.namedtuple("Pair", ["codes", "scale"])


def test_arguments_and_results_are_nested_and_keyed_by_value():
    @qfuse.jit
    def fn(inputs, *, settings, bias=0.0):
        codes = (inputs["x"][0] / settings.scale + bias).round().clamp(0, settings.levels)
        return {"pair": Pair(codes, settings.scale), "more": [None, 3, Settings(codes + 1)]}

    for levels, bias in ((7, 0.0), (3, 0.0), (3, -0.0), (3, 1), (3, True)):
        for call in (fn, functools.partial(replayed, fn)):
            args, kwargs = (
                [{"x": [torch.randn(9) * 5]}],
                {"settings": Settings(torch.rand(9), levels), "bias": bias},
            )
            actual, expected = call(*args, **kwargs), fn.__wrapped__(*args, **kwargs)
            assert actual["pair"].scale is kwargs["settings"].scale
            assert_identical(
                [actual["pair"], vars(actual["more"].pop())],
                [expected["pair"], vars(expected["more"].pop())],
            )
            assert actual["more"] == [None, 3]


def test_layouts_dtypes_aliases_and_modes_are_in_the_key(device):
    def fn(x, y):
        return (x @ y.T).abs() if x is not y else x.clone(), x / 3

    jitted, x, y = qfuse.jit(fn), torch.randn(8, 8, device=device), torch.randn(9, 8, device=device)
    for _ in range(3):
        hits = cache_of(jitted).traces.hits
        for args in ((x, x), (x, y[:8]), (x.T, y[1:]), (x.bfloat16(), y.bfloat16())):
            assert_identical(jitted(*args), fn(*args))
            with torch.autocast(device, torch.bfloat16):
                assert_identical(jitted(*args), fn(*args))
            with torch.inference_mode():
                assert_identical(jitted(*args), fn(*args))
    assert cache_of(jitted).traces.hits == hits + 12


class Quantizer(torch.nn.Module):
    rounds = True

    def __init__(self):
        super().__init__()
        self.register_buffer("scale", torch.tensor(0.5))
        self.settings, self.tables = types.SimpleNamespace(levels=7), {"gain": [torch.ones(9)]}

    def forward(self, x):
        self.peak = x.abs().amax()
        x = x * self.tables["gain"][0] / self.scale + OFFSET
        return (x.round() if self.rounds else x).clamp(max=self.settings.levels) * (
            1 + self.training
        )


@pytest.mark.parametrize(
    "change",
    [
        lambda module, _: module.scale.mul_(3),
        lambda module, _: setattr(module, "scale", torch.tensor(0.1)),
        lambda module, _: setattr(module, "scale", torch.rand(9, dtype=torch.float64)),
        lambda module, _: setattr(module.scale, "data", torch.tensor(0.2)),
        lambda module, _: module.tables["gain"].insert(0, torch.rand(9)),
        lambda module, _: setattr(module.settings, "levels", 1),
        lambda module, _: setattr(module, "rounds", False),
        lambda module, _: module.eval(),
        lambda module, _: module.register_forward_hook(lambda _m, _x, y: -y),
        lambda _, patch: patch.setattr(Quantizer, "rounds", False),
        lambda _, patch: patch.setitem(globals(), "OFFSET", 2.5),
    ],
)
def test_state_is_read_afresh_and_written_again(change, monkeypatch):
    module, x = Quantizer(), torch.randn(9)
    jitted = qfuse.jit(module)
    jitted(x), jitted(x)
    stale = replayed(jitted, x)
    change(module, monkeypatch)
    assert_identical(jitted(x), module(x))
    assert not torch.equal(stale, module(x))
    replayed(jitted, x * 2)
    assert module.peak == x.abs().amax() * 2


def test_closures_and_cached_tables_are_read_afresh():
    scale = first = torch.tensor(2.0)
    table = functools.cache(lambda: torch.arange(4.0))
    table()
    jitted = qfuse.jit(lambda x: x / scale + first + table())
    x = torch.randn(4)
    jitted(x)
    scale = torch.tensor(5.0)
    table().add_(1)
    assert_identical(jitted(x), x / scale + first + table())
    scale = torch.tensor(7.0)
    assert_identical(replayed(jitted, x), x / scale + first + table())


@pytest.mark.parametrize(
    "read",
    [
        lambda s: s[0].item(),
        lambda s: s.tolist()[0],
        lambda s: 2 if s[0] > 1.5 else 3,
        lambda s: torch.tensor([s[0], s[0]]).sum(),
        lambda s: len(s[s > 1.5]),
        lambda s: torch.equal(s, torch.ones(2)),
    ],
)
def test_a_value_that_python_reads_is_checked_before_anything_is_written(read):
    def fn(x, s):
        x += 1
        return x * read(s)

    jitted = qfuse.jit(fn)
    for value in (1.0, 1.0, 2.0, 1.0, 2.0):
        ours, theirs, s = torch.ones(3), torch.ones(3), torch.full((2,), value)
        assert_identical([jitted(ours, s), ours], [fn(theirs, s), theirs])
    assert cache_of(jitted).traces.hits == 3


def through_numpy(x):
    return x * float(x.numpy().max())


def by_its_peak(x):
    return x / x.max().item()


def by_chance(x):
    return x * random.Random(random.random() > 2).random()


def by_the_clock(x):
    return x * (time.time() > 0)


def seeded(x):
    return x + torch.rand(4, generator=torch.Generator().manual_seed(3))


@pytest.mark.parametrize(
    ("fn", "reason"),
    [
        (through_numpy, r"numpy .*test_jit.py, line \d+: return x \* float"),
        (by_its_peak, r"keeps changing .*line \d+: return x / x.max\(\).item\(\)"),
        (by_chance, "random module"),
        (seeded, "a random generator of its own"),
        (by_the_clock, r"`time.time`.*line \d+: return x \* \(time"),
    ],
)
def test_what_cant_be_replayed_runs_eagerly_with_one_warning(fn, reason):
    jitted = qfuse.jit(fn)
    with pytest.warns(UserWarning, match=reason) as caught:
        for _ in range(40):
            x = torch.rand(4)
            assert_identical(jitted(x), fn(x))
    assert len(caught) == 1


def test_a_counter_keeps_counting():
    count = 0

    @qfuse.jit
    def fn(x):
        nonlocal count
        count += 1
        return x * count

    with pytest.warns(UserWarning, match="keeps changing"):
        assert [fn(torch.ones(1)).item() for _ in range(20)] == [*range(1, 21)]


def test_explain_shows_that_a_function_runs_eagerly():
    (fallback,) = qfuse.explain(qfuse.jit(through_numpy), torch.rand(4)).fallbacks
    assert "numpy" in fallback.reason and "x.numpy()" in fallback.source_line.text


def writes_through_views(x, y):
    z = x * 2
    flat = z.view(-1)
    z[1].clamp_(min=0)
    z.t()[::2] += 1
    z[:, 0] = 5.0
    torch.mul(z, 3, out=y)
    x.unsqueeze(0).permute(2, 0, 1).div_(3).round_()
    z.unsqueeze_(0)
    return flat, z, x[1], y


def writes_by_other_ops(x, y):
    torch.nn.functional.batch_norm(x, y[0], y[1], training=True)
    z = x.clone()
    z[z > 0] = 0
    first, second = z.chunk(2)
    second.zero_()
    torch.cumsum(z, 0, out=x)
    return first + second


@pytest.mark.parametrize("fn", [writes_through_views, writes_by_other_ops])
@pytest.mark.usefixtures("fuse_at_any_size")
def test_writes(fn, device):
    check(fn, torch.randn(4, 6, device=device), torch.rand(4, 6, device=device))


def test_a_write_to_overlapping_inputs_is_eagers():
    def fn(a, b):
        a.add_(1)
        return b * 2

    jitted = check(fn, torch.zeros(4), torch.zeros(4))
    x = torch.zeros(4)
    with pytest.warns(UserWarning, match="shares memory"):
        assert jitted(x, x[:]).tolist() == [2] * 4
    assert x.tolist() == [1] * 4


def test_random_numbers_are_eagers(device):
    def fn(x):
        return torch.nn.functional.dropout((x + torch.rand_like(x)).floor())

    x, results = torch.randn(99, device=device), []
    for each in (qfuse.jit(fn), fn):
        torch.manual_seed(3)
        results.append([each(x) for _ in range(3)])
    assert_identical(*results)


class Round(torch.autograd.Function):
    @staticmethod
    def forward(ctx, levels, x, scale):
        ctx.save_for_backward(x, scale)
        ctx.levels = levels
        return (x / scale).round().clamp(-levels, levels) * scale

    @staticmethod
    def backward(ctx, grad):
        x, scale = ctx.saved_tensors
        return None, grad * ((x / scale).abs() < ctx.levels), grad * 0.1


@pytest.mark.parametrize(
    "wrap", [lambda fn: fn, lambda fn: functools.partial(checkpoint, fn, use_reentrant=False)]
)
def test_gradients_are_eagers(wrap, device):
    scale = torch.nn.Parameter(torch.rand(4, 1, device=device) + 0.1)

    def fn(x):
        with torch.no_grad():
            peak = x.abs().amax()
        return Round.apply(3, x.exp() / peak, scale).flatten(), x.round().int(), x.t() * 2

    jitted, hooked = qfuse.jit(fn), []
    for _ in range(3):
        leaf, found = torch.randn(4, 64, device=device, requires_grad=True), []
        leaf.register_hook(hooked.append)
        for each in (jitted, fn):
            y, codes, _ = wrap(each)(leaf * 2)
            found.append(
                [
                    y,
                    codes,
                    torch.autograd.grad(
                        y.relu_().sum() if not found else y.relu().sum(), [leaf, scale]
                    ),
                ]
            )
            found[-1][0] = y.relu()
        assert_identical(*found)
    assert len(hooked) == 6
    assert cache_of(jitted).traces.hits >= 2


def test_the_backward_pass_is_fused_and_keeps_less_than_eager():
    def kept_bytes(fn):
        kept = {}

        def pack(x):
            kept[x.data_ptr()] = x
            return x

        with torch.autograd.graph.saved_tensors_hooks(pack, lambda x: x):
            y = fn(w)
        return y, sum(x.nbytes for x in kept.values() if x.data_ptr() != w.data_ptr())

    w, fn = torch.nn.Parameter(torch.randn(64, 128)), WORKLOADS["qat_int4"].fn
    (ours, our_bytes), (theirs, their_bytes) = kept_bytes(qfuse.jit(fn)), kept_bytes(fn)
    assert our_bytes * 3 < their_bytes
    tangent = torch.randn_like(w)
    assert_identical(
        call_fused(torch.autograd.grad, ours, w, tangent), torch.autograd.grad(theirs, w, tangent)
    )


def test_it_traces_through_inside_compile_jit_and_vmap():
    scale = torch.tensor(3.0)
    inner = qfuse.jit(lambda x: (x / scale).round())
    x = torch.randn(4, 8)

    def outer(x):
        return inner(x * 2) + 1

    assert_identical(
        torch.compile(outer, backend="qfuse", fullgraph=True)(x), (x * 2 / 3).round() + 1
    )
    jitted = qfuse.jit(outer)
    assert len(qfuse.explain(jitted, x).kernels) == 1
    scale = torch.tensor(0.1)
    assert_identical(replayed(jitted, x), (x * 2 / scale).round() + 1)
    assert_identical(torch.vmap(inner)(x), (x / scale).round())
    assert len(cache_of(inner).traces) == 0


def test_a_method_keeps_each_instance_apart():
    class Scaler(torch.nn.Module):
        def __init__(self, scale):
            super().__init__()
            self.scale = torch.tensor(scale)

        @qfuse.jit(mode="fast")
        def forward(self, x):
            return (x * self.scale).sum()

    first, x = Scaler(2.0), torch.ones(4)
    second = copy.deepcopy(first)
    second.scale += 1
    assert [module(x).item() for module in (first, second, first, second)] == [8, 12, 8, 12]
    assert not qfuse.explain(first.forward, x).fallbacks


def test_nothing_is_kept_alive():
    module, x = Quantizer(), torch.randn(9)
    jitted = qfuse.jit(module)
    gc.collect()
    references = [weakref.ref(item) for item in (x, jitted(x), jitted(x))]
    del x
    assert [reference() for reference in references] == [None] * 3
    module.forward, reference = qfuse.jit(module.forward), weakref.ref(module)
    module(torch.randn(9))
    del module, jitted
    gc.collect()
    assert reference() is None


def test_errors_are_eagers():
    with pytest.raises(ValueError, match="no mode 'quick'"):
        qfuse.jit(mode="quick")
    jitted = qfuse.jit(lambda x, y: x // y)
    jitted(torch.ones(3, dtype=torch.int32), torch.ones(3, dtype=torch.int32))
    with pytest.raises(RuntimeError, match="ZeroDivisionError"):
        jitted(torch.ones(3, dtype=torch.int32), torch.zeros(3, dtype=torch.int32))
    with pytest.raises(RuntimeError, match="must match"):
        jitted(torch.ones(3), torch.ones(4))


@pytest.mark.parametrize("name", ["per_token_int8", "group_fp8", "group_int4", "qat_int4"])
def test_a_new_size_in_a_class_compiles_no_kernel(name, device):
    jitted, counts = qfuse.jit(WORKLOADS[name].fn), []
    # On a GPU, these are all below 2^17 elements.
    for rows in (100, 2, 3, 16, 17, 64, 127):
        args = WORKLOADS[name].inputs(rows, 768, device)
        assert_identical(call_fused(jitted, *args), WORKLOADS[name].fn(*args))
        replayed(jitted, *args)
        counts.append(_native.cpu_compilations() + _native.cuda_compilations())
    assert counts == counts[:1] * len(counts)


def test_many_sizes_keep_a_bounded_number_of_recordings():
    jitted = qfuse.jit(lambda x: x * 2)
    for size in [*range(1, 400)] * 2:
        assert_identical(jitted(torch.ones(size)), torch.full((size,), 2.0))
    assert len(cache_of(jitted).traces) <= 256


class Table(dict):
    pass


def stale_cases():
    """Each is a function, its argument, and a change that a replay must notice."""
    options, entries, ordered = (
        argparse.Namespace(bits=2),
        collections.UserDict(bits=2),
        {"a": 2, "b": 3},
    )
    holder, table, x = type("Holder", (), {}), Table(), torch.ones(3)
    table.bits = x.bits = 2
    yield lambda x: x * options.bits, x, lambda: setattr(options, "bits", 3)
    yield lambda x: x * entries["bits"], x, lambda: entries.update(bits=3)
    yield lambda x: x * x.bits, x, lambda: setattr(x, "bits", 3)
    yield lambda table: x * table.bits, table, lambda: setattr(table, "bits", 3)
    yield lambda x: x * getattr(holder, "bits", 2), x, lambda: setattr(holder, "bits", 3)
    yield lambda x: x * next(iter(ordered.values())), x, lambda: ordered.update(a=ordered.pop("a"))


@pytest.mark.parametrize("case", range(6))
def test_other_kinds_of_state_are_noticed(case):
    fn, argument, change = [*stale_cases()][case]
    jitted = qfuse.jit(fn)
    jitted(argument)
    assert replayed(jitted, argument).tolist() == [2] * 3
    change()
    assert jitted(argument).tolist() == [3] * 3


def test_a_write_of_what_was_there_already_is_made_again():
    tensor = torch.ones(1)
    state = types.SimpleNamespace(held=tensor)
    jitted = qfuse.jit(lambda x: setattr(state, "held", tensor) or x + 1)
    jitted(torch.ones(1))
    state.held = torch.zeros(1)
    jitted(torch.ones(1))
    assert state.held is tensor


def test_a_tensor_without_memory_reaches_no_kernel():
    jitted = qfuse.jit(lambda x: x * 2)
    jitted(torch.ones(4))
    with pytest.warns(UserWarning, match="strided memory"):
        assert jitted(torch.empty(8, device="meta")[4:]).is_meta


def test_a_methods_recordings_go_with_its_module():
    class Scaler(torch.nn.Module):
        @qfuse.jit
        def forward(self, x):
            return x * 2

    modules = [Scaler() for _ in range(300)]
    for module in modules:
        call_fused(module, torch.ones(1))
    reference = weakref.ref(module)
    del modules, module
    gc.collect()
    assert reference() is None


def test_an_unused_result_adds_nothing_to_a_gradient():
    def fn(x):
        return x * 3, (x - x.round().detach()).square().mean().sqrt()

    jitted, x = qfuse.jit(fn), torch.ones(4, requires_grad=True)
    assert torch.autograd.grad(jitted(x)[0].sum(), x)[0].tolist() == [3] * 4
    y = torch.rand(4, requires_grad=True)
    for used in (slice(1, 2), slice(0, 2)):
        assert_identical(
            *(torch.autograd.grad(sum(map(torch.sum, f(y)[used])), y) for f in (jitted, fn))
        )


def test_gradients_from_inside_and_outside_add_up_in_eagers_order():
    def fn(x):
        return x * 1.1 + x.sin()

    x = torch.randn(999, requires_grad=True)
    assert_identical(*(torch.autograd.grad((f(x) * x).sum(), x) for f in (qfuse.jit(fn), fn)))


def test_a_jitted_module_and_a_jitted_forward_are_copied_whole():
    model, other, x = torch.nn.Sequential(qfuse.jit(Quantizer())), Quantizer(), torch.rand(9)
    other.forward = qfuse.jit(other.forward)
    assert [*model.eval().state_dict()] == ["0.scale"]
    for original in (model[0], other):
        before = original(x)
        for twin in (copy.deepcopy(original), pickle.loads(pickle.dumps(original))):
            twin.scale = torch.tensor(0.01)
            assert not torch.equal(call_fused(twin, x), before)
        assert_identical(original(x), before)


def test_one_small_op_with_state_is_left_to_a_gpu_quietly(device, monkeypatch):
    if device == "cpu":
        monkeypatch.setitem(costs.HOST_BOUND, "cpu", costs.HOST_BOUND["cuda"])
    jitted = qfuse.jit(torch.ao.quantization.FusedMovingAvgObsFakeQuantize().to(device))
    for _ in range(8):
        jitted(torch.randn(8, device=device))
    x = torch.randn(2**24, device=device)
    for small in (x[:8], x[:-1]):
        (fallback,) = qfuse.explain(jitted, small).fallbacks
        assert "one small op" in fallback.reason
    assert qfuse.explain(jitted, x).kernels


def test_one_small_op_with_state_is_fused_on_a_cpu():
    jitted = qfuse.jit(torch.ao.quantization.FusedMovingAvgObsFakeQuantize())
    for _ in range(8):
        jitted(torch.randn(8))
    call_fused(jitted, torch.randn(8))


def test_a_tangent_keeps_its_layout():
    def fn(x, scale):
        return ((x * scale + 1) * 2).view(30, 10, 200)

    args = [torch.randn(300, size, requires_grad=True) for size in (200, 1)]
    for tangent in (
        torch.randn(200, 30, 10).permute(1, 2, 0),
        torch.randn(200, 10, 30).permute(2, 1, 0),
    ):
        assert_identical(
            *(torch.autograd.grad(f(*args), args, tangent) for f in (qfuse.jit(fn), fn))
        )


def test_a_write_to_a_view_has_eagers_gradient():
    def fn(x):
        y = (x * 2).view(4, 16)
        y += 1
        y[1:3].mul_(3)
        return y.abs()

    grads = []
    for call in (qfuse.jit(fn), fn):
        x = torch.linspace(-3, 3, 64).requires_grad_()
        grads.append([torch.autograd.grad(call(x).square().sum(), x) for _ in range(2)])
    assert_identical(*grads)


def test_a_divisor_for_each_column_compiles_once_for_every_batch(device):
    fused, counts = qfuse.jit(lambda x, by: (x / by).round()), []
    for rows in (100, 2, 15, 17):
        call_fused(fused, torch.randn(rows, 96, device=device), torch.ones(96, device=device))
        counts.append(_native.cpu_compilations() + _native.cuda_compilations())
    assert len(set(counts)) == 1


def test_the_sign_of_an_extreme_zero_is_no_reason_to_run_eagerly(device):
    x, fused = torch.randn(64, 32, device=device) * 0, qfuse.jit(lambda x: x.amin(-1) * 2)
    for _ in range(3):
        assert not fused(x).any()
    report = qfuse.explain(fused, x)
    assert report.kernels and not report.fallbacks
