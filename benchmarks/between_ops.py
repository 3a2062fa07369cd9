"""Times a CPU quantizer on mid-sized inputs between eager ops, and counts the threads that start.

PyTorch's OpenMP workers are shared, so a kernel can slow down the ops around it.
"""

import os
import statistics
import time
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from benchmarks.workloads import per_token_int8
from qfuse import _native, jit
from qfuse._tools.measure.contest import machine_of
from qfuse._torch.compare import is_identical

CALLS, WIDTH = 200, 4096


def threads_started(step: Callable[[], Any], calls: int) -> int:
    """How many new threads are seen alive after the calls. It needs Linux's `/proc`."""
    seen = set(os.listdir("/proc/self/task"))
    before = len(seen)
    for _ in range(calls):
        step()
        seen.update(os.listdir("/proc/self/task"))
    return len(seen) - before


def measure(quantize: Callable[[Tensor], Any], x: Tensor) -> tuple[float, int]:
    """The median microseconds of a call and a parallel eager op, and the threads started."""
    other = torch.zeros(torch.get_num_threads() * 2**15)

    def step() -> float:
        start = time.perf_counter()
        quantize(x)
        other.add_(1)
        return time.perf_counter() - start

    step()
    started = threads_started(step, CALLS)
    return statistics.median(step() for _ in range(CALLS)) * 1e6, started


def main() -> None:
    print(
        f"{machine_of(torch.device('cpu'))}, per_token_int8 and then an eager op, {CALLS} times\n"
    )
    print(f"{'input':>12} {'eager µs':>10} {'qfuse µs':>10} {'threads started':>16}")
    for rows in (4, 8, 16, 32, 64, 128, 256, 1024):
        x, fused = torch.randn(rows, WIDTH).bfloat16(), jit(per_token_int8)
        fused(x)
        before = _native.kernels_run()
        if not all(map(is_identical, fused(x), per_token_int8(x))):
            raise SystemExit(f"on {rows} rows, the result differs")
        if _native.kernels_run() == before:
            raise SystemExit(f"on {rows} rows, no kernel ran")
        (eager, _), (ours, started) = measure(per_token_int8, x), measure(fused, x)
        print(f"{f'{rows} x {WIDTH}':>12} {eager:10.1f} {ours:10.1f} {started:16}")


if __name__ == "__main__":
    main()
