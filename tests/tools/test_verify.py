"""`qfuse.verify`, on back ends with known faults and on Inductor."""

import shutil
import subprocess
import sys

import pytest
import torch
from command import LOGS, qfuse_json
from conformance import assert_identical
from torch._dynamo.backends.common import aot_autograd
from torch._functorch.aot_autograd import make_boxed_func

import qfuse
from benchmarks.workloads import WORKLOADS

aten = torch.ops.aten
needs_inductor = pytest.mark.skipif(not shutil.which("g++"), reason="Inductor needs a C++ compiler")


def replacing(op, faulty):
    """A back end that runs one op its own way."""

    def build(module, _inputs):
        for node in module.graph.find_nodes(op="call_function", target=op):
            node.target = faulty
        return make_boxed_func(torch.fx.Interpreter(module).run)

    return aot_autograd(fw_compiler=build)


def contracting(module, _inputs):
    """Fuses a product into its sum, but only where nothing else needs the product."""
    for node in module.graph.find_nodes(op="call_function", target=aten.add.Tensor):
        product = node.args[0]
        if product.target is aten.mul.Tensor and len(product.users) == 1:
            node.target = lambda a, b, c: (a.double() * b.double() + c.double()).float()
            node.args = (*product.args, node.args[1])
    return make_boxed_func(torch.fx.Interpreter(module).run)


def quantize(x):
    shifted = x * x.flip(0) + x
    scaled = shifted / 3
    total = scaled.sum(-1, keepdim=True)
    return (scaled - total).clamp(-8, 7)


@pytest.mark.parametrize(
    ("backend", "op", "line", "cause"),
    [
        (replacing(aten.div.Tensor, lambda x, c: x * (1 / c)), "div", "scaled =", "reciprocal"),
        (aot_autograd(fw_compiler=contracting), "add", "shifted =", "FMA"),
        (
            replacing(aten.sum.dim_IntList, lambda x, *a: x.flip(-1).sum(*a)),
            "sum",
            "total =",
            "summation order",
        ),
        (
            replacing(aten.clamp.default, lambda x, *a: x.nan_to_num().clamp(*a)),
            "clamp",
            "return",
            "NaN",
        ),
    ],
)
def test_it_names_the_op_its_line_and_the_cause(backend, op, line, cause):
    report = qfuse.verify(quantize, torch.randn(32, 100), backend=backend)
    found = report.divergence
    assert not report.identical
    assert (found.op, found.source_line.file) == (f"aten.{op}", __file__)
    assert found.source_line.text.startswith(line)
    assert cause in found.cause
    assert found.expected != found.actual
    assert all(part in str(report) for part in (found.expected, "0x", f":{found.source_line.line}"))
    assert (found.inputs == "given") == (cause != "NaN")


def test_steps_are_counted():
    backend = replacing(aten.neg.default, lambda x: (-x).view(torch.int32).add(3).view(x.dtype))
    given = qfuse.verify(torch.neg, torch.rand(10) + 1, backend=backend).comparisons[0]
    assert (given.differing, given.elements, given.most_steps) == (10, 10, 3)


@pytest.mark.parametrize("name", WORKLOADS)
def test_qfuse_is_identical(name, device):
    workload = WORKLOADS[name]
    report = qfuse.verify(workload.fn, *workload.inputs(128, 128, device), backend="qfuse")
    assert report.identical, report
    assert len(report.comparisons) == 7


def test_what_eager_leaves_undefined_is_no_difference():
    def saturating(x, dtype):
        return torch.where(x.abs() < 2**31, x, 77).to(dtype)

    report = qfuse.verify(
        lambda x: x.int() + 1, torch.randn(64), backend=replacing(aten._to_copy.default, saturating)
    )
    assert report.identical
    assert report.comparisons[-1].unsteady > 0


def test_the_bytes_of_a_nan_are_undefined_too():
    def header(x):
        return x.amin(-1, keepdim=True).half().view(torch.uint8)

    assert qfuse.verify(header, torch.randn(64, 32), backend="qfuse").identical


def test_a_difference_that_is_found_in_a_floats_bytes():
    faulty = replacing(aten.view.dtype, lambda x, dtype: x.view(dtype) ^ 1)
    report = qfuse.verify(lambda x: x.half().view(torch.uint8), torch.randn(8, 4), backend=faulty)
    assert not report.identical


def test_state_is_compared_and_left_as_it_was():
    module, x = torch.nn.BatchNorm1d(4), torch.randn(8, 4)
    before = {name: tensor.clone() for name, tensor in module.state_dict().items()}
    assert qfuse.verify(module, x, backend="qfuse").identical
    assert_identical(dict(module.state_dict()), before)
    wrong = replacing(aten.add.Tensor, lambda a, b: a + 2 * b)
    assert qfuse.verify(module, x, backend=wrong).comparisons[0].differing == 1


def test_a_back_end_that_fails_is_not_identical():
    report = qfuse.verify(torch.sin, torch.ones(3), backend=lambda *_: 1 / 0)
    assert not report.identical
    assert "ZeroDivisionError" in str(report)


@needs_inductor
def test_inductors_dropped_rounding_has_a_script_that_shows_it(tmp_path):
    workload, script = WORKLOADS["group_int4"], tmp_path / "repro.py"
    report = qfuse.verify(workload.fn, *workload.inputs(128, 256, "cpu"), repro=script)
    assert "dropped 16-bit rounding" in report.divergence.cause
    assert report.divergence.source_line.file.endswith("workloads.py")
    assert "import qfuse" not in script.read_text()
    done = subprocess.run([sys.executable, script], capture_output=True, text=True)
    assert (done.returncode, done.stdout.count("0x")) == (1, 2), done.stderr


def test_the_command_verifies_a_log():
    (graph,) = qfuse_json("verify", LOGS / "post_grad_graphs.log", "--backend", "qfuse")["graphs"]
    assert (graph["identical"], graph["divergence"]) == (True, None)
    assert graph["comparisons"][-1]["inputs"] == "nan"


def test_state_that_is_rebound_is_put_back():
    class Observer(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.register_buffer("peak", torch.ones(()))

        def forward(self, x):
            self.peak = 0.9 * self.peak + 0.1 * x.abs().max()
            return x / self.peak

    observer = Observer()
    assert qfuse.verify(observer, torch.randn(8), backend="qfuse").identical
    assert observer.peak == 1


def test_a_back_end_that_never_ran_is_not_identical():
    report = qfuse.verify(
        torch.compiler.disable(torch.nn.ReLU().forward).__call__, torch.ones(3), backend="qfuse"
    )
    assert "nothing to compile" in str(report)
