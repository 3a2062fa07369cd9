"""Kernels draw eager's random numbers, and leave the generator as eager does."""

import importlib.util
import sys

import pytest
import torch
from conformance import assert_identical, call_fused
from routes import ROUTES, by_both_routes, observed
from torch import Tensor
from torch.utils.checkpoint import checkpoint

import qfuse
from qfuse._runtime.observer import Observer

pytestmark = pytest.mark.usefixtures("fuse_at_any_size")
on_a_gpu = pytest.mark.parametrize("device", ["cuda"], indirect=True)


@pytest.fixture
def gpu(device):
    if device != "cuda":
        pytest.skip("the simulator has no GPU's generator")
    return device


DRAWS = {
    "rand": lambda x: x + torch.rand(x.shape, device=x.device),
    "rand_like": lambda x: (x + torch.rand_like(x)).floor(),
    "transposed": lambda x: x.t() + torch.rand_like(x.t()),
    "bf16": lambda x: x * torch.rand_like(x, dtype=torch.bfloat16),
    "f64": lambda x: x * torch.rand_like(x, dtype=torch.float64),
    "uniform_": lambda x: x + torch.empty_like(x).uniform_(-0.3, 0.7),
    "f16 uniform_": lambda x: x + torch.empty_like(x, dtype=torch.float16).uniform_(-3, 0.1),
    "randn": lambda x: x + torch.randn(x.shape, device=x.device),
    "randn_like": lambda x: x + torch.randn_like(x, dtype=torch.bfloat16),
    "normal_": lambda x: x + torch.empty_like(x).normal_(0.3, 1.7),
    "randint": lambda x: x + torch.randint(-7, 1000, x.shape, device=x.device),
    "wide randint": lambda x: x.long() ^ torch.randint(5, 10**12, x.shape, device=x.device),
    "randint_like": lambda x: x + torch.randint_like(x, 16),
    "random_": lambda x: x + torch.empty_like(x, dtype=torch.int16).random_(-5, 5),
    "bernoulli": lambda x: x.floor() + torch.bernoulli(x - x.floor()),
    "bernoulli_": lambda x: x * torch.empty_like(x).bernoulli_(0.3),
    "several": lambda x: torch.rand_like(x) * torch.randn_like(x[0]) - torch.rand_like(x),
    "unused": lambda x: (torch.rand_like(x), x + torch.rand_like(x))[1],
    "by rows": lambda x: (x / x.amax(1, keepdim=True) + torch.rand_like(x)).floor(),
    "in place": lambda x: x.add_(torch.rand_like(x)),
}


@on_a_gpu
@by_both_routes
@pytest.mark.parametrize("shape", [(7, 33), (1031, 1024)])
@pytest.mark.parametrize("name", DRAWS)
def test_a_draw_fuses(gpu, route, name, shape):
    if (route, name) == ("compile", "random_"):
        pytest.skip("Dynamo breaks its graph there")
    report = observed(route, DRAWS[name], torch.randn(shape, device=gpu))
    assert not report.fallbacks
    assert len(report.kernels) == 1 or name == "unused"


@on_a_gpu
@pytest.mark.parametrize("shape", [(300, 8192), (3001, 1001), (40000, 64), (99, 14336)])
def test_threads_share_blocks_of_words_whatever_the_rows(gpu, shape):
    assert not observed("jit", DRAWS["by rows"], torch.randn(shape, device=gpu)).fallbacks


@by_both_routes
def test_draws_keep_their_order_around_those_of_pytorch(device, route):
    def fn(x):
        first = torch.rand_like(x)
        second = torch.empty_like(x).exponential_()
        third = torch.rand_like(x)
        return (third * 2) @ x.t(), first + second + x

    observed(route, fn, torch.randn(64, 96, device=device))


@on_a_gpu
def test_a_draw_that_waits_for_a_product_does_not_repeat_it(gpu):
    def fn(x):
        doubled = x * 2
        product = (doubled + 1) @ x.t()
        return product + torch.rand_like(product), doubled + torch.rand_like(doubled)

    x, jitted = torch.randn(64, 96, device=gpu), qfuse.jit(fn)
    assert [each.op for each in observed("jit", fn, x).fallbacks] == ["aten.mm"]
    jitted(x)
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU]) as profile:
        call_fused(jitted, x)
    assert [event.name for event in profile.events()].count("aten::mm") == 1


@by_both_routes
@pytest.mark.parametrize("view", [lambda x: x.t(), lambda x: x[:, ::2], lambda x: x[:1, :40]])
@pytest.mark.parametrize("draw", [Tensor.bernoulli_, Tensor.normal_, Tensor.uniform_])
def test_a_draw_goes_by_the_layout_of_what_it_fills(device, route, view, draw):
    def fn(x):
        draw(view(x), 0.3)
        return torch.rand_like(view(x) * 2)

    observed(route, fn, torch.randn(64, 96, device=device))


@on_a_gpu
def test_each_generator_moves_as_in_eager(gpu):
    def fn(x, own):
        noise = torch.rand(x.shape, device=x.device, generator=own)
        return x + noise * torch.rand_like(x) + torch.empty_like(x).normal_(generator=own)

    x, own, jitted = torch.randn(300, 1000, device=gpu), torch.Generator(gpu), qfuse.jit(fn)
    jitted(x, own)
    outcomes = []
    for run in (lambda *args: call_fused(jitted, *args), fn):
        own.manual_seed(5), torch.manual_seed(6)
        results = run(x, own), run(x, own)
        outcomes.append((results, own.get_state(), torch.cuda.get_rng_state()))
    assert_identical(*outcomes)
    assert not qfuse.explain(jitted, x, own).fallbacks


@by_both_routes
@pytest.mark.parametrize("reentrant", [False, True])
def test_a_checkpoint_draws_the_same_again(device, route, reentrant):
    def fn(x):
        return (x * torch.rand_like(x)).square()

    x, outcomes = torch.randn(64, 96, device=device, requires_grad=True), []
    compiled = ROUTES[route](fn)
    for run in (compiled, compiled, fn):
        torch.manual_seed(1)
        x.grad, result = None, checkpoint(run, x, use_reentrant=reentrant)
        result.sum().backward()
        outcomes.append((result, x.grad, torch.rand(4, device=device)))
    assert_identical(outcomes[:2], [outcomes[2]] * 2)


@on_a_gpu
@pytest.mark.parametrize("route", [*ROUTES, "own generator"])
def test_each_replay_of_a_cuda_graph_draws_anew(gpu, route):
    own = torch.Generator(gpu) if route == "own generator" else None

    def fn(x):
        noise = torch.rand(x.shape, device=x.device, **({"generator": own} if own else {}))
        return (x + noise).floor() * torch.randn_like(x)

    x, outcomes = torch.randn(1031, 1024, device=gpu), []
    compiled = ROUTES.get(route, qfuse.jit)(fn)
    compiled(x), compiled(x)
    graph = torch.cuda.CUDAGraph()
    if own:
        graph.register_generator_state(own)
    with Observer() as observer, torch.cuda.graph(graph):
        result = call_fused(compiled, x)
    assert not observer.fallbacks
    for run in (lambda: (graph.replay(), result.clone())[1], lambda: fn(x)):
        torch.manual_seed(3), own and own.manual_seed(4)
        outcomes.append([run(), run(), torch.rand(4, device=gpu)])
    assert_identical(*outcomes)


@on_a_gpu
def test_reduce_overhead_draws_as_eager_does(gpu):
    fn, x = DRAWS["by rows"], torch.randn(300, 1024, device=gpu)
    outcomes = []
    for run in (torch.compile(fn, backend="qfuse", mode="reduce-overhead"), fn):
        torch.manual_seed(3)
        outcomes.append([run(x) for _ in range(4)])
    assert_identical(*outcomes)


@by_both_routes
def test_a_cpus_draw_needs_no_stored_model(route):
    def fn(x):
        steps = x.float() * 3
        return (steps + torch.rand_like(steps)).floor().char()

    report = observed(route, fn, torch.randn(64, 96).bfloat16())
    assert (len(report.kernels), [each.op for each in report.fallbacks]) == (1, ["aten.rand_like"])


def keyed():
    if not importlib.util.find_spec("torch.func._random"):
        pytest.skip("this PyTorch has no stateless random numbers")
    return importlib.import_module("torch.func._random")


KEYED = {
    "uniform": lambda r, key, shape: r.uniform(key, shape),
    "interval": lambda r, key, shape: r.uniform(key, shape, low=-0.3, high=1.7),
    "bf16": lambda r, key, shape: r.uniform(key, shape, low=-1.0, high=0.3, dtype=torch.bfloat16),
    "f64": lambda r, key, shape: r.uniform(key, shape, dtype=torch.float64),
    "normal": lambda r, key, shape: r.normal(key, shape, mean=0.5, std=3.0),
    "randint": lambda r, key, shape: r.randint(key, shape, low=-3, high=1000, dtype=torch.int32),
    "bytes": lambda r, key, shape: r.randint(key, shape, dtype=torch.uint8),
    "int64": lambda r, key, shape: r.randint(key, shape, low=3, high=10**12, dtype=torch.int64),
    "fold_in": lambda r, key, shape: r.uniform(r.fold_in(key, 2**40 + 1), shape),
    "split": lambda r, key, shape: r.uniform(r.split(key, 3)[1], shape),
    "a key a row": lambda r, key, shape: r.uniform(r.split(key, shape[0])[:, None], shape),
}


@by_both_routes
@pytest.mark.parametrize("shape", [(7, 33), (67, 128)])
@pytest.mark.parametrize("name", KEYED)
def test_stateless_numbers_fuse(target, route, name, shape):
    random = keyed()
    if "simulator" in sys.modules and name == "normal":
        pytest.skip("the simulator has no CPU's logarithm")
    key, x = random.key(2**63 + 5, device=target), torch.randn(shape, device=target)
    try:
        KEYED[name](random, key, shape)
    except (AttributeError, NotImplementedError):
        pytest.skip("this PyTorch lacks that draw on this device")
    report = observed(route, lambda x, key: x + KEYED[name](random, key, shape), x, key)
    assert (len(report.kernels), report.fallbacks) == (1, [])


def test_a_new_key_is_returned_as_one(device):
    random = keyed()
    key = random.key(7, device=device)
    fn = qfuse.jit(lambda key: random.split(random.fold_in(key, 3), 4))
    fn(key)
    assert call_fused(fn, key).tolist() == fn.__wrapped__(key).tolist()
