"""A call at a new size, whose large ops are recorded without being run."""

import logging.handlers

import pytest
import torch
from conformance import assert_identical

import qfuse
from qfuse._jit.deferral import DeferringRecorder

pytestmark = pytest.mark.filterwarnings("ignore:qfuse.jit runs")


@pytest.fixture(autouse=True)
def caught_up(monkeypatch):
    """A list that grows whenever deferred ops are run after all. Empty tensors hold no number."""
    monkeypatch.setattr("qfuse._jit.deferral._LARGE", 32)
    calls, run = [], DeferringRecorder._run_deferred
    monkeypatch.setattr(DeferringRecorder, "_run_deferred", lambda x: calls.append(1) or run(x))
    torch.use_deterministic_algorithms(True)
    yield calls
    torch.use_deterministic_algorithms(False)


def ops_run(fn, *args):
    with torch.profiler.profile(record_shapes=True) as profile:
        result = fn(*args)
    events = (event for event in profile.events() if not event.cpu_children)
    return result, {event.name for event in events if [*args[0].shape] in event.input_shapes}


def cast(x):
    scale = x.abs().amax(-1, keepdim=True).pow(0.7) / 7
    codes = (x / scale).round_().clamp_(-8, 7).to(torch.int8)
    codes[:, 0] = 3
    return (codes[:, ::2] & 15) | (codes[:, 1::2] << 4), x.max(-1), x.abs().pow(2.4).t()


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
def test_a_new_size_runs_no_large_op_eagerly(caught_up, dtype, mode):
    jitted = qfuse.jit(cast)
    with mode():
        for rows in (8, 9, 20):
            x = torch.randn(rows, 64).to(dtype)
            result, ops = ops_run(jitted, x)
            assert_identical(result, cast(x))
            assert ("aten::round_" in ops) == (rows == 8)
    assert not caught_up


def _logged(y, log):
    log.append(y)
    return y


SURPRISES = {
    "item": lambda y, _: y * y.max().item(),
    "tolist": lambda y, _: y * y[0, :2].tolist()[1],
    "numpy": lambda y, _: y * float(y.numpy()[1, 1]),
    "text": lambda y, _: y * len(repr(y)),
    "mask": lambda y, _: y[y > 1],
    "unknown op": lambda y, _: y.sort().values,
    "layout": lambda y, _: y.t_() + 1,
    "data": lambda y, _: setattr(y, "data", y + 1) or y,
    "draw": lambda y, _: y + torch.rand_like(y),
    "state": _logged,
}


@pytest.mark.parametrize("name", SURPRISES)
@pytest.mark.parametrize("from_rows", [0, 9])
def test_whatever_reads_a_deferred_result_finds_its_values(name, from_rows):
    def fn(x, log):
        y = x.abs() * 2
        return SURPRISES[name](y, log) if len(x) >= from_rows else y

    jitted = qfuse.jit(fn)
    for rows in (8, 9, 10):
        x, logs = torch.randn(rows, 64), ([], [])
        results = [
            (torch.manual_seed(0) and call(x, log), log)
            for call, log in zip((jitted, fn), logs, strict=True)
        ]
        assert_identical(*results)


def test_an_input_is_read_before_it_is_written():
    def fn(x):
        y = x * 2
        x.zero_()
        return y + x

    jitted = qfuse.jit(fn)
    for rows in (8, 9):
        x = torch.randn(rows, 64)
        assert_identical([jitted(ours := x.clone()), ours], [fn(x), x])


@pytest.mark.parametrize("goes_on", [False, True])
def test_an_error_is_caught_where_eager_catches_it(goes_on):
    def fn(table, codes):
        try:
            values = table[codes + 1]
        except IndexError:
            return table
        return values.sort().values if goes_on and len(codes) > 8 else values

    jitted, table = qfuse.jit(fn), torch.randn(16)
    for rows, most in [(8, 15), (9, 99), (10, 15)]:
        codes = torch.randint(most, (rows, 64))
        assert_identical(jitted(table, codes), fn(table, codes))


def test_sizes_that_do_not_fit_raise():
    jitted = qfuse.jit(lambda x, y: (x * 2).add_(y))
    jitted(torch.randn(8, 64), torch.randn(8, 64))
    with pytest.raises(RuntimeError, match="broadcast"):
        jitted(torch.randn(1, 64), torch.randn(8, 64))


def test_gradients_at_a_new_size():
    def fn(x):
        return (x * x).abs() * 3

    jitted = qfuse.jit(fn)
    for rows, trains in [(8, False), (9, True), (10, True)]:
        x = torch.randn(rows, 64, requires_grad=trains)
        results = [call(x) for call in (jitted, fn)]
        assert_identical(*(y.detach() for y in results))
        if trains:
            assert_identical(*(torch.autograd.grad(y, x, y.detach()) for y in results))


def test_a_bare_except_does_not_hide_a_deferred_error():
    def fn(x, y):
        z = x // y
        try:
            return z * z.sum().item() if len(x) > 8 else z
        except BaseException:
            return z

    jitted, ones = qfuse.jit(fn), torch.ones(9, 64, dtype=torch.int32)
    jitted(ones[:8], ones[:8] * 2)
    with pytest.raises(RuntimeError, match="ZeroDivisionError"):
        jitted(ones, ones * 0)


def test_a_log_record_keeps_a_tensor_with_its_values():
    log, handler = logging.Logger("held"), logging.handlers.BufferingHandler(9)
    log.addHandler(handler)
    jitted = qfuse.jit(lambda x: log.warning("%s", y := x.amax()) or y + 1)
    for rows in (8, 9):
        jitted(torch.full((rows, 64), float(rows)))
    assert [record.args[0].item() for record in handler.buffer] == [8, 9]


def test_strides_along_dimensions_of_size_one():
    def fn(x):
        return torch.nn.functional.interpolate(x * 2, scale_factor=2), x / 3

    jitted = qfuse.jit(fn)
    for rows in (8, 9):
        x = torch.randn(rows, 1, 1, 16).permute(0, 3, 1, 2)
        assert [y.stride() for y in jitted(x)] == [y.stride() for y in fn(x)]


@pytest.mark.parametrize(
    ("fn", "valid", "invalid"),
    [
        (lambda x, v: x.masked_fill(x > 0, v), torch.tensor(1), torch.ones(64)),
        (lambda x, alpha: torch.add(x, x, alpha=alpha), 2, 0.5),
        (lambda x, dims: x.amax(dims), (0, -1), (1, -1)),
    ],
)
def test_what_eager_refuses_is_refused_after_a_valid_call(fn, valid, invalid):
    jitted = qfuse.jit(fn)
    jitted(torch.ones(8, 64, dtype=torch.int32), valid)
    with pytest.raises(RuntimeError):
        jitted(torch.ones(9, 64, dtype=torch.int32), invalid)
