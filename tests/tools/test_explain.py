"""`qfuse.explain` and QFUSE_LOG."""

import functools
import inspect
import subprocess
import sys
import types

import numpy as np
import pytest
import torch
from conformance import call_fused, run_fused

import qfuse
from benchmarks.workloads import per_token_int8


def normalize(x):
    centred = x - x.prod(-1, keepdim=True)
    return (centred * 16).round().to(torch.int8)


FIRST_LINE = inspect.getsourcelines(normalize)[1]


def test_kernels_and_fallbacks(target):
    report = qfuse.explain(normalize, torch.randn(100, 64, device=target))
    (kernel,), (fallback,) = report.kernels, report.fallbacks
    assert kernel.ops == ["aten.sub", "aten.mul", "aten.round", "aten._to_copy"]
    assert [line.line - FIRST_LINE for line in kernel.source_lines] == [1, 2]
    assert (kernel.bytes_read, kernel.bytes_written, kernel.bytes_moved) == (26_000, 6_400, 32_400)
    expected_code = {"avx512": "vrndscaleps zmm", "avx2": "vroundps ymm", "portable": "= round v"}
    assert expected_code.get(kernel.target, "__global__") in kernel.code
    assert fallback.op == "aten.prod"
    assert fallback.source_line == qfuse.SourceLine(
        file=__file__, line=FIRST_LINE + 1, text="centred = x - x.prod(-1, keepdim=True)"
    )
    assert "no lowering" in fallback.reason


def test_the_printed_report(monkeypatch):
    monkeypatch.setenv("QFUSE_CPU", "portable")
    assert str(qfuse.explain(normalize, torch.randn(100, 64))) == inspect.cleandoc(f"""
        1 graph, 1 kernel, 1 fallback

        fallback: qfuse has no lowering for this op
          aten.prod  test_explain.py:{FIRST_LINE + 1}  centred = x - x.prod(-1, keepdim=True)

        kernel 1: portable, reads 26.0 kB, writes 6.4 kB
          ops: sub, mul, round, _to_copy
          test_explain.py:{FIRST_LINE + 1}  centred = x - x.prod(-1, keepdim=True)
          test_explain.py:{FIRST_LINE + 2}  return (centred * 16).round().to(torch.int8)
        """)


def centre(x):
    return x - x.mean(-1, keepdim=True)


class Centre(torch.nn.Module):
    def forward(self, x, *, gain=1):
        return centre(x * gain)


@pytest.fixture
def mode_of(monkeypatch):
    """Tells a report's mode from how it sums, which the portable executor's code shows."""
    monkeypatch.setenv("QFUSE_CPU", "portable")

    def mode(report):
        (kernel,) = report.kernels
        return "fast" if "reduce add" in kernel.code else "default"

    return mode


@pytest.mark.parametrize("fn", [centre, Centre()])
def test_the_mode_is_given_or_taken_from_the_compiled_function(fn, mode_of):
    x = torch.randn(8, 8)
    assert mode_of(qfuse.explain(fn, x, mode="fast")) == "fast"
    assert mode_of(qfuse.explain(torch.compile(fn, backend="qfuse", mode="fast"), x)) == "fast"
    assert mode_of(qfuse.explain(torch.compile(fn, backend="qfuse"), x)) == "default"


def test_the_mode_is_found_in_a_module_and_behind_a_partial(mode_of):
    module, x = Centre(), torch.randn(8, 8)
    module.compile(backend="qfuse", mode="fast")
    jitted = qfuse.jit(lambda gain, x, mode: centre(x * gain) * len(mode), mode="fast")
    for fn in (module, functools.partial(module, gain=2), functools.partial(jitted, 3, mode="up")):
        assert mode_of(qfuse.explain(fn, x)) == "fast"


def test_explaining_uses_up_no_recompilations():
    for width in range(2, 14):
        assert len(qfuse.explain(per_token_int8, torch.randn(3, width)).kernels) == 1
    call_fused(torch.compile(per_token_int8, backend="qfuse"), torch.randn(5, 5))


def test_arguments_are_left_as_they_were():
    x = torch.ones(4)
    report = qfuse.explain(lambda x, *, by: x.mul_(by), x, by=2)
    assert x.tolist() == [1, 1, 1, 1]
    assert [kernel.bytes_written for kernel in report.kernels] == [x.nbytes]


def test_graph_breaks_are_counted():
    def fn(x):
        y = x + 1
        torch._dynamo.graph_break()
        return y * 2

    report = qfuse.explain(fn, torch.ones(4))
    assert (report.graphs, len(report.kernels)) == (2, 2)
    assert [each.source_line.text for each in report.graph_breaks] == [
        "torch._dynamo.graph_break()"
    ]
    assert str(report).startswith("2 graphs, 1 graph break, 2 kernels")


def test_an_unknown_dtype_is_a_reason():
    report = qfuse.explain(lambda x: x * 2, torch.ones(4, dtype=torch.complex64))
    assert "torch.complex64" in report.fallbacks[0].reason


def test_the_first_argument_must_be_callable():
    with pytest.raises(TypeError, match="a function or a module first, not Tensor"):
        qfuse.explain(torch.ones(1))


@pytest.mark.parametrize(
    ("setting", "stages"),
    [
        ("1", ["graph", "regions", "ir", "plan", "code"]),
        ("plan,graph", ["graph", "plan"]),
        ("", []),
    ],
)
def test_the_log_shows_each_stage(setting, stages, monkeypatch, capfd):
    monkeypatch.setenv("QFUSE_LOG", setting)
    run_fused(normalize, torch.randn(8, 8))
    headings = [line for line in capfd.readouterr().err.splitlines() if line.startswith("===")]
    assert headings == [f"=== qfuse: {stage} ===" for stage in stages]


def test_importing_qfuse_leaves_torch_alone():
    script = "import sys, qfuse; print('torch' in sys.modules)"
    assert subprocess.check_output([sys.executable, "-c", script], text=True) == "False\n"


def test_a_lone_copy_between_pytorchs_ops_is_left_alone():
    def fn(x):
        return torch.cat([x @ x, x]) @ x * 2

    report = qfuse.explain(fn, torch.ones(4, 4))
    assert [kernel.ops for kernel in report.kernels] == [["aten.mul"]]
    assert "save no pass" in {each.op: each.reason for each in report.fallbacks}["aten.cat"]


def test_a_function_that_jit_has_given_up_on_is_reported_as_eager():
    calls = types.SimpleNamespace(count=0)

    @qfuse.jit
    def counted(x):
        calls.count += 1
        return x.abs() * 2

    with pytest.warns(UserWarning, match="keeps changing"):
        for _ in range(8):
            counted(torch.ones(4))
    report = qfuse.explain(counted, torch.ones(4))
    assert not report.kernels
    assert "`count`, which keeps changing" in report.fallbacks[0].reason


def test_a_second_report_has_the_same_graph_breaks():
    def fn(x):
        torch._dynamo.graph_break()
        return x.abs() * 2

    first, second = (qfuse.explain(fn, torch.ones(4)).graph_breaks for _ in range(2))
    assert len(first) == 1
    assert second == first


@pytest.mark.parametrize("mode", ["default", "fast"])
def test_an_accelerated_model_is_explained_as_one_in_any_mode(mode, mode_of):
    class MeanQuantizer(torch.nn.Module):
        def forward(self, x):
            return (x / x.abs().mean()).round()

    report = qfuse.explain(qfuse.accelerate(MeanQuantizer()), torch.ones(4, 64), mode=mode)
    assert not report.fallbacks and (mode_of(report) == "fast") == (mode == "fast")


def test_each_part_of_a_padding_has_its_op_and_line():
    def padded(x):
        groups = torch.nn.functional.pad(x, (0, 20)).view(len(x), -1, 32)
        return groups / groups.abs().amax(-1, keepdim=True)

    kernels = qfuse.explain(padded, torch.randn(33, 300)).kernels
    assert len(kernels) > 1 and all(kernel.ops and kernel.source_lines for kernel in kernels)


def _listed(report):
    return [(each.op, each.source_line.text, each.reason) for each in report.fallbacks]


def _round_away(values):
    return np.sign(values) * np.floor(abs(values) + 0.5)


class Blocks:
    @classmethod
    def quantize(cls, blocks):
        for _ in range(1):
            scale = np.frombuffer(abs(blocks).max(1).tobytes(), blocks.dtype)[:, None] / 127
        return _round_away(blocks / scale).astype(np.int8)


@pytest.mark.filterwarnings("ignore:Dynamo does not know")
def test_numpy_that_dynamo_gave_up_on_is_reported_each_time():
    blocks = np.ones((4, 32), np.float32)
    torch.compile(Blocks.quantize, backend="qfuse")(blocks)
    for _ in range(2):
        report = qfuse.explain(Blocks.quantize, blocks)
        ((op, line, reason),) = _listed(report)
        assert len(report.kernels) == 1
        assert op == "NumPy" and line.startswith("scale = np.frombuffer")
        assert reason.startswith("Dynamo gave up on `quantize`: ")


def _halve_twice(x):
    for _ in range(2):
        torch._dynamo.graph_break()
        x = x.view(-1) / 2
    return x


def _pass_on(x):
    for _ in range(2):
        torch._dynamo.graph_break()
    return x


@torch.compiler.disable
def _negate(x):
    return torch.nn.functional.relu(-x)


def test_each_op_outside_the_graphs_is_reported_each_time():
    def fn(x):
        return _pass_on(_negate(_halve_twice(x + 1))).abs()

    gave_up = "Dynamo gave up on `{}`: Call to `torch._dynamo.graph_break()`".format
    skipped = "return torch.nn.functional.relu(-x)", "Dynamo skipped `_negate`"
    for _ in range(2):
        report = qfuse.explain(fn, torch.ones(4))
        assert [kernel.ops for kernel in report.kernels] == [["aten.add"], ["aten.abs"]]
        assert _listed(report) == [
            *[("aten.div", "x = x.view(-1) / 2", gave_up("_halve_twice"))] * 2,
            ("aten.neg", *skipped),
            ("aten.relu", *skipped),
            ("_pass_on", "torch._dynamo.graph_break()", gave_up("_pass_on")),
        ]


def test_the_op_at_a_graph_break_is_reported():
    def fn(x):
        y = x * 2
        return y + 1 if y.amax() > 0 else y

    assert _listed(qfuse.explain(fn, torch.ones(4))) == [
        (
            "aten._local_scalar_dense",
            "return y + 1 if y.amax() > 0 else y",
            "it runs between Dynamo's graphs",
        )
    ]


def test_an_error_leaves_no_mode_or_hook_behind():
    with pytest.raises(ZeroDivisionError):
        qfuse.explain(lambda x: _negate(x) * (1 // (len(x) - 4)), torch.ones(4))
    assert sys.getprofile() is None and torch._C._len_torch_dispatch_stack() == 0
    run_fused(normalize, torch.randn(8, 8))
    assert sys.getprofile() is None
