"""qfuse's own share of a first call, without Dynamo's: `python -m benchmarks.compile_time`."""

import argparse
from collections.abc import Callable
from typing import Any

import torch
from torch.fx.experimental.proxy_tensor import make_fx
from torch.utils._pytree import tree_leaves

from benchmarks.algorithms import ALGORITHMS
from benchmarks.workloads import WORKLOADS
from qfuse import _native
from qfuse._runtime.program import Program
from qfuse._tools.measure.caches import empty_caches
from qfuse._tools.measure.timing import first_seconds, wall_seconds


def measure(fn: Callable[..., Any], args: tuple[torch.Tensor, ...]) -> tuple[float, int]:
    """The seconds from an ATen graph to its first result, less a later call's, and its kernels."""
    module = make_fx(lambda *args: tree_leaves(fn(*args)))(*args)
    constants, device = vars(module) | dict(module.named_buffers()), args[0].device
    built, program = first_seconds(lambda: Program(module.graph, constants, False), device)
    first, _ = first_seconds(lambda: program([*args]), device)
    before = _native.kernels_run()
    later, _ = wall_seconds(lambda: program([*args]), device)
    return built + first - later, _native.kernels_run() - before


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.compile_time", description=__doc__)
    parser.add_argument("--device", default="cuda" if torch.cuda.is_available() else "cpu")
    device = parser.parse_args().device
    # The first graph of a process also probes PyTorch and loads the libraries.
    seconds, _ = measure(lambda x: x + 1, (torch.ones(8, device=device),))
    print(f"{'set-up':28}{seconds * 1e3:8.1f} ms")
    for name, workload in (WORKLOADS | ALGORITHMS).items():
        # The tensors are short, so that a call's own time doesn't drown that of compiling.
        seconds, kernels = measure(workload.fn, workload.inputs(256, 8192, device))
        print(f"{name:28}{seconds * 1e3:8.1f} ms   kernels: {kernels}")


if __name__ == "__main__":
    with empty_caches():
        main()
