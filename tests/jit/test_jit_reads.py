"""Ways to read Python's state that no instruction names. Each is changed after a recording."""

import dataclasses
import logging
import sys
import types
import warnings

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from torch.utils import _pytree

import qfuse


class Registry(type):
    def __contains__(cls, name):
        return name in cls.names

    __instancecheck__ = __contains__


class Formats(metaclass=Registry):
    names = frozenset()


def made(base=object, **attributes):
    return type("Made", (base,), attributes)


def holding(**attributes):
    holder = made()()
    vars(holder).update(attributes)
    return holder


def which_function(patch):
    layer = holding(act=F.silu)
    return lambda: layer.act is F.relu, lambda: patch.setattr(layer, "act", F.relu)


def in_a_class(patch):
    return lambda: "fp8" in Formats, lambda: patch.setattr(Formats, "names", {"fp8"})


def instance_of_a_class(patch):
    return lambda: isinstance("fp8", Formats), lambda: patch.setattr(Formats, "names", {"fp8"})


def stored_getter(patch):
    config, get = holding(bits=4), object.__getattribute__
    return lambda: get(config, "bits"), lambda: patch.setattr(config, "bits", 8)


def computed_format(patch):
    config, name = holding(bits=4), "bits"
    return lambda: int(("{0." + name + "}").format(config)), lambda: patch.setattr(config, name, 8)


def keys_of_a_mapping(patch):
    table = made(__getitem__=lambda _, key: 1)()
    table.keys = lambda: "a"
    return lambda: len(dict(table)), lambda: patch.setattr(table, "keys", lambda: "ab")


def class_pattern(patch):
    kind = made(__match_args__=("a",), a=2, b=5)

    def read():
        match kind():
            case kind(first):
                return first

    return read, lambda: patch.setattr(kind, "__match_args__", ("b",))


def bases(patch):
    kind = made(made(bits=4))
    return lambda: kind().bits, lambda: setattr(kind, "__bases__", (made(bits=8),))


def name_of_a_class(patch):
    kind = made()
    return lambda: len(kind.__name__), lambda: setattr(kind, "__name__", "Renamed")


def special_name_in_a_module(patch):
    module = types.ModuleType("config")
    module.__bits__ = 4
    return lambda: module.__bits__, lambda: patch.setattr(module, "__bits__", 8)


def names_in_a_module(patch):
    module = types.ModuleType("config")
    return lambda: len(dir(module)), lambda: vars(module).update(bits=8)


def attribute_of_a_logger(patch):
    adapter = logging.LoggerAdapter(logging.getLogger(__name__), {"step": 1})
    return lambda: adapter.extra["step"], lambda: adapter.extra.update(step=2)


def numpys_settings(patch):
    return lambda: np.getbufsize(), lambda: np.setbufsize(2 * np.getbufsize())


def registered_trees(patch):
    box = dataclasses.make_dataclass("Box", ["items"])([1, 2, 3])

    def register():
        _pytree.register_pytree_node(type(box), lambda x: (x.items, None), lambda x, _: x)

    return lambda: len(_pytree.tree_leaves(box)), register


def warning_filters(patch):
    def read():
        try:
            return warnings.warn("it is old", FutureWarning, stacklevel=1) is None
        except FutureWarning:
            return False

    return read, lambda: warnings.simplefilter("error", FutureWarning)


READS = [
    *(which_function, in_a_class, instance_of_a_class, stored_getter, computed_format),
    *(keys_of_a_mapping, class_pattern, bases, name_of_a_class, special_name_in_a_module),
    *(names_in_a_module, attribute_of_a_logger, numpys_settings, registered_trees, warning_filters),
]


@pytest.mark.parametrize("case", READS)
def test_a_change_is_seen(case, monkeypatch):
    read, change = case(monkeypatch)
    jitted, x = qfuse.jit(lambda x: x * read() + 1), torch.ones(4)
    with warnings.catch_warnings(action="ignore"), np.errstate():
        before = [jitted(x), jitted(x)]
        change()
        assert torch.equal(jitted(x), x * read() + 1)
        assert not torch.equal(before[1], x * read() + 1)


def test_the_callers_exception_is_seen():
    jitted, x = qfuse.jit(lambda x: x * (sys.exc_info()[0] is None) + 1), torch.ones(1)
    assert [jitted(x).item(), jitted(x).item()] == [2, 2]
    try:
        raise KeyError
    except KeyError:
        assert jitted(x).item() == 1


@pytest.mark.parametrize(
    "write", [lambda x: F.relu(input=x, inplace=True), lambda x: torch.relu_(input=x)]
)
def test_a_compiled_write_whose_target_is_a_keyword(write):
    def fn(x):
        write(x.unfold(0, 2, 3))
        return x + 1

    ours, eagers = torch.arange(-4.0, 5.0), torch.arange(-4.0, 5.0)
    assert torch.equal(torch.compile(fn, backend="qfuse")(ours), fn(eagers))
    assert torch.equal(ours, eagers)


def test_explain_sees_the_kernels_of_a_compiled_graph_that_is_recorded():
    compiled = torch.compile(lambda x: x.t().relu_() * 2 + 1, backend="qfuse")
    report = qfuse.explain(compiled, torch.randn(3, 4))
    assert report.kernels and not any("Dynamo" in each.reason for each in report.fallbacks)


@pytest.mark.filterwarnings("ignore:qfuse")
def test_an_accelerated_forward_writes_its_own_globals():
    names = {"calls": 0, "forward_quantize": lambda x: x * 2}
    exec("def forward(self, x):\n global calls\n calls += 1\n return forward_quantize(x)", names)
    layer = type("MyQuantizer", (torch.nn.Module,), {})()
    layer.forward = types.MethodType(names["forward"], layer)
    model = qfuse.accelerate(torch.nn.Sequential(layer))
    assert [model(torch.ones(())).item() for _ in range(3)] == [2] * 3
    assert names["calls"] == 3
