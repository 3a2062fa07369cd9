"""qfuse's own share of a first call, without Dynamo's: `python -m benchmarks.compile_time`."""

import argparse
import time
from dataclasses import dataclass
from typing import Any
from unittest import mock

import torch

from benchmarks.algorithms import ALGORITHMS
from benchmarks.workloads import WORKLOADS
from qfuse._runtime import program as _program
from qfuse._runtime.observer import Observer
from qfuse._runtime.program import Program
from qfuse._tools.explain import record
from qfuse._tools.measure.caches import empty_caches


@dataclass
class Stopwatch(Observer):
    """Times all that qfuse does between the ATen graph and the end of its first run."""

    seconds: float = 0.0

    def build(self, *args: Any, **kwargs: Any) -> Program:
        self.seconds -= time.perf_counter()
        program = Program(*args, **kwargs)
        self.seconds += time.perf_counter()
        return program

    def begin(self) -> None:
        super().begin()
        self.seconds -= time.perf_counter()

    def end(self, *args: Any) -> None:
        self.seconds += time.perf_counter()
        super().end(*args)


def measure(fn: Any, args: tuple[Any, ...], mode: str) -> Stopwatch:
    """A second call's time is taken away, which leaves that of compiling."""
    first, second = Stopwatch(), Stopwatch()
    with mock.patch.object(_program, "Program", first.build):
        record(first, fn, args, {}, mode)
    record(second, fn, args, {}, mode)
    first.seconds -= second.seconds
    return first


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.compile_time", description=__doc__)
    parser.add_argument("--device", default="cuda" if torch.cuda.is_available() else "cpu")
    device = parser.parse_args().device
    # The first graph of a process also probes PyTorch and loads the libraries.
    watch = measure(lambda x: x + 1, (torch.ones(8, device=device),), "default")
    print(f"{'set-up':28}{watch.seconds * 1e3:8.1f} ms")
    for name, workload in (WORKLOADS | ALGORITHMS).items():
        watch = measure(workload.fn, workload.inputs(4096, 8192, device), "default")
        print(f"{name:28}{watch.seconds * 1e3:8.1f} ms   kernels: {len(watch.kernels)}")


if __name__ == "__main__":
    with empty_caches():
        main()
