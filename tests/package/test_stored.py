"""Files that earlier releases saved. Each is a dict of a `model`, an `input` and its `output`."""

import io
import pickle
import pickletools
from pathlib import Path

import pytest
import torch
from conformance import assert_identical
from torch import nn
from torch.ao import quantization as ao

import qfuse
from qfuse._jit import cache_of

STORED = Path(__file__).parents[1] / "stored"


def load(name):
    return torch.load(STORED / f"{name}.pt", weights_only=False)


def check(model, stored):
    """The file was made on another machine, whose matrix products may round otherwise."""
    torch.testing.assert_close(model(stored["input"]), stored["output"])


def saved_again(model):
    torch.save(model, buffer := io.BytesIO())
    return torch.load(io.BytesIO(buffer.getvalue()), weights_only=False)


@pytest.mark.parametrize("name", ["accelerated_model", "jitted_module", "jitted_method"])
def test_a_pickle_of_version_1(name):
    stored = load(name)
    for model in (saved_again(stored["model"]), stored["model"]):
        check(model, stored)
        assert qfuse.explain(model, stored["input"]).graphs == 1


def test_a_jitted_module_of_version_1_is_one_of_today():
    model = load("jitted_module")["model"]
    assert cache_of(model) and isinstance(model, nn.Sequential)
    assert [*model.state_dict()] == ["0.weight", "0.bias"]


@pytest.mark.parametrize("strict", [True, False])
def test_a_state_dict_of_version_1(strict):
    stored, model = load("jitted_state_dict"), qfuse.jit(nn.Sequential(nn.Linear(8, 8)))
    assert not any(model.load_state_dict(stored["model"], strict=strict))
    check(model, stored)
    assert [*model.state_dict()] == ["0.weight", "0.bias"]


def test_one_of_a_model_with_a_jitted_part_keeps_what_depends_on_its_metadata():
    stored, quantizer = load("nested_state_dict"), ao.FakeQuantize(ao.MovingAverageMinMaxObserver)
    part = qfuse.jit(nn.Sequential(nn.Linear(8, 8), nn.BatchNorm1d(8), quantizer))
    model = nn.Sequential(nn.Linear(8, 8), part).eval()
    model.load_state_dict(stored["model"])
    assert quantizer.activation_post_process.eps == 0.5
    check(model, stored)


def test_a_failed_load_of_version_1_leaves_the_module_whole():
    module = torch.nn.Sequential(torch.nn.Linear(2, 2))
    module[0].register_load_state_dict_pre_hook(lambda *_: 1 / 0)
    jitted = qfuse.jit(module)
    with pytest.raises(ZeroDivisionError):
        jitted.load_state_dict(module.state_dict(prefix="module."))
    assert [*jitted.state_dict()] == ["0.weight", "0.bias"]


def test_a_child_that_is_called_module_keeps_its_keys():
    def make():
        return nn.ModuleDict({"module": nn.Linear(2, 2)})

    state = make().state_dict()
    for given in (state, {f"module.{key}": x for key, x in state.items()}):
        model = qfuse.jit(make())
        model.load_state_dict(given)
        assert_identical(dict(model.state_dict()), dict(state))


def test_a_new_pickle_names_one_module_of_qfuses():
    own = ao.FakeQuantize()
    own.forward = own.forward
    models = [qfuse.jit(nn.ReLU()), qfuse.jit(nn.ReLU().forward), qfuse.jit(check)]
    models += [qfuse.accelerate(ao.FakeQuantize()), qfuse.accelerate(own)]
    texts = {text for _, text, _ in pickletools.genops(pickle.dumps(models)) if type(text) is str}
    assert {text for text in texts if "qfuse" in text} == {"qfuse._pickled"}
