"""The forms that graphs take in reports and repositories, and the shapes that their ops require."""

import json

import pytest
import torch
from command import LOGS, log_of
from conformance import assert_identical

from qfuse import _native
from qfuse._base.errors import CantRun
from qfuse._tools.logs.inputs import make_inputs
from qfuse._tools.logs.overrides import Overrides
from qfuse._tools.logs.prepare import prepare

F32, BF16 = torch.float32, torch.bfloat16


def form(name):
    return (LOGS.parent / "forms" / name).read_text()


def replayed(text):
    """Its first graph, its inputs and its results."""
    replay = prepare(json.loads(_native.read_log_text(text)[0]), Overrides("cpu"))
    inputs = make_inputs(replay.inputs)
    return replay, inputs, replay.module(*inputs)


def types(inputs):
    return [(x.dtype, [*x.shape]) for x in inputs]


STATED = {
    "minifier_mod_before_load_args.txt": [(BF16, [5, 67])],
    "runnable_2023_args.txt": [(BF16, [5, 67]), (F32, [5, 1])],
    "torchscript_in_python_string.txt": [(F32, [5, 67])],
    "prefix_trimmed_to_file_name.log": [(F32, [5, 67])],
    "graph_in_comments.txt": [(F32, [5, 67])],
    "unused_is_cpu.txt": [(F32, [5, 67])],
    "submodule_that_the_log_holds.txt": [(BF16, [5, 67])],
}


@pytest.mark.parametrize("name", STATED)
def test_stated_types_are_kept(name):
    replay, inputs, _ = replayed(form(name))
    assert types(inputs) == STATED[name]
    assert not any("the log has no" in note for note in replay.assumed)


MODULE = """class Repro(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.register_buffer('step', torch.randn([67], dtype=torch.float16).cuda())

    def forward(self, x):
        step = self.step
        div = torch.ops.aten.div.Tensor(x, step);  x = step = None
        return [div]
"""
DESCRIBED = "(5, 67), (67, 1), torch.bfloat16, 'cpu'"
LOADED = "def load_args(reader):\n    buf0 = reader.storage(None, 670)\n"
LOADED += "    reader.tensor(buf0, (5, 67), dtype=torch.bfloat16)\n"


@pytest.mark.parametrize(
    "text",
    [
        f"args = [({DESCRIBED}, True)]\nargs = [rand_strided(*x) for x in args]\n{MODULE}",
        f"{MODULE}args = []\nargs.append(rand_strided({DESCRIBED}))  # shape\n",
        f"{MODULE}args = [\n    ({DESCRIBED}),\n]\nmod = Repro()\n",
        LOADED + MODULE,
        f"{MODULE}args = [torch.randn(5, 67, dtype=torch.bfloat16)]\n",
        f"{MODULE}args = [rand_strided(torch.Size([5, 67]), (67, 1), dtype=torch.bfloat16)]\n",
    ],
    ids=["before", "appended", "formatted", "loaded_before", "drawn", "by_keywords"],
)
def test_a_script_states_its_types_anywhere(text):
    assert types(replayed(text)[1]) == [(BF16, [5, 67]), (torch.float16, [67])]


def test_submodules_run_in_place_of_their_calls():
    text = """class GraphModule(torch.nn.Module):
    def forward(self, x: "f32[4]"):
        outer = self.outer(x);  x = None
        getitem = outer[1]
        again = self.outer(y = getitem)
        return (again,)

    class outer(torch.nn.Module):
        def forward(self, y: "f32[4]"):
            inner = self.inner(y)
            neg = -y
            return (neg, inner)

        class inner(torch.nn.Module):
            def forward(self, y: "f32[4]"):
                weight: "f32[4]" = self.weight
                mul = y * weight
                return mul
"""
    _, (x, weight), results = replayed(text)
    assert_identical(results, (-(x * weight), x * weight * weight))
    other = text.replace("y * weight", "y + weight")
    graphs = [json.loads(graph) for graph in _native.read_log_text(text + other)]
    assert sum(graph["name"] == "GraphModule" for graph in graphs) == 2


def test_a_list_of_sizes_is_taken_from_the_result():
    replay, inputs, (result,) = replayed(form("size_list_as_input.txt"))
    assert "sizes: the log has no value: chose [8, 32]" in replay.assumed
    assert_identical(result, inputs[0].view(8, 32).amax(1))


def test_a_wrapped_op_is_refused_by_its_own_name():
    with pytest.raises(CantRun, match=r"mylib\.quantize"):
        replayed(form("auto_functionalized_library_op.txt"))


def ranks(text):
    return [x.ndim for x in replayed(text)[1]]


def test_the_forms_without_shapes():
    assert ranks(form("per_channel_without_shapes.txt"))[1:] == [1, 1]
    assert ranks(form("convolution_without_shapes.txt")) == [4, 4, 1]


ATEN, DECOMPOSED = "torch.ops.aten.", "torch.ops.quantized_decomposed."
CONV = ATEN + "convolution.default"
REQUIRED = {
    f"h = {CONV}(x, a, None, [1, 1], [1, 1], [1, 1], False, [0, 0], 1)\n"
    f"y = {CONV}(h, b, None, [1, 1], [1, 1], [1, 1], False, [0, 0], 32) + x": [4, 4, 4],
    f"y = {ATEN}convolution_backward.default(x, a, b, None, [2, 2], [1, 1], [1, 1], False, "
    "[0, 0], 1, [True, True, False])[0]": [4, 4, 4],
    f"y = {CONV}(x, a, b, [2], [0], [1], False, [0], 4)": [3, 3, 1],
    f"y = {CONV}(x, a, b, [1, 1, 1], [1, 1, 1], [1, 1, 1], True, [0, 0, 0], 2)": [5, 5, 1],
    f'y: "f32[2, 6, 7, 7]" = {CONV}(x, a, b, [2, 2], [3, 3], [1, 1], False, [0, 0], 3)': [4, 4, 1],
    "h = torch.conv2d(x, a, None, (1, 1), (1, 1), (1, 1), 1).relu()\n"
    "p = torch.nn.functional.max_pool2d(h, 2)\n"
    "y = torch.conv2d(p, b, None, (2, 2), (0, 0), (1, 1), 1)": [4] * 3,
    "y = torch.nn.functional.batch_norm(x, a, b)": [2, 1, 1],
    "y = torch.nn.functional.group_norm(x, 3, a, b)": [2, 1, 1],
    "y = torch.nn.functional.layer_norm(x, (5, 7), a, b)": [3, 2, 2],
    "y = torch.nn.functional.linear(x, a, b)": [2, 2, 1],
    "y = torch.fake_quantize_per_channel_affine(x, a, b, 2, -8, 7)": [3, 1, 1],
    f"y = {DECOMPOSED}quantize_per_channel.default(x, a, b, 1, -8, 7, torch.int8)": [2, 1, 1],
    f"y = {DECOMPOSED}quantize_per_token.default(x, a, b, -8, 7, torch.int8)": [2, 2, 2],
    f"y = {DECOMPOSED}quantize_per_channel_group.default(x, a, b, -8, 7, torch.int8, 32)": [2] * 3,
    f"w = {DECOMPOSED}dequantize_per_channel.default(a, b, None, 0, -8, 7, torch.int8)\n"
    f"y = {CONV}(x, w, None, [1, 1], [0, 0], [1, 1], False, [0, 0], 1)": [4, 4, 1],
}


@pytest.mark.parametrize("body", REQUIRED, ids=range(len(REQUIRED)))
def test_shapes_follow_from_what_an_op_requires(body):
    assert ranks(log_of("x, a, b", f"{body}\nreturn (y,)")) == REQUIRED[body]


def test_a_stated_shape_decides_those_beside_it():
    body = f"y = {CONV}(x, a, b, [1, 1], [0, 0], [1, 1], False, [0, 0], 1)\nreturn (y,)"
    _, (x, _, b), _ = replayed(log_of('x, a: "f32[5, 3, 7, 7]", b', body))
    assert (x.shape[1], b.shape) == (3, (5,))
