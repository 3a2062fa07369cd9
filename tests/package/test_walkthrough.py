"""The example in docs/architecture.md prints what the page shows.

crates/qfuse/tests/walkthrough.rs checks the stages after the tensor graph.
"""

import re
import runpy
from pathlib import Path

import pytest
import torch

PAGE = (Path(__file__).parents[2] / "docs" / "architecture.md").read_text()


def block(opening):
    return re.search(re.escape(opening) + r"\n(.*?)```", PAGE, re.DOTALL)[1]


@pytest.mark.skipif(
    torch.backends.cpu.get_cpu_capability() not in ("AVX2", "AVX512"),
    reason="this processor lacks avx2",
)
def test_the_report_and_the_graphs(tmp_path, monkeypatch, capfd):
    monkeypatch.setenv("QFUSE_CPU", "avx2")
    monkeypatch.setenv("QFUSE_LOG", "graph,regions,ir")
    (example := tmp_path / "example.py").write_text(block("```python"))
    runpy.run_path(str(example))
    printed = capfd.readouterr()
    assert printed.out == block("<!-- output: explain -->\n```text")
    for stage in ("graph", "regions", "ir"):
        shown = block(f"<!-- output: {stage} -->\n```text")
        assert f"=== qfuse: {stage} ===\n{shown}\n" in printed.err
