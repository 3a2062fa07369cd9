"""Runs a script in a new Python process that can import the tests' modules."""

import os
import subprocess
import sys
import textwrap
from pathlib import Path

SUPPORT = Path(__file__).parent
SEARCH_PATH = os.pathsep.join([str(SUPPORT), str(SUPPORT.parents[1])])


def run_python(script, **variables):
    search = os.pathsep.join([SEARCH_PATH, os.environ.get("PYTHONPATH", "")])
    environment = os.environ | {"PYTHONPATH": search} | {k: str(v) for k, v in variables.items()}
    command = [sys.executable, "-c", textwrap.dedent(script)]
    return subprocess.check_output(command, env=environment, text=True, timeout=300)
