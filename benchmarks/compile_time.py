"""qfuse's own share of a first call, without Dynamo's: `python -m benchmarks.compile_time`."""

import argparse
import time
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any
from unittest import mock

import torch

from benchmarks.workloads import WORKLOADS
from qfuse._runtime import program as _program
from qfuse._runtime.observer import FusedRegion, Observer
from qfuse._runtime.program import Program
from qfuse._tools.explain import record
from qfuse._tools.measure.caches import empty_caches


@dataclass
class Stopwatch(Observer):
    """Times all that qfuse does between the ATen graph and kernels that are ready to run."""

    seconds: float = 0.0
    planned: int = 0

    def build(self, *args: Any, **kwargs: Any) -> Program:
        start = time.perf_counter()
        program = Program(*args, **kwargs)
        self.seconds += time.perf_counter() - start
        return program

    def note(self, region: FusedRegion, operands: Sequence[Any]) -> None:
        start = time.perf_counter()
        plan = region.native.plan(operands)
        self.seconds += time.perf_counter() - start
        self.planned += len(plan.kernels())


def measure(fn: Any, args: tuple[Any, ...], mode: str) -> Stopwatch:
    watch = Stopwatch()
    with mock.patch.object(_program, "Program", watch.build):
        record(watch, fn, args, {}, mode)
    return watch


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.compile_time", description=__doc__)
    parser.add_argument("--device", default="cuda" if torch.cuda.is_available() else "cpu")
    device = parser.parse_args().device
    # The first graph of a process also probes PyTorch and loads the libraries.
    watch = measure(lambda x: x + 1, (torch.ones(8, device=device),), "default")
    print(f"{'set-up':28}{watch.seconds * 1e3:8.1f} ms")
    for name, workload in WORKLOADS.items():
        for mode in ("default", "fast") if workload.inexact else ("default",):
            watch = measure(workload.fn, workload.inputs(4096, 8192, device), mode)
            label = name + " (fast)" * (mode == "fast")
            print(f"{label:28}{watch.seconds * 1e3:8.1f} ms   kernels: {watch.planned}")


if __name__ == "__main__":
    with empty_caches():
        main()
