"""The replacements for PyTorch's `benchmark.utils.compile` and `jit.log_extract`."""

import copy
import inspect
import json
import time

import pytest
import torch
from command import LOGS
from conformance import assert_identical
from torch.utils.jit import log_extract as original

import qfuse
from qfuse import _native, log_extract
from qfuse._tools.logs.overrides import Overrides
from qfuse._tools.logs.prepare import prepare

EXPORTS = LOGS / "torchscript_graph_export.log"


class Broken(torch.nn.Sequential):
    def forward(self, x):
        x = self[0](x)
        torch._dynamo.graph_break()
        return self[1](x).relu()


def model_on(device):
    return Broken(torch.nn.Linear(8, 8), torch.nn.BatchNorm1d(8)).to(device)


def test_compile_time_includes_the_compilation():
    def slow(graph, _inputs):
        time.sleep(0.25)
        return graph

    first, running = qfuse.benchmark_compile(model_on("cpu"), torch.randn(4, 8), backend=slow)
    # The back end sleeps for each of two graphs.
    assert first >= 500
    assert running > 0


def test_a_wrong_answer_has_no_time():
    def wrong(graph, _inputs):
        return lambda *args: [x * 1.01 for x in graph(*args)]

    with pytest.warns(UserWarning, match="wrong: .* differ"):
        assert qfuse.benchmark_compile(torch.sin, torch.randn(9), backend=wrong) == (None, None)


def test_eager_trains_and_leaves_everything_as_it_was():
    model, losses = model_on("cpu"), []
    optimizer, before = torch.optim.Adam(model.parameters()), copy.deepcopy(model.state_dict())

    def loss_fn(output):
        losses.append(output.square().sum())
        return losses[-1]

    first, running = qfuse.benchmark_compile(
        model, torch.randn(4, 8), 3, None, None, optimizer, loss_fn
    )
    assert first is None and running > 0
    assert losses[-1] < losses[0]
    assert_identical(model.state_dict(), before)
    assert not optimizer.state


def test_bench_all_has_a_row_for_each_back_end_and_mode(device, monkeypatch):
    monkeypatch.setattr("qfuse._torch.dynamo.list_backends", lambda: ["inductor", "qfuse", "tvm"])
    monkeypatch.setattr("qfuse._torch.inductor.list_mode_options", lambda: {"default": {}})
    model, precision = model_on(device)[0], torch.get_float32_matmul_precision()
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    # A plain sum's gradient is a broadcast. Capture makes it dense, and cuBLAS then adds otherwise.
    table = qfuse.bench_all(model, torch.randn(4, 8, device=device), 2, optimizer, torch.norm)
    head, _, *rows = [
        [cell.strip() for cell in line.split("|")[1:-1]] for line in table.splitlines()
    ]
    assert head[:5] == [
        "Train/Inference",
        "Backend",
        "Mode",
        "Compilation Time",
        "Average Running Time",
    ]
    assert {row[5] for row in rows} == ({"off", "on"} if device == "cuda" else {"-"})
    assert [row[1:3] for row in rows[:5]] == [
        ["Eager", "-"],
        ["inductor", "default"],
        ["qfuse", "default"],
        ["qfuse", "fast"],
        ["tvm", "-"],
    ]
    assert (rows[2][0], rows[2][6], rows[4][3]) == ("Training", "identical", "-")
    assert torch.get_float32_matmul_precision() == precision


def test_log_extract_has_the_originals_signatures_and_blocks():
    def parameters(function):
        return [
            (p.name, p.kind, p.default) for p in inspect.signature(function).parameters.values()
        ]

    names = set(log_extract.__all__) - {"run_qfuse"}
    assert names >= {"extract_ir", "load_graph_and_inputs", "run_nnc"}
    for name in names:
        assert parameters(getattr(log_extract, name)) == parameters(getattr(original, name))
    ours, theirs = (module.extract_ir(str(EXPORTS)) for module in (log_extract, original))
    assert theirs
    assert [ir.split() for ir in ours] == [ir.split() for ir in theirs]


@pytest.mark.parametrize("index", range(5))
def test_each_export_runs_on_seeded_inputs(index):
    ir = log_extract.extract_ir(EXPORTS)[index]
    function, inputs = log_extract.load_graph_and_inputs(ir)
    again, same_inputs = log_extract.load_graph_and_inputs(ir)
    assert_identical(again(*same_inputs), function(*inputs))
    before = _native.kernels_run()
    assert log_extract.run_baseline_no_fusion(ir, inputs) > 0 < log_extract.run_qfuse(ir, inputs)
    assert _native.kernels_run() > before
    with pytest.raises(RuntimeError, match="no nvFuser"):
        log_extract.run_nvfuser(ir, inputs)
    if torch._C._llvm_enabled():
        assert log_extract.run_nnc(ir, inputs, dynamic=False) > 0
    else:
        with pytest.raises(RuntimeError, match="without LLVM"):
            log_extract.run_nnc(ir, inputs, dynamic=False)


def test_torchscript_and_replay_agree():
    graphs = log_extract.extract_ir(EXPORTS)
    assert len(graphs) >= 5
    for ir in graphs:
        function, inputs = log_extract.load_graph_and_inputs(ir)
        replay = prepare(json.loads(_native.read_log_text(ir)[0]), Overrides())
        assert_identical(replay.module(*inputs), function(*inputs))


def test_ir_that_touches_files_is_refused(tmp_path):
    ir = f"""graph(%x : Float(4, strides=[1], device=cpu)):
      %path : str = prim::Constant[value="{tmp_path / "made"}"]()
      %none : NoneType = prim::Constant()
      %y : Tensor = aten::from_file(%path, %none, %none, %none, %none, %none, %none)
      return (%y)
    """
    with pytest.raises(ValueError, match=r"aten\.from_file is refused: it touches files"):
        log_extract.run_test(ir, [torch.ones(4)])
    assert not [*tmp_path.iterdir()]
