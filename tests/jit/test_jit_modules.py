"""A jitted or accelerated module acts as the module does."""

import copy
import inspect
import pickle

import pytest
import torch
from conformance import assert_identical, call_fused
from torch import nn
from torch.nn.utils import parametrize

import qfuse

pytestmark = pytest.mark.filterwarnings("error:qfuse")
by_both_ways = pytest.mark.parametrize("way", [qfuse.jit, qfuse.accelerate])


class Quantizer(nn.Module):
    def __init__(self):
        super().__init__()
        self.levels = 7
        self.register_buffer("scale", torch.tensor(0.3))

    def forward(self, x):
        return (x / self.scale).round().clamp(-self.levels, self.levels) * self.scale

    def describe(self):
        return self.levels


def network():
    return nn.Sequential(nn.Linear(8, 8), Quantizer())


def test_it_has_the_modules_class_children_and_methods():
    plain = network()
    twin = qfuse.jit(plain)
    assert isinstance(twin, nn.Sequential) and repr(twin) == repr(plain)
    assert (len(twin), twin[1], [*twin], len(twin[:1])) == (2, plain[1], [*plain], 1)
    assert [*twin.named_parameters()] == [*plain.named_parameters()]
    assert not twin.eval().training and not plain.training
    twin.append(nn.ReLU())
    x = torch.randn(4, 8)
    assert_identical([call_fused(twin, x), call_fused(twin.forward, x)], [plain(x)] * 2)
    assert qfuse.jit(Quantizer()).describe() == 7
    assert [*inspect.signature(qfuse.jit(Quantizer()).forward).parameters] == ["x"]


@by_both_ways
@pytest.mark.parametrize(
    "duplicate",
    [
        copy.copy,
        copy.deepcopy,
        lambda module: pickle.loads(pickle.dumps(module)),
        lambda module: module._replicate_for_data_parallel(),
    ],
)
def test_a_copy_is_fused_and_runs_on_its_own_state(way, duplicate):
    module, x, expected = way(Quantizer()), torch.randn(64), Quantizer()
    before = module(x)
    other = duplicate(duplicate(module))
    other.levels = expected.levels = 1
    assert_identical([call_fused(other, x), module(x)], [expected(x), before])


@by_both_ways
@pytest.mark.parametrize("device", ["cuda"], indirect=True)
def test_data_parallel(way, device):
    plain = network().to(device)
    model, x = way(copy.deepcopy(plain)), torch.randn(8, 8, device=device)
    for _ in range(3):
        results = []
        for each in (model, plain):
            replicas = nn.parallel.replicate(each, [0, 0])
            replicas[1][1].scale = replicas[1][1].scale * 2
            y = torch.cat(nn.parallel.parallel_apply(replicas, x.chunk(2)))
            results.append([y, torch.autograd.grad(y.sum(), each[0].bias)])
        assert_identical(*results)


def test_a_parametrization_gives_both_a_new_class():
    plain, x = nn.Linear(8, 8), torch.randn(4, 8)
    twin = qfuse.jit(plain)
    before = twin(x)
    parametrize.register_parametrization(twin, "weight", Quantizer())
    assert_identical(call_fused(twin, x), nn.functional.linear(x, twin.weight, twin.bias))
    parametrize.remove_parametrizations(twin, "weight", leave_parametrized=False)
    assert_identical(twin(x), before)


def test_pytorchs_tracers_see_through_it():
    model, x = nn.Sequential(qfuse.jit(network())), torch.randn(4, 8)
    for traced in (
        torch.fx.symbolic_trace(model),
        torch.compile(model, backend="qfuse", fullgraph=True),
        torch.export.export(model, (x,)).module(),
    ):
        assert_identical(traced(x), model(x))
    replaced = torch.func.functional_call(model, {"0.1.scale": torch.tensor(5.0)}, x)
    assert not replaced.any()


def test_a_hook_for_every_module_is_obeyed():
    twin, x = qfuse.jit(Quantizer()), torch.randn(64)
    before = twin(x)
    with nn.modules.module.register_module_forward_hook(lambda _module, _x, y: -y):
        assert_identical(twin(x), -before)


@qfuse.jit
def decorated(x):
    """Doubles."""
    return x * 2


def test_a_decorated_function_keeps_its_name_and_is_pickled_by_it():
    assert (decorated.__name__, decorated.__doc__) == ("decorated", "Doubles.")
    assert [*inspect.signature(decorated).parameters] == ["x"]
    assert pickle.loads(pickle.dumps(decorated)) is decorated is copy.deepcopy(decorated)


def test_each_jitted_function_has_dynamos_recompilations_to_itself():
    for n in range(12):
        jitted = qfuse.jit(eval(f"lambda x: x * {n} + 1"))
        compiled = torch.compile(jitted, backend="qfuse", fullgraph=True)
        assert call_fused(compiled, torch.ones(3)).tolist() == [n + 1] * 3


def test_a_table_of_modules_or_of_classes_finds_it():
    twin, seen = qfuse.jit(Quantizer()), []
    names = {module: name for name, module in nn.Sequential(twin).named_modules()}
    twin.register_forward_hook(lambda module, _x, _y: seen.append(names[module]))
    twin(torch.ones(1))
    assert seen == ["0"] and type(twin) in {Quantizer}
    assert type(type(twin)()) is Quantizer


def test_a_forward_that_is_wrapped_runs_once():
    twin, x = qfuse.jit(Quantizer()), torch.randn(4)
    before, inner = twin(x), twin.forward
    twin.forward = lambda x: inner(x) + 1
    assert_identical([twin(x), twin.forward(x)], [before + 1] * 2)


def test_a_dict_that_is_copied_by_hand():
    module, x = qfuse.accelerate(Quantizer()), torch.randn(64) * 9
    other = object.__new__(Quantizer)
    vars(other).update(vars(module), levels=1)
    assert call_fused(other, x).max() < 1 < module(x).max()


def test_a_lazy_module():
    twin, x = qfuse.jit(nn.LazyLinear(3)), torch.randn(2, 5)
    with pytest.warns(UserWarning, match="eagerly"):
        y = twin(x)
    assert_identical(y, nn.functional.linear(x, twin.weight, twin.bias))
