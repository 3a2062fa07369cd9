"""ATen's opaque fake-quantization ops, through their definitions."""

import copy
import math
import subprocess
import sys
from functools import partial

import pytest
import torch
from conformance import assert_identical, call_fused, run_fused
from cuda_without_gpu import regions_of
from refusals import skipped_if_eager_says
from routes import DTYPES, FINITE, check_hard, fallbacks_of, operands, routes
from torch.ao.quantization import get_default_qat_qconfig

import qfuse
from qfuse._runtime.observer import Observer
from qfuse._tools.verify.hard import KINDS, hardened

aten = torch.ops.aten


@pytest.mark.parametrize(("dtype", "axis"), [*zip(DTYPES, (0, 1, 0), strict=True)])
def test_per_channel(target, dtype, axis):
    def fn(x, scale, zero):
        op = aten.fake_quantize_per_channel_affine_cachemask
        return op(x.t(), scale, zero - 8, 1 - axis, -8, 7)

    check_hard(fn, *operands(target, dtype, axis=axis))


def per_channel(x, scale, zero):
    return torch.fake_quantize_per_channel_affine(x, scale, zero, 0, 0, 15)


@pytest.mark.parametrize("dtype", DTYPES)
def test_per_channel_with_float_zero_points(device, dtype):
    def fn(x, scale, zero):
        op = aten.fake_quantize_per_channel_affine_cachemask
        return op(x, scale, zero, 0, -8, 7), op(x, scale, zero.round().half(), 0, -128, 127)

    x, scale, zero = operands(device, dtype)
    check_hard(fn, x, scale, zero * 0.7 - 7)


@pytest.mark.parametrize("dtype", DTYPES)
def test_per_tensor(target, dtype):
    def fn(x, scale, zero, enabled):
        op = aten._fake_quantize_per_tensor_affine_cachemask_tensor_qparams
        return (
            aten.fake_quantize_per_tensor_affine_cachemask(x, 0.073, -3, -128, 127),
            torch.fake_quantize_per_tensor_affine(x, scale[0], zero[0], 0, 15),
            op(x, scale[1:2], zero[1:2], enabled, 0, 255),
            op(x, scale[1:2], zero[1:2], 1 - enabled, 0, 255),
        )

    check_hard(fn, *operands(target, dtype), torch.ones(1, dtype=torch.int64, device=target))


def test_the_masked_gradient_as_an_op(device):
    def fn(gradient, mask):
        return (
            aten.fake_quantize_per_tensor_affine_cachemask_backward(gradient, mask),
            aten.fake_quantize_per_channel_affine_cachemask_backward(gradient, ~mask),
        )

    x = operands(device)[0]
    check_hard(fn, x, x > 0)
    with torch.inference_mode():
        check_hard(fn, x, x > 0, kinds=["nan"])


def gradients_by(fn, *args):
    """The result and the gradients, with the ops that ran in PyTorch."""
    args = [x.detach().requires_grad_(x.is_floating_point()) for x in args]
    with Observer() as observed, torch.autograd.set_multithreading_enabled(False):
        y = fn(*args)
        weights = torch.linspace(-1, 2, y.numel(), device=y.device).view(y.shape).to(y.dtype)
        gradients = torch.autograd.grad(y, [x for x in args if x.requires_grad], weights)
    return (y, gradients), observed


def trained_routes(fn, *args, **options):
    both = routes(fn, *args, **options)
    gradients_by(both[1], *args)
    return both


def test_the_gradient_is_masked(device):
    args = operands(device)
    expected, _ = gradients_by(lambda x: per_channel(x, *args[1:]), args[0])
    assert (expected[1][0] == 0).any()
    for compiled in trained_routes(lambda x: per_channel(x, *args[1:]), args[0]):
        actual, observed = gradients_by(compiled, args[0])
        assert_identical(actual, expected)
        assert (len(observed.kernels) >= 2, observed.fallbacks) == (True, [])


@pytest.mark.parametrize("target", ["avx512", "avx2", "portable"], indirect=True)
def test_a_zero_point_out_of_range_raises(target):
    x, scale, zero = operands(target)
    zero[-1] = 16
    with pytest.raises(RuntimeError, match="`zero_point` must be between"):
        run_fused(per_channel, x, scale, zero)


@pytest.mark.parametrize("device", ["cuda"], indirect=True)
def test_a_zero_point_out_of_range_is_a_device_assertion(device):
    # The assertion ends the CUDA context, so it gets a process of its own.
    script = """
import torch
fn = lambda *args: torch.fake_quantize_per_channel_affine(*args, 0, 0, 15)
fn = torch.compile(fn, backend="qfuse")
fn(torch.ones(2, 8).cuda(), torch.ones(2).cuda(), torch.tensor([0, 16], dtype=torch.int32).cuda())
torch.cuda.synchronize()
"""
    ran = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True)
    assert ran.returncode != 0
    assert "`zero_point` must be between" in ran.stdout + ran.stderr


def test_f64_runs_in_pytorch(device):
    (fallback,) = qfuse.explain(per_channel, *operands(device, torch.float64)).fallbacks
    assert "doesn't cover these arguments" in fallback.reason


def learnable_per_tensor(x, scale, zero):
    return torch._fake_quantize_learnable_per_tensor_affine(x, scale, zero, -8, 7, 0.37)


def learnable_per_channel(x, scale, zero):
    return torch._fake_quantize_learnable_per_channel_affine(x, scale, zero, 1, -8, 7, 0.37)


def learnable_operands(fn, device, dtype=torch.float32):
    x, scale, zero = operands(device, dtype, shape=(5, 13, 67), axis=1)
    count = 1 if fn is learnable_per_tensor else 13
    return x, scale[1:].repeat(2)[:count].clone(), (zero * 1.3 - 9)[:count].clone()


LEARNABLE = [learnable_per_tensor, learnable_per_channel]


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("fn", LEARNABLE)
def test_learnable(device, fn, dtype):
    check_hard(fn, *learnable_operands(fn, device, dtype))


@pytest.mark.parametrize("dtype", DTYPES[:2])
@pytest.mark.parametrize("fn", LEARNABLE)
def test_a_learnable_gradient_is_fused_with_its_sums(device, fn, dtype):
    x, *rest = learnable_operands(fn, device, dtype)
    if dtype != torch.float32:
        with skipped_if_eager_says("BFloat16"):
            gradients_by(fn, x, *rest)
    for compiled in trained_routes(fn, x, *rest):
        for hard in [x, *(hardened(x, kind) for kind in KINDS)]:
            actual, observed = gradients_by(compiled, hard, *rest)
            assert_identical(actual, gradients_by(fn, hard, *rest)[0])
            assert not observed.fallbacks


@pytest.mark.parametrize("fn", LEARNABLE)
def test_fast_mode_fuses_a_learnable_gradient_whole(device, fn):
    args = learnable_operands(fn, device)
    for compiled in trained_routes(fn, *args, mode="fast"):
        actual, observed = gradients_by(compiled, *args)
        torch.testing.assert_close(actual, gradients_by(fn, *args)[0], rtol=1e-4, atol=1e-3)
        assert (len(observed.kernels) >= 2, observed.fallbacks) == (True, [])


@pytest.mark.parametrize("fn", LEARNABLE)
def test_learnable_with_changing_sizes(device, fn):
    x, *rest = learnable_operands(fn, device)
    compiled = torch.compile(fn, backend="qfuse", dynamic=True, fullgraph=True)
    for part in (x, x[:3, :, :40].clone()):
        actual, observed = gradients_by(compiled, part, *rest)
        assert_identical(actual, gradients_by(fn, part, *rest)[0])
        assert not observed.fallbacks


@pytest.mark.parametrize("axis", [None, 0, 1])
def test_gradients_with_changing_sizes(device, axis):
    def fn(x, scale, zero):
        if axis is None:
            return torch.fake_quantize_per_tensor_affine(x, 0.1, 3, 0, 15)
        return torch.fake_quantize_per_channel_affine(x, scale, zero, axis, 0, 15)

    compiled = torch.compile(fn, backend="qfuse", fullgraph=True)
    for rows in (8, 9, 11):
        x = torch.randn(rows, 16, device=device)
        scale = torch.rand(x.shape[axis or 0], device=device) / 4
        given = [partial(f, scale=scale, zero=(scale * 40).int()) for f in (compiled, fn)]
        actual, observed = gradients_by(given[0], x)
        assert_identical(actual, gradients_by(given[1], x)[0])
        assert observed.kernels and not observed.fallbacks


def observer(per_channel, symmetric):
    low, high = (-128, 127) if symmetric else (0, 127)

    def fn(x, *state):
        op = aten._fused_moving_avg_obs_fq_helper
        return op(x, *state, 0.01, low, high, 0 if per_channel else -1, per_channel, symmetric)

    return fn


def observer_state(x, per_channel):
    """The two flags, the range, the scale and the zero point, before anything is observed."""
    count = len(x) if per_channel else 1
    ends = [torch.full([count] * per_channel, end) for end in (math.inf, -math.inf)]
    # Only the GPU keeps the range in the data's dtype.
    ends = [end.to(x.dtype) if x.is_cuda else end for end in ends]
    flags = [torch.ones(1, dtype=torch.int64) for _ in range(2)]
    state = [*flags, *ends, torch.ones(count), torch.zeros(count, dtype=torch.int32)]
    return [part.to(x.device) for part in state]


@pytest.mark.parametrize(
    ("per_channel", "symmetric", "dtype"),
    [
        (channel, symmetric, torch.float32)
        for channel in (False, True)
        for symmetric in (False, True)
    ]
    + [(False, False, torch.bfloat16), (True, True, torch.float16)],
)
@pytest.mark.usefixtures("fuse_at_any_size")
def test_the_observer_step_by_step(device, per_channel, symmetric, dtype):
    fn, x = observer(per_channel, symmetric), operands(device, dtype, shape=(19, 3, 45))[0]
    if dtype != torch.float32:
        with skipped_if_eager_says("BFloat16|Half"):
            fn(x, *observer_state(x, per_channel))
    steps = [(x, 0, 1), (x * 1e-5, 1, 1), (x + 3, 1, 0), (x * 9, 0, 0), (x.abs(), 1, 1)]
    # The sign of a zero that is a whole row's extreme isn't steady.
    steps += [(hardened(x, kind) + 0.0, 1, 1) for kind in FINITE if kind != "extremes"]
    steps += [] if per_channel else [(hardened(x, kind), 1, 1) for kind in KINDS[-3:]]
    for compiled in routes(fn, x, *observer_state(x, per_channel)):
        state = observer_state(x, per_channel)
        for data, observes, quantizes in steps:
            state[0].fill_(observes), state[1].fill_(quantizes)
            assert fallbacks_of(compiled, fn, data, *state) == []
            fn(data, *state)


@pytest.mark.parametrize("symmetric", [False, True])
def test_the_observer_over_every_magnitude(target, symmetric):
    sizes = torch.logspace(-44, 36, 4001, device=target)[:, None]
    x = (torch.randn(4001, 5, device=target) + torch.randn_like(sizes)) * sizes + 0.0
    fn, state = observer(True, symmetric), observer_state(x, True)
    compiled = torch.compile(fn, backend="qfuse")
    for data in (x, x.flip(0), -x + 0.0):
        assert fallbacks_of(compiled, fn, data, *state) == []
        fn(data, *state)


@pytest.mark.usefixtures("fuse_at_any_size")
def test_the_observer_sizes_an_empty_range(device):
    def fn(*args):
        op = aten._fused_moving_avg_obs_fq_helper_functional
        return op(*args, 0.01, -128, 127, 0, True, True)

    x = operands(device)[0]
    observes, quantizes, _, _, scale, zero = observer_state(x, False)
    check_hard(fn, x, observes, quantizes, x.new_empty(0), x.new_empty(0), scale, zero, kinds=[])


@pytest.mark.parametrize("role", ["activation", "weight"])
@pytest.mark.usefixtures("fuse_at_any_size")
def test_the_default_qat_quantizers(device, role):
    eager = getattr(get_default_qat_qconfig("x86"), role)().to(device)
    module = copy.deepcopy(eager)
    recorded = qfuse.jit(module.forward)
    for step in range(6):
        x = operands(device)[0] * (step + 1)
        actual, observed = gradients_by(recorded, x)
        assert_identical(actual, gradients_by(eager, x)[0])
        assert_identical(module.state_dict(), eager.state_dict())
    assert observed.kernels
    assert {each.op for each in observed.fallbacks} <= {"aten.copy_", "data"}


def test_the_observer_with_changing_sizes(device):
    fn, x = observer(False, False), operands(device)[0]
    compiled = torch.compile(fn, backend="qfuse", dynamic=True, fullgraph=True)
    state = observer_state(x, False)
    for data in (x, x[:9, :50] * 3):
        assert fallbacks_of(compiled, fn, data, *state) == []
    assert_identical(call_fused(compiled, x, *state), fn(x, *observer_state(x, False)))


@pytest.mark.skipif(torch.version.cuda is None, reason="this PyTorch ships no NVRTC")
def test_the_kernels_compile_for_cuda():
    x, scale, zero = operands("cpu")
    backward = aten._fake_quantize_learnable_per_channel_affine_backward
    calls = [
        (observer(False, False), x, *observer_state(x, False)),
        (observer(True, True), x, *observer_state(x, True)),
        (per_channel, x, scale, zero.float()),
        (lambda *args: backward(*args, 0, 0, 15, 0.5), -x, x, scale, zero.float()),
    ]
    for call in calls:
        assert regions_of(*call).compile_for(90)
