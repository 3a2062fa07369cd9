"""Runs the `qfuse` command, and finds the logs that tests read."""

import json
import subprocess
import sys
import textwrap
from pathlib import Path

import pytest

LOGS = Path(__file__).parents[1] / "logs" / "torch-2.16"
# Logs that may not be copied into the project.
OTHER_LOGS = Path(__file__).parents[3] / "shared" / "logs"


def other_log(name):
    if not (OTHER_LOGS / name).exists():
        pytest.skip(f"{OTHER_LOGS / name} isn't here")
    return OTHER_LOGS / name


def qfuse(*args, status=0, **options):
    done = subprocess.run(
        [sys.executable, "-m", "qfuse", *map(str, args)], capture_output=True, text=True, **options
    )
    assert done.returncode == status, done.stdout + done.stderr
    assert "Traceback" not in done.stderr
    return done


def qfuse_json(*args, **options):
    return json.loads(qfuse(*args, "--json", **options).stdout)


def log_of(parameters, body):
    """A graph as Dynamo logs it."""
    lines = textwrap.indent(textwrap.dedent(body).strip(), " " * 8)
    return f"class GraphModule(torch.nn.Module):\n    def forward(self, {parameters}):\n{lines}\n\n"
