"""The `qfuse` command, run as a user runs it."""

import ast
import gzip
import html.parser
import os
import resource
import subprocess
import sys

import pytest
from command import LOGS, log_of, other_log, qfuse, qfuse_json

QUICK = ("--backends", "eager,qfuse")
GOOD = log_of('x: "f32[64, 32][32, 1]cpu"', "y = (x * 3).round().to(torch.int8)\nreturn (y,)")
REFUSED = log_of('x: "f32[4][1]cpu"', "y = os.system('true')\nreturn (y,)")


def test_extract_lists_graphs_without_torch():
    program = (
        "import sys; sys.modules['torch'] = None; from qfuse._cli import main; sys.exit(main())"
    )
    listing = subprocess.run(
        [sys.executable, "-c", program, "extract", LOGS / "graph_break.log"],
        capture_output=True, text=True, check=True,
    ).stdout  # fmt: skip
    assert "graph 1: dynamo" in listing
    (graph,) = qfuse_json("extract", "-", input=GOOD * 2)
    assert graph["inputs"] == [{"name": "x", "dtype": "float32", "shape": [64, 32]}]
    assert (graph["index"], graph["line"], len(graph["ops"])) == (0, 2, 3)


@pytest.mark.parametrize(
    ("args", "cause"),
    [
        (["extract", "missing.log"], "missing.log"),
        (["extract", __file__], "there is no graph in"),
        (["replay", LOGS / "graph_code.log", "--graph", "5"], "there is no graph 5"),
        (["replay", LOGS / "graph_code.log", "--shape", "y=3"], "there is no input 'y'"),
        (["replay", LOGS / "graph_code.log", "--shape", "x=3,a"], "is no shape"),
        (["replay", LOGS / "graph_code.log", "--dtype", "x=f7"], "is no dtype"),
        (["replay", LOGS / "graph_code.log", "--html", "/missing/page.html"], "can't write"),
        (["replay", LOGS / "graph_code.log", "--html", LOGS / "graph_code.log"], "would be lost"),
        (["replay", LOGS / "graph_code.log", "--backends", "fastest"], "no back end 'fastest'"),
        (["bench", "missing.py:fn"], "there is no file missing.py"),
        (["bench", "missing.py"], "FILE.py:FUNCTION"),
    ],
)
def test_bad_input_names_its_cause(args, cause):
    assert cause in qfuse(*args, status=2).stderr


@pytest.mark.parametrize(
    ("name", "announced"),
    [("per_channel_2023.log", "rank 4 and last size 32"), ("quark_output_code.html", "definition")],
)
def test_the_first_logs_replay(name, announced, device):
    (graph,) = qfuse_json("replay", other_log(f"first/{name}"), *QUICK, "--device", device)[
        "graphs"
    ]
    assert any(announced in note for note in graph["assumed"])
    assert any("runs on cpu" in note for note in graph["assumed"]) == (device == "cpu")
    assert (graph["error"], graph["fallbacks"]) == (None, 0)
    assert graph["kernels"] > 0
    assert [(r["identical"], r["differing"]) for r in graph["results"]] == [(True, 0)] * 2


class Page(html.parser.HTMLParser):
    def __init__(self, text):
        super().__init__()
        self.tags, self.text = set(), ""
        self.feed(text)

    def handle_starttag(self, tag, attrs):
        self.tags |= {tag, *(name for name, _ in attrs)}

    def handle_data(self, data):
        self.text += data


def test_a_refused_graph_loses_no_other_and_log_text_stays_text(tmp_path):
    hostile = '<script>alert(1)</script>"""\x1b[2J'
    body = f"# File: /a/{hostile}.py:3 in f, code: {hostile}\ny = x + 1\nreturn (y,)"
    log = tmp_path / "<img src=x>.log"
    log.write_text(REFUSED + "===== ../../escape =====\n" + log_of('x: "f32[4][1]cpu"', body))
    done = qfuse("replay", log, *QUICK, "--html", tmp_path / "page.html")
    assert "os.system is refused" in done.stdout
    assert "1 of 2 graphs ran" in done.stdout
    assert "first call with qfuse" in done.stderr
    page = Page((tmp_path / "page.html").read_text())
    assert not page.tags & {"script", "img", "src", "href"}
    assert "<script>alert(1)" in page.text
    assert "Generated code of kernel 1" in page.text

    refused, written = qfuse_json("extract", log, "-o", tmp_path / "out")
    (path,) = (tmp_path / "out").iterdir()
    assert (refused["path"], written["path"]) == (None, str(path))
    assert "alert" not in ast.dump(ast.parse(path.read_text()))
    ran = subprocess.run([sys.executable, path], capture_output=True, text=True, check=True)
    assert ran.stdout == "torch.float32 [4]\n"
    qfuse("replay", log, "--graph", "0", status=1)


FUNCTIONS = """
import os, signal, torch

@torch._dynamo.register_backend
def off_by_one(graph, _inputs):
    return lambda *args: [x + 1 for x in graph(*args)]

def quantize(x, scale, levels):
    print("noise")
    x.mul_(2)
    return (x / scale.sqrt()).round().clamp(0, levels)

def crash(x):
    if type(x) is torch.Tensor:
        os.kill(os.getpid(), signal.SIGKILL)
"""


def test_bench_compares_every_back_end(tmp_path):
    (tmp_path / "mine.py").write_text(FUNCTIONS)
    backends = ["eager", "inductor", "inductor-strict", "qfuse", "qfuse-fast", "off_by_one"]
    inputs = ("--input", "16x32:bf16", "16x1:bf16", "--input", "=15")
    (graph,) = qfuse_json(
        "bench",
        f"{tmp_path}/mine.py:quantize",
        *inputs,
        "--backends",
        ",".join(backends),
        "--device",
        "cpu",
    )["graphs"]
    results = {result["backend"]: result for result in graph["results"]}
    assert [*results] == backends
    assert results["qfuse"]["identical"]
    assert results["off_by_one"]["differing"] >= 16 * 32
    # Inductor needs a C++ compiler, which the machine may lack.
    failed = {name for name, result in results.items() if result["error"]}
    assert failed <= {"inductor", "inductor-strict"}
    for name in results.keys() - failed:
        assert results[name]["first_call_seconds"] > 0 < results[name]["seconds"]


def test_a_crash_is_reported(tmp_path):
    (tmp_path / "mine.py").write_text(FUNCTIONS)
    done = qfuse("bench", f"{tmp_path}/mine.py:crash", "--input", "4", *QUICK, status=1)
    assert "the process that ran it died (Killed)" in done.stdout


def test_explain_takes_a_log_and_names_its_source_lines():
    (graph,) = qfuse_json("explain", LOGS / "exported_program.txt", "--device", "cpu")["graphs"]
    assert not graph["fallbacks"] and "aten.mean" in graph["kernels"][0]["ops"]
    assert graph["kernels"][-1]["source_lines"][0]["file"] == "/home/user/project/run.py"


def test_a_write_that_fails_leaves_no_file(tmp_path):
    def limit_files():
        resource.setrlimit(resource.RLIMIT_FSIZE, (300, 300))

    args = "extract", LOGS / "graph_code.log", "-o", tmp_path
    no_cache = os.environ | {"PYTHONDONTWRITEBYTECODE": "1"}
    done = qfuse(*args, status=2, preexec_fn=limit_files, env=no_cache)
    assert "File too large" in done.stderr and "graph_0_dynamo.py" in done.stderr
    assert not [*tmp_path.iterdir()]


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        (b"", "is empty"),
        ("def forward(self):".encode("utf-16-le"), "isn't text"),
        (b"a = torch.ops.aten.abs(x)\nb = torch.ops.aten.abs(a)\n", "first line is missing"),
        (gzip.compress(bytes(range(32, 127)) * 999)[:-30], "truncated"),
    ],
    ids=["empty", "binary", "headless", "truncated"],
)
def test_a_log_that_gives_no_graph_says_why(tmp_path, content, cause):
    (tmp_path / "log").write_bytes(content)
    message = qfuse("extract", tmp_path / "log", status=2).stderr
    assert cause in message and "there is no graph" not in message
