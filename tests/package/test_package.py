"""The manual's snippets and the commands that the README names. `release/try` tests the wheel."""

import importlib.util
import json
import re
import runpy
import subprocess
import sys
from pathlib import Path
from xml.etree import ElementTree

import op_table
import pytest
import torch

from benchmarks import __main__ as benchmark
from benchmarks import chart

ROOT = Path(__file__).parents[2]


def test_the_benchmark(device, tmp_path):
    options = [
        "--device",
        device,
        "--rows",
        "128",
        "--cols",
        "192",
        "--against",
        "eager",
        "--json",
        tmp_path / "out.json",
    ]
    command = [sys.executable, "-m", "benchmarks", "per_token_int8", "group_fp8", *options]
    printed = subprocess.check_output(command, cwd=ROOT, text=True)
    assert "skipped: eager doesn't accept this size" in printed
    (row,) = json.loads((tmp_path / "out.json").read_text())["rows"]
    assert {name: result["differing"] for name, result in row["results"].items()} == {
        "eager": 0,
        "qfuse": 0,
    }


def test_a_bar_of_the_chart_is_a_share_of_the_copy_rate():
    results = {"inductor": {"seconds": 4}, "qfuse": {"seconds": 2}}
    row = {"workload": "a < b", "limit_seconds": 1, "results": results}
    drawn = ElementTree.fromstring(chart.chart([row], "title"))
    *_, slow, quick = (int(bar.get("width")) for bar in drawn.findall("{*}rect"))
    assert (slow * 4, quick * 2) == (chart.FULL, chart.FULL)
    assert {"a < b", "2.0x"} <= {text.text for text in drawn.findall("{*}text")}


def test_the_sweep_sums_up_each_size_that_eager_accepts(monkeypatch, capsys):
    command = ["benchmarks", "group_fp8", "--sweep", "--against", "eager", "--device", "cpu"]
    monkeypatch.setattr(sys, "argv", [*command, "--rows", "8", "--cols", "256"])
    monkeypatch.setattr(benchmark, "SWEEP", [{"rows": 2}, {"cols": 99}, {"cols": 128}])
    benchmark.main()
    printed = capsys.readouterr().out
    assert re.findall(r", (\d+ x \d+)$", printed, re.MULTILINE) == ["2 x 256", "8 x 99", "8 x 128"]
    summed = re.findall(r"^(--\w+ \d+) +1 workloads: .*x eager", printed, re.MULTILINE)
    assert summed == ["--rows 2", "--cols 128"]


def test_the_benchmark_goes_on_where_a_rival_fails(monkeypatch, capsys):
    def only_int8(graph, inputs):
        assert "float8" not in graph.code
        return graph

    def compiled_with(fn, backend):
        return torch.compile(fn, backend=only_int8 if backend == "aot_eager" else backend)

    command = ["benchmarks", "group_fp8", "per_token_int8", "--against", "aot_eager"]
    monkeypatch.setattr(sys, "argv", [*command, "--device", "cpu", "--rows", "8", "--cols", "256"])
    monkeypatch.setattr(benchmark, "compiled_with", compiled_with)
    benchmark.main()
    lines = capsys.readouterr().out.splitlines()
    assert [line.split()[0] for line in lines if "fails" in line] == ["group_fp8"]
    assert re.search(r"(\S+x) aot_eager \(least \1\)", lines[-2])


SNIPPETS = {
    f"{page.name}-{number}": snippet
    for page in [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]
    for number, snippet in enumerate(page.read_text().split("```python\n")[1:])
}
# The manual shows these libraries, which qfuse doesn't depend on.
OPTIONAL = "bitsandbytes brevitas compressed_tensors hqq llmcompressor quark torchao".split()


def test_the_manuals_snippets_are_found():
    assert {"README.md-0", "usage.md-0", "models.md-4"} <= SNIPPETS.keys()


@pytest.mark.parametrize("name", SNIPPETS)
def test_the_manuals_snippets_run(name, tmp_path):
    snippet, _ = SNIPPETS[name].split("```", 1)
    for package in OPTIONAL:
        if f"from {package}" in snippet and importlib.util.find_spec(package) is None:
            pytest.skip(f"{package} isn't installed")
    (path := tmp_path / "snippet.py").write_text(snippet)
    runpy.run_path(str(path), run_name="__main__")


def test_the_table_of_ops_is_current():
    page = op_table.page()
    assert page == op_table.PAGE.read_text(), "run `python tests/support/op_table.py`"
    assert "| none | none |" not in page, "an op needs its arguments in tests/support/op_table.py"


def test_the_rust_that_the_manual_quotes_is_the_source():
    source = "".join(path.read_text() for path in ROOT.glob("crates/*/src/**/*.rs"))
    quoted = re.findall(r"```rust\n(.*?)```", (ROOT / "docs/extending.md").read_text(), re.DOTALL)
    assert quoted and [snippet for snippet in quoted if snippet not in source] == []
