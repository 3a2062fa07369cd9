"""Gradients through a recording, where something happens between the two passes or after them."""

import copy
import functools
import types
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from conformance import assert_identical, call_fused
from routes import ROUTES, by_both_routes
from torch import nn
from torch.ao.quantization import FakeQuantize, MovingAverageMinMaxObserver
from torch.autograd import functional

import qfuse

pytestmark = pytest.mark.filterwarnings("error:qfuse")


def straight_through(x):
    steps = (x * 4).clamp(-3, 3)
    return (steps + (steps.round() - steps).detach()) / 4


def dynamic(x):
    scale = x.abs().amax() / 7
    return straight_through(x / scale) * scale


def test_a_hessian_vector_product_through_fake_quantization_is_eagers(device):
    plain = nn.Sequential(
        nn.Linear(8, 8), FakeQuantize(MovingAverageMinMaxObserver), nn.Tanh(), nn.Linear(8, 1)
    ).to(device)
    models = qfuse.accelerate(copy.deepcopy(plain)), plain
    for _ in range(3):
        x, products = torch.randn(4, 8, device=device), []
        for model in models:
            weights = [*model.parameters()]
            grads = torch.autograd.grad(model(x).square().sum(), weights, create_graph=True)
            products.append(torch.autograd.grad(grads, weights, weights))
        assert_identical(*products)
    assert qfuse.explain(models[0], x).kernels


def test_a_hessian_through_a_straight_through_estimator_is_eagers():
    x, jitted = torch.randn(6), qfuse.jit(straight_through)
    assert_identical(
        *(functional.hessian(lambda x: f(x).sin().prod(), x) for f in (jitted, straight_through))  # noqa: B023
    )


def by_backward(f, x):
    (slope,) = torch.autograd.grad(f(x), x, create_graph=True)
    (slope * x).sum().backward()
    return x.grad


def by_grad(f, x):
    (slope,) = torch.autograd.grad(f(x), x, create_graph=True)
    return torch.autograd.grad(slope.sum() + x.sum(), x, allow_unused=True)


SECOND_DERIVATIVES = [
    by_backward,
    by_grad,
    functional.hessian,
    lambda f, x: functional.hvp(f, x, x),
    lambda f, x: functional.vhp(f, x, x),
]


@by_both_routes
@pytest.mark.parametrize("take", SECOND_DERIVATIVES)
@pytest.mark.parametrize("fn", [dynamic, lambda x: (x * 2 + 1).pow(3)])
def test_any_other_second_derivative_raises(fn, take, route):
    fused, x = ROUTES[route](fn), torch.randn(6)
    with pytest.raises(RuntimeError, match="qfuse has no second derivative"):
        take(lambda x: fused(x).sum(), x.clone().requires_grad_())
    if route == "jit":
        with pytest.warns(UserWarning, match="its second derivative is taken"):
            both = [take(lambda x: f(x).sum(), x.clone().requires_grad_()) for f in (fused, fn)]  # noqa: B023
        assert_identical(*both)


@pytest.mark.parametrize("fn", [straight_through, dynamic, lambda x: (x * x + 1).log() * x.exp()])
def test_an_input_whose_data_changes_before_the_backward_pass(fn):
    grads = []
    for call in (qfuse.jit(fn), fn):
        w = torch.linspace(-2, 3, 4096).requires_grad_()
        for _ in range(2):
            y = call(w)
            w.data.mul_(0.7)
            grads.append(torch.autograd.grad(y.sum(), w))
    assert_identical(grads[:2], grads[2:])


def test_a_buffer_that_a_second_call_writes_before_the_backward_pass():
    def fn(x, scale):
        scale.data.add_(x.detach().abs().amax())
        return x / scale

    grads = []
    for call in (qfuse.jit(fn), fn):
        x, scale = torch.linspace(-2, 3, 64).requires_grad_(), torch.ones(())
        grads.append(torch.autograd.grad((call(x, scale) + call(x * 2, scale)).sum(), x))
    assert_identical(*grads)


class Scaled(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x, gain, settings):
        ctx.gain, ctx.settings = gain, settings
        return x.round()

    @staticmethod
    def backward(ctx, grad):
        if ctx.settings.log is not None:
            ctx.settings.log.append(len(grad))
        return grad * ctx.gain * ctx.settings.clip, None, None


def scaled(x, gain, settings):
    return Scaled.apply(x * 4, gain, settings)


def test_what_a_custom_backward_finds_in_its_ctx_is_read_then():
    jitted, x = qfuse.jit(scaled), torch.ones(3, requires_grad=True)
    for clip in (1, 1, 2):
        gain, settings = torch.ones(()), types.SimpleNamespace(clip=clip, log=None)
        y = call_fused(jitted, x, gain, settings)
        gain.add_(2)
        assert torch.autograd.grad(y.sum(), x)[0].tolist() == [12 * clip] * 3
    y, settings.clip = jitted(x, gain, settings), 5
    with pytest.raises(RuntimeError, match="`clip` changes between its forward pass and its"):
        y.sum().backward()
    with pytest.warns(UserWarning, match="`clip` changes"):
        y, settings.clip = jitted(x, gain, settings), 7
    assert torch.autograd.grad(y.sum(), x)[0].tolist() == [84] * 3


def test_the_effect_of_a_custom_backward_happens_just_when_it_runs():
    jitted, settings = qfuse.jit(scaled), types.SimpleNamespace(clip=1, log=[])
    with pytest.warns(UserWarning, match="in its backward pass it changes Python's state"):
        for calls in range(3):
            y = jitted(torch.ones(3, requires_grad=True), torch.ones(()), settings)
            assert len(settings.log) == calls
            y.sum().backward()


def test_hooks_that_change_saved_tensors_change_eagers():
    x, jitted = torch.randn(64, requires_grad=True), qfuse.jit(dynamic)
    jitted(x)
    lossy = torch.autograd.graph.saved_tensors_hooks(lambda x: x.round(), lambda x: x)
    with lossy, pytest.warns(UserWarning, match="hooks on saved tensors"):
        results = jitted(x), dynamic(x)
    assert_identical(*(torch.autograd.grad(y.sum(), x) for y in results))
    with torch.autograd.graph.save_on_cpu():
        call_fused(jitted, x)


def test_a_write_to_one_result_reaches_the_gradient_of_its_view():
    def fn(x):
        y = x * 2
        return y, y.view(-1)

    grads, x = [], torch.ones(2, 2, requires_grad=True)
    for call in (functools.partial(call_fused, qfuse.jit(fn)), fn):
        y, flat = call(x)
        y.mul_(3)
        grads.append(torch.autograd.grad(flat.sum(), x))
    assert_identical(*grads)


def test_a_weight_under_autocast_is_fused_without_the_cache():
    layer, x = nn.Sequential(nn.Linear(8, 8), nn.ReLU()), torch.randn(4, 8)
    with torch.autocast("cpu", cache_enabled=False):
        assert_identical(call_fused(qfuse.jit(layer), x), layer(x))
    with torch.autocast("cpu"), pytest.warns(UserWarning, match="cache_enabled=False"):
        assert_identical(qfuse.jit(layer)(x), layer(x))


def by_retaining(y, scale, x):
    scale.retain_grad()
    y.sum().backward()
    return scale.grad, x.grad


def by_a_hook(y, scale, x):
    scale.register_hook(lambda grad: grad / 2)
    return torch.autograd.grad(y.sum() + scale.sum(), x)


@pytest.mark.parametrize(
    "take",
    [by_retaining, by_a_hook, lambda y, scale, x: torch.autograd.grad(y.sum(), [scale, x])],
)
def test_a_result_that_another_is_computed_from(take):
    def fn(x):
        shifted = x + 0.1
        scale = shifted.abs().amax(-1, keepdim=True) / 7
        return straight_through(shifted / scale) * scale + shifted, scale

    grads, jitted = [], qfuse.jit(fn)
    for call in (jitted, functools.partial(call_fused, jitted), fn):
        x = torch.linspace(-2, 3, 64).view(4, 16).requires_grad_()
        grads.append(take(*call(x), x))
    assert_identical(grads[:2], grads[2:] * 2)


def test_independent_results_have_a_backward_pass_each():
    a, b = (torch.ones(2, requires_grad=True) for _ in range(2))
    hooked = []
    b.register_hook(hooked.append)
    first, second = call_fused(qfuse.jit(lambda a, b: (a * a + 1, b * b * b)), a, b)
    first.sum().backward()
    assert b.grad is None and not hooked
    second.sum().backward()
    assert (a.grad.tolist(), b.grad.tolist()) == ([2, 2], [3, 3])


def test_a_backward_pass_under_autocast():
    def fn(x, w):
        return (x * 1.1) @ w

    args, grads = [torch.randn(8, 8, requires_grad=True) for _ in range(2)], []
    for y in (call_fused(qfuse.jit(fn), *args), fn(*args)):
        with torch.autocast("cpu"):
            grads.append(torch.autograd.grad(y, args, args[0].detach()))
    assert_identical(*grads)


def test_a_function_class_that_the_call_defines():
    def fn(x, gain):
        class Round(torch.autograd.Function):
            forward = staticmethod(lambda _ctx, x: x.round())
            backward = staticmethod(lambda _ctx, grad: grad * gain)

        return Round.apply(x) * 2

    jitted, x = qfuse.jit(fn), torch.ones(2, requires_grad=True)
    for gain in (3, 3, 5):
        assert (
            torch.autograd.grad(call_fused(jitted, x, gain).sum(), x)[0].tolist() == [2 * gain] * 2
        )


def test_an_input_whose_graph_another_thread_has_made():
    def fused_on_a_new_thread(x):
        with ThreadPoolExecutor(1) as pool:
            return pool.submit(call_fused, qfuse.jit(dynamic), x).result()

    x = torch.randn(8, requires_grad=True)
    assert_identical(
        *(torch.autograd.grad(f(x.exp()).sum(), x) for f in (fused_on_a_new_thread, dynamic))
    )


@pytest.mark.filterwarnings("ignore:qfuse.jit runs")
def test_a_first_call_inside_a_backward_pass_that_builds_a_graph():
    def penalty(slope_of):
        class Cube(torch.autograd.Function):
            @staticmethod
            def forward(ctx, x):
                ctx.save_for_backward(x)
                return x * x * x

            @staticmethod
            def backward(ctx, grad):
                return slope_of(grad, *ctx.saved_tensors)

        x = torch.arange(4.0, requires_grad=True)
        (slope,) = torch.autograd.grad(Cube.apply(x).sum(), x, create_graph=True)
        return torch.autograd.grad(slope.sum() + x.sum(), x)

    def slope_of(grad, x):
        return grad * 3 * x * x

    assert_identical(penalty(qfuse.jit(slope_of)), penalty(slope_of))
