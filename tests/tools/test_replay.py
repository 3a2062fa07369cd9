"""From a logged graph to a module and its inputs."""

import json

import pytest
import torch
from command import LOGS, log_of, other_log
from conformance import assert_identical, run_fused

from qfuse import _native
from qfuse._base.errors import CantRun
from qfuse._tools.logs.inputs import make_inputs
from qfuse._tools.logs.logged import read_graphs
from qfuse._tools.logs.overrides import Overrides
from qfuse._tools.logs.prepare import prepare
from qfuse._tools.logs.script import script

X = 'x: "f32[4, 8][8, 1]cpu"'


def replay_of(parameters, body, **overrides):
    (text,) = _native.read_log_text(log_of(parameters, body))
    return prepare(json.loads(text), Overrides(**{"device": "cpu"} | overrides))


def graphs_in(path):
    return [*read_graphs([str(path)], True, print)]


def script_results(replay):
    names = {"__name__": "written"}
    exec(script(replay, "a title"), names)
    return names["forward"](*names["make_inputs"]())


@pytest.mark.parametrize("path", sorted(LOGS.iterdir()), ids=lambda path: path.name)
@torch._dynamo.config.patch(capture_scalar_outputs=True)
def test_each_graph_replays_identically_or_says_what_to_log(path, device):
    graphs = graphs_in(path)
    assert graphs
    for graph in graphs:
        if graph["kind"] == "output_code":
            with pytest.raises(CantRun, match=r"kernels hide the graph.*TORCH_LOGS=aot_graphs"):
                prepare(graph, Overrides(device))
            continue
        torch._dynamo.reset()
        replay = prepare(graph, Overrides(device))
        inputs = make_inputs(replay.inputs)
        expected = replay.module(*inputs)
        assert_identical(run_fused(replay.module, *inputs), expected)
        assert_identical(script_results(replay), expected)


def test_public_logs_are_rebuilt_or_say_what_to_do():
    rebuilt = 0
    for graph in graphs_in(other_log("public")):
        try:
            prepare(graph, Overrides("cpu"))
            rebuilt += 1
        except CantRun as error:
            assert any(
                advice in str(error) for advice in ("TORCH_LOGS", "qfuse bench", "GPU", "log a")
            )
    assert rebuilt >= 45


def test_shapes_that_the_ops_force_are_found_and_announced():
    body = """
        p = x.permute([2, 0, 1])
        s = p.amax((1, 2)) + torch.zeros((24,))
        y = torch.nn.functional.linear(x / s, w, b)
        return (y.view(-1, 5),)
    """
    replay = replay_of("x, w, b", body)
    (result,) = replay.module(*make_inputs(replay.inputs))
    assert result.shape[-1] == 5
    assert all(fact in replay.assumed[0] for fact in ("force rank 3", "last size 24"))


def test_dtypes_that_the_ops_force_are_found():
    replay = replay_of(
        "table, ids",
        "rows = torch.nn.functional.embedding(ids, table)\nreturn (rows,)",
        shapes={"table": (10, 4)},
    )
    table, ids = make_inputs(replay.inputs)
    assert (table.dtype, ids.dtype, int(ids.min()), int(ids.max())) == (
        torch.float32,
        torch.int64,
        0,
        9,
    )


def test_a_symbol_takes_a_size_that_fits_and_follows_a_given_shape():
    parameters = 's0: "Sym(s0)", x: "f32[4, s0][s0, 1]cpu", y: "f32[s0][1]cpu"'
    body = "v = (x * y).view(4, s0 // 48, 48)\nreturn (v,)"
    assert replay_of(parameters, body).inputs[1].shape[0] % 48 == 0
    assert replay_of(parameters, body, shapes={"x": (4, 96)}).inputs[1].shape == [96]
    assert replay_of(parameters, body, shapes={"s0": (144,)}).inputs[0].shape == [4, 144]


def test_inputs_suit_their_use():
    parameters = (
        'x: "f32[64, 8][8, 1]cpu", a: "f32[64, 1][1, 1]cpu", b: "i32[64, 1][1, 1]cpu", '
        'c: "i64[500][1]cpu", d: "f32[64][1]cpu", e: "i32[64][1]cpu"'
    )
    body = """
        q = ((x / a).round() + b).clamp(-4, 3)
        picked = q.index_select(1, c)
        fake = torch.fake_quantize_per_channel_affine(x, d, e, 0, 100, 120)
        return (picked, fake)
    """
    replay = replay_of(parameters, body)
    x, a, b, c, d, e = inputs = make_inputs(replay.inputs)
    assert x.min() < 0 < min(a.min(), d.min())
    assert [(int(t.min()), int(t.max())) for t in (b, c)] == [(-4, 3), (0, 7)]
    assert 100 <= e.min() < e.max() <= 120
    assert_identical(make_inputs(replay.inputs), inputs)


def test_a_cuda_graph_says_where_it_runs():
    replay = replay_of(
        'x: "f32[4][1]cuda:3"',
        "y = x + torch.ones(4, device = device(type='cuda', index=3))\nreturn (y,)",
    )
    assert replay.assumed == ["logged on cuda:3: it runs on cpu"]
    assert replay.module(torch.zeros(4))[0].tolist() == [1] * 4


@pytest.mark.parametrize(
    ("call", "named"),
    [
        ("os.system('touch PATH')", "os.system"),
        ("eval('1')", "eval"),
        ("__import__('antigravity')", "__import__"),
        ("torch.save(x, 'PATH')", "torch.save is refused: it touches files"),
        ("torch.load('PATH')", "torch.load is refused: it touches files"),
        ("torch.from_file('PATH', True, 4)", "from_file is refused: it touches files"),
        ("torch.ops.aten.from_file.default('PATH', True, 4)", "touches files"),
        ("torch.ops.aten.save(x, 'PATH')", "touches files"),
        ("torch.ops.debugprims.load_tensor.default('PATH')", "load_tensor"),
        ("torch.ops.load_library('PATH')", "load_library"),
        ("torch.ops.aten.add.__call__(x, x)", "__call__"),
        ("torch.hub.list('PATH')", "torch.hub.list"),
        ("torch.set_num_threads(1)", "set_num_threads"),
        ("torch.nn.functional.torch('PATH')", "functional.torch"),
        ("x.numpy()", "numpy"),
        ("x.__class__", "__class__"),
        ("x.to(torch.hub)", "torch.hub"),
        ("'a' * 100000000000", "mul is refused"),
        ("[0] * 100000000000", "mul is refused"),
        ("[0] * torch.tensor(100000000000)", "mul is refused"),
        ("9 ** 99999999999", "pow is refused"),
        ("torch.zeros(1000000, 1000000)", "GB of memory"),
        ("x.expand(1000000, 1000000, 4, 8).contiguous()", "GB of memory"),
    ],
)
def test_a_call_outside_the_allow_list_is_refused_by_name(call, named, tmp_path):
    with pytest.raises(CantRun, match=named):
        replay_of(X, f"y = {call.replace('PATH', str(tmp_path / 'made'))}\nreturn (y,)")
    assert not [*tmp_path.iterdir()]


def test_memory_is_counted_as_eager_would_free_it(monkeypatch):
    monkeypatch.setattr("qfuse._tools.logs.dry_run.memory_limit", lambda _device: 4 * 128)
    chain = "".join(f"v{n + 1} = v{n} + 1\n" for n in range(8))
    assert replay_of(X, f"v0 = x\n{chain}return (v8,)").inputs
    with pytest.raises(CantRun, match="GB of memory"):
        replay_of(X, f"v0 = x\n{chain}return (v2, v4, v6, v8)")


def test_names_from_a_log_hide_nothing_in_generated_code():
    parameters = ", ".join(
        X.replace("x", name, 1) for name in ("inf", "device", "forward", "größe")
    )
    body = "nan = inf + device\n_ = torch.clamp(nan, max = 1e999) * forward - größe\nreturn (_,)"
    replay = replay_of(parameters, body)
    a, b, c, d = inputs = make_inputs(replay.inputs)
    assert_identical([replay.module(*inputs), script_results(replay)], [(a + b) * c - d] * 2)


def test_autocast_collectives_and_empty_tensors_replay():
    body = """
        entered = torch.amp.autocast_mode._enter_autocast('cuda', torch.bfloat16, True, None)
        product = x @ x.T
        gathered = torch.ops._c10d_functional.all_gather_into_tensor.default(product, 2, '0')
        blank = torch.empty(3)
        return (gathered, blank)
    """
    replay = replay_of(X, body)
    gathered, blank = script_results(replay)
    assert (gathered.dtype, gathered.shape, blank.tolist()) == (torch.bfloat16, (8, 4), [0] * 3)
    assert not torch.is_autocast_enabled("cpu")
    assert any("collectives" in note for note in replay.assumed)
