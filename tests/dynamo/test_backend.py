"""`torch.compile(fn, backend="qfuse")` around ops that it doesn't know, and in odd corners."""

import functools
import os
import threading

import pytest
import torch
import torch.nn.functional as F
from conformance import assert_identical, call_fused, check, run_fused

import qfuse
from benchmarks.workloads import WORKLOADS, per_channel_int8, per_token_int8, qat_int4
from qfuse import _native
from qfuse._runtime import program as _program
from qfuse._tools.verify.hard import hardened


@torch.library.custom_op("qfuse_tests::flip", mutates_args=())
def flip(x: torch.Tensor) -> torch.Tensor:
    return x.flip(-1)


flip.register_fake(torch.empty_like)


def fake_int8(x):
    scale = x.abs().amax(-1, keepdim=True) / 127
    return (x / scale).round() * scale


def attend(x):
    heads = x.view(1, 4, -1, x.shape[-1])
    return F.scaled_dot_product_attention(heads, heads, heads).reshape(x.shape)


@pytest.mark.parametrize(
    ("opaque", "name"),
    [
        (lambda x: x @ x[1:].t(), "aten.mm"),
        (attend, "scaled_dot_product"),
        (flip, "qfuse_tests.flip"),
    ],
)
def test_regions_around_an_unknown_op_are_fused(device, opaque, name):
    def fn(x):
        return per_token_int8(opaque(fake_int8(x)))

    x = torch.randn(64, 32, device=device, dtype=torch.bfloat16)
    check(fn, x)
    report = qfuse.explain(fn, x)
    assert len(report.kernels) == 2
    assert [name in fallback.op for fallback in report.fallbacks] == [True]


def test_the_graph_from_2023(target):
    def fn(x):
        channels = torch.flatten(x.permute([3, 1, 2, 0]), start_dim=1)
        peak = torch.max(channels.max(dim=1)[0], -channels.min(dim=1)[0])
        levels = torch.tensor([255], device=x.device).to(torch.float64)
        scale = torch.clamp(2 * peak.to(torch.float64) / levels, min=1.1920928955078125e-07)
        zero = torch.zeros((32,), dtype=torch.int64, device=x.device) + 128 + -128
        codes = (torch.round(x.transpose(3, -1) / scale) + zero).transpose(3, -1)
        return torch.clamp(codes, -128, 127).to(torch.int8), scale, zero

    x = torch.randn(9, 31, 67, 32, device=target)
    check(fn, x)
    assert qfuse.explain(fn, x).fallbacks == []


@pytest.mark.parametrize("axis", [0, 1, 2])
def test_channels_along_any_axis(target, axis):
    check(per_channel_int8, torch.randn(130, 70, 41, device=target), axis)


def test_zero_dimensions(target):
    check(per_token_int8, torch.tensor(-3.5, device=target))
    check(lambda x, s: x / s + s, torch.randn(67, device=target).bfloat16(), torch.tensor(0.3))


@pytest.mark.parametrize("shape", [(0, 128), (4, 0, 128)])
def test_no_elements(target, shape):
    x = torch.empty(shape, device=target)
    assert_identical(torch.compile(per_token_int8, backend="qfuse")(x), per_token_int8(x))
    assert qfuse.explain(per_token_int8, x).fallbacks == []


def test_what_eager_refuses_is_refused(device):
    with pytest.raises((IndexError, RuntimeError), match=r"zero.size"):
        run_fused(per_token_int8, torch.empty(3, 0, device=device))


def test_integer_division_by_zero_raises_on_the_cpu():
    with pytest.raises(RuntimeError, match="ZeroDivisionError"):
        run_fused(torch.floor_divide, torch.arange(67), torch.arange(67) - 66)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("dynamic", [None, True])
def test_a_python_float_that_varies_stays_a_number(device, dtype, dynamic):
    def fn(x, step):
        return x / step, x * step + step, (x < step) | (x.clamp(max=step) == x)

    compiled, x = (
        torch.compile(fn, backend="qfuse", dynamic=dynamic),
        torch.randn(1031, device=device).to(dtype),
    )
    for step in (0.05 + n / 7.3 for n in range(20)):
        assert_identical(call_fused(compiled, x, step), fn(x, step))


@torch.library.custom_op("qfuse_tests::scaled", mutates_args=())
def scaled(x: torch.Tensor, factor: float) -> torch.Tensor:
    return x * factor


scaled.register_fake(lambda x, factor: torch.empty_like(x))


@pytest.mark.parametrize("zeros", [(0.0, -0.0), (-0.0, 0.0)])
@pytest.mark.parametrize(
    "fn",
    [
        lambda x, a: scaled(x + 1, a),
        lambda x, a: scaled(x + 1, -a),
        lambda x, a: scaled(x + 1, a * a * a),
        lambda x, a: F.leaky_relu(-x, a),
        lambda x, a: torch.full_like(x, a),
        lambda x, a: x * a,
    ],
)
def test_a_float_that_varies_keeps_the_sign_of_zero(fn, zeros):
    compiled, x = torch.compile(fn, backend="qfuse"), torch.ones(4)
    for a in (0.3, *zeros, 0.7, *zeros):
        assert_identical(compiled(x, a), fn(x, a))


def test_a_float_that_tracing_reads_is_guarded(device):
    def fn(x, slope):
        return F.leaky_relu(x * slope, slope) + torch.full_like(x, slope) + (1 if slope > 1 else 2)

    compiled, x = torch.compile(fn, backend="qfuse", dynamic=True), torch.randn(67, device=device)
    for slope in (0.1, 0.7, 1.3, 0.1):
        assert_identical(call_fused(compiled, x, slope), fn(x, slope))


@pytest.mark.parametrize(
    "op",
    [
        lambda x, y: x.addcmul_(y, y + 1, value=0.3),
        lambda x, y: x.addcdiv_(y, y + 1, value=0.3),
        lambda x, y: x.add_(y * y, alpha=0.3),
        lambda x, y: x.add_(torch.mul(y, 0.3)),
        lambda x, y: F.interpolate(x, scale_factor=1.7, mode="bilinear"),
        lambda x, y: F.interpolate(x, size=(11, 50), mode="bicubic"),
    ],
)
def test_capture_keeps_eager_ops(device, op):
    check(lambda x, y: op(x * 2, y), *torch.randn(2, 2, 3, 17, 31, device=device))


def test_results_alias_as_eagers_do(device):
    def fn(x):
        y = x * 2
        return y, y.t(), y[1:, ::2], y.view(torch.int16), y.clone(), x[1]

    x = torch.randn(5, 6, device=device)
    results, expected = run_fused(fn, x), fn(x)
    assert_identical(results, expected)
    storages = [t.untyped_storage().data_ptr() for t in (*results, x)]
    assert [storages.index(storage) for storage in storages] == [0, 0, 0, 0, 4, 5, 5]
    assert [t.storage_offset() for t in results] == [t.storage_offset() for t in expected]


def test_reads_come_before_a_write_to_an_input(device):
    def fn(x, seen):
        before = seen * 1
        seen.copy_(torch.maximum(seen, x.amax(0)))
        return before, x / seen

    x, seen = torch.randn(9, 67, device=device), torch.rand(67, device=device)
    expected_seen = seen.clone()
    assert_identical((run_fused(fn, x, seen), seen), (fn(x, expected_seen), expected_seen))


def test_training_fuses_the_backward_pass(device):
    w = torch.randn(64, 128, device=device, dtype=torch.bfloat16, requires_grad=True)
    y, reference = run_fused(qat_int4, w), torch.compile(qat_int4, backend="aot_eager")(w)
    assert_identical(y, qat_int4(w))
    gradient = call_fused(torch.autograd.grad, y, w, w.detach())
    assert_identical(gradient, torch.autograd.grad(reference, w, w.detach()))


def test_another_default_dtype(device):
    torch.set_default_dtype(torch.bfloat16)
    try:
        check(
            lambda n: (n / 3, n > 256.5, torch.ones(3, device=device)),
            torch.arange(999, device=device),
        )
    finally:
        torch.set_default_dtype(torch.float32)


def test_results_do_not_depend_on_the_threads():
    compiled, x = (
        torch.compile(lambda x: (x.sum(), x.sum(0)), backend="qfuse", mode="fast"),
        torch.randn(999, 1031),
    )
    threads, results = torch.get_num_threads(), []
    try:
        for count in (1, 2, 5):
            torch.set_num_threads(count)
            results.append(call_fused(compiled, x))
    finally:
        torch.set_num_threads(threads)
    assert_identical(results[1:], [results[0]] * 2)


def test_calls_from_several_threads(device):
    compiled = torch.compile(per_token_int8, backend="qfuse")
    inputs, results = torch.randn(4, 1024, 1024, device=device), {}
    call_fused(compiled, inputs[0])
    threads = [
        threading.Thread(target=lambda n=n: results.update({n: compiled(inputs[n])}))
        for n in range(4)
    ]
    for step in (threading.Thread.start, threading.Thread.join):
        for thread in threads:
            step(thread)
    assert_identical([results[n] for n in range(4)], [per_token_int8(x) for x in inputs])


@pytest.mark.filterwarnings("ignore:.*fork")
def test_a_forked_child_does_not_wait_for_its_parents_threads():
    compiled, x = torch.compile(per_token_int8, backend="qfuse"), torch.randn(512, 1024)
    expected = call_fused(compiled, x)[1].tolist()
    if (child := os.fork()) == 0:
        os._exit(0 if call_fused(compiled, x)[1].tolist() == expected else 1)
    assert os.waitpid(child, 0)[1] == 0


@pytest.mark.parametrize("device", ["cuda"], indirect=True)
def test_side_streams_and_cuda_graphs(device):
    workload = WORKLOADS["per_channel_int8_last"]
    compiled, (x,) = (
        torch.compile(workload.fn, backend="qfuse"),
        workload.inputs(1024, 1024, device),
    )
    call_fused(compiled, x)
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        results = call_fused(compiled, x)
    x.mul_(3).add_(1)
    graph.replay()
    assert_identical(results, workload.fn(x))


@pytest.mark.parametrize(
    ("options", "message"),
    [({"mode": "max-autotune"}, "no mode 'max-autotune'"), ({"options": {"a": 1}}, "no options")],
)
def test_unknown_settings_are_named(options, message):
    with pytest.raises(RuntimeError, match=message):
        run_fused(per_token_int8, torch.randn(4, 4), **options)


def test_an_unknown_instruction_set_is_named(monkeypatch):
    monkeypatch.setenv("QFUSE_CPU", "neon")
    with pytest.raises(ValueError, match="QFUSE_CPU: `neon` is not an instruction set"):
        _native.host_target()


def test_the_setting_for_dynamos_decompositions_is_put_back():
    check(lambda x: (x * 0.9).add_(x, alpha=0.1) * 2, torch.randn(1031))
    assert torch._dynamo.config.enable_dynamo_decompositions


def test_a_clamp_of_wide_integers_as_floats_saturates(target):
    def fn(x):
        return (x.long() * 1000).double().clamp(-128, 127).to(torch.int32)

    check(fn, torch.tensor([3_000_000, -3_000_000, 0] * 9, dtype=torch.int32, device=target))


def test_e8m0_drops_a_sign(target):
    scales = torch.tensor([0.5, 4.0], device=target).to(torch.float8_e8m0fnu)
    check(lambda s: (-s.float()).to(s.dtype).float() > 0, scales)


@pytest.mark.parametrize("length", [100, 300_000])
def test_a_reduction_of_a_broadcast_tensor(target, length):
    check(lambda x: x.expand(4, -1, -1).amax(2), torch.randn(3, length, device=target))


def test_the_infinity_norm_is_exact(target):
    x = hardened(torch.randn(64, 67, device=target), "nan")
    check(lambda x: torch.linalg.vector_norm(x, torch.inf, dim=1), x)


def test_long_chains_of_views():
    graph = torch.fx.Graph()
    x = torch.randn(3, 5)
    node = graph.placeholder("x")
    node.meta["val"] = x
    for op in [
        *[torch.ops.aten.t.default] * 1500,
        torch.ops.aten.cumsum.default,
        torch.ops.aten.neg.default,
    ] * 2:
        rest = (0,) if op is torch.ops.aten.cumsum.default else ()
        value, node = op(node.meta["val"], *rest), graph.call_function(op, (node, *rest))
        node.meta["val"] = value
    graph.output((node,))
    program = _program.Program(graph, {}, fast=False)
    assert_identical(call_fused(program, [x]), node.meta["val"])


def dead_draw(x):
    torch.empty_like(x).uniform_()
    return x + torch.rand_like(x)


def draw_into_a_slice(x):
    x[:, :16].normal_()
    return x * 2


@pytest.mark.parametrize(
    "fn",
    [
        lambda x: F.dropout(x.t(), 0.3) * 2,
        lambda x: F.dropout(x.view(2, 2, 8, 8).to(memory_format=torch.channels_last), 0.3) * 2,
        lambda x: F.dropout(x, 0.3, training=False).add_(1) * 2,
        lambda x: (x[0] @ x.view(2, 2, 64).mT) * 2,
        lambda x: F.batch_norm(x.view(2, 2, 8, 8), None, None, training=True) * 2,
        dead_draw,
        draw_into_a_slice,
    ],
)
def test_what_aot_autograd_would_change(fn, device):
    seen = []
    for call in (functools.partial(run_fused, fn), fn):
        torch.manual_seed(0)
        x = torch.randn(4, 64, device=device)
        seen.append([call(x), x, torch.rand(2, device=device)])
    assert_identical(*seen)


def test_a_write_keeps_the_strides_of_a_tensor_with_no_elements(device):
    def fn(x):
        return torch.randint_like(x, 5).neg_()

    x = torch.empty_strided((3, 32, 0), (32, 1, 96), device=device)
    assert_identical(torch.compile(fn, backend="qfuse")(x), fn(x))


def test_a_write_through_data_to_inputs_that_overlap_later():
    def fn(x, y):
        x.data.mul_(2)
        return y + 1

    compiled, x = torch.compile(fn, backend="qfuse"), torch.ones(3)
    compiled(torch.ones(2), torch.ones(2))
    assert compiled(x[1:], x[:2]).tolist() == [2, 3]
