"""What a caller waits for, with `qfuse.jit` and with Inductor: `python -m benchmarks.latency`."""

import argparse
import statistics
import subprocess
import sys
import time
from collections.abc import Callable
from typing import Any

import torch

import qfuse
from benchmarks.workloads import WORKLOADS
from qfuse import _native
from qfuse._tools.measure import timing
from qfuse._tools.measure.backends import compiled_with
from qfuse._tools.measure.caches import empty_caches
from qfuse._tools.measure.contest import machine_of

_CALLS, _ROUNDS = 200, 15
# It has the caches of the process that starts it, in which this recipe's kernel is new.
_NEW_PROCESS = """
import sys, time, torch
from benchmarks.workloads import WORKLOADS
workload = WORKLOADS["per_token_fp8"]
args = workload.inputs(128, 384, sys.argv[2])
start = time.perf_counter()
if sys.argv[1] == "jit":
    import qfuse
    qfuse.jit(workload.fn)(*args)
else:
    torch.compile(workload.fn)(*args)
print(time.perf_counter() - start)
"""


def _wrapped(fn: Callable[..., Any], way: str) -> Callable[..., Any]:
    return qfuse.jit(fn) if way == "jit" else compiled_with(fn, way)


def _host_seconds(
    contenders: dict[str, Callable[..., Any]], args: tuple[Any, ...], device: torch.device
) -> dict[str, float]:
    """The time until a call returns. On a GPU, that is before its kernel has run."""
    samples: dict[str, list[float]] = {way: [] for way in contenders}
    for _ in range(_ROUNDS):
        for way, fn in contenders.items():
            timing.wall_seconds(lambda: fn(*args), device)  # noqa: B023
            before, start = _native.kernels_run(), time.perf_counter()
            for _ in range(_CALLS):
                fn(*args)
            samples[way].append((time.perf_counter() - start) / _CALLS)
            # `jit` may run a few calls eagerly, to see that its replay is quicker.
            if way != "inductor" and _native.kernels_run() < before + 0.9 * _CALLS:
                raise SystemExit(f"with {way}, no qfuse kernel ran")
    return {way: statistics.median(times) for way, times in samples.items()}


def _one_token(name: str, device: torch.device) -> tuple[Any, ...] | None:
    try:
        args = WORKLOADS[name].inputs(1, 1024, str(device))
        WORKLOADS[name].fn(*args)
    except (RuntimeError, IndexError):
        return None
    return args


def _first_calls(name: str, device: torch.device) -> dict[str, float]:
    workload = WORKLOADS[name]
    args = workload.inputs(128, 256, str(device))
    fns = {way: _wrapped(workload.fn, way) for way in ("inductor", "jit")}
    return {way: timing.first_seconds(lambda: fn(*args), device)[0] for way, fn in fns.items()}  # noqa: B023


def _in_new_process(way: str, device: torch.device) -> float:
    command = [sys.executable, "-c", _NEW_PROCESS, way, str(device)]
    return float(subprocess.run(command, capture_output=True, check=True).stdout)


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.latency", description=__doc__)
    parser.add_argument("workloads", nargs="*", metavar="WORKLOAD", help="all by default")
    parser.add_argument("--device", default="cuda" if torch.cuda.is_available() else "cpu")
    parser.add_argument("--calls-only", action="store_true", help="leave out the first calls")
    options = parser.parse_args()
    device, ways = torch.device(options.device), ("inductor", "qfuse", "jit")
    for way in ways:
        _wrapped(lambda x: (x * 3).amax(0), way)(torch.ones(8, 8, device=device))
    print(machine_of(device))
    print(f"{'':24}{'first call at 128 x 256, ms':>30}{'a call at 1 x 1024, us':>42}")
    print(f"{'':24}", *(f"{head:>9}" for head in ("inductor", "jit", "sooner", *ways, "faster")))
    sooner, faster = [], []
    for name in options.workloads or WORKLOADS:
        torch._dynamo.reset()
        cells, workload = ["-"] * 3, WORKLOADS[name]
        if not options.calls_only:
            first = _first_calls(name, device)
            sooner.append(first["inductor"] / first["jit"])
            cells = [*(f"{seconds * 1e3:.1f}" for seconds in first.values()), f"{sooner[-1]:.0f}x"]
        if args := _one_token(name, device):
            fns = {way: _wrapped(workload.fn, way) for way in ways}
            call = _host_seconds(fns, args, device)
            faster.append(call["inductor"] / call["jit"])
            cells += [*(f"{seconds * 1e6:.1f}" for seconds in call.values()), f"{faster[-1]:.1f}x"]
        print(f"{name:24}", *(f"{cell:>9}" for cell in cells), flush=True)
    if faster:
        print(f"A call is {statistics.median(faster):.1f}x faster for the median workload.")
    if sooner:
        print(f"The first call is {statistics.median(sooner):.0f}x sooner for the median workload.")
        slow, quick = (_in_new_process(way, device) for way in ("inductor", "jit"))
        print(
            f"In a new process: {slow * 1e3:,.0f} ms and {quick * 1e3:.0f} ms, {slow / quick:.0f}x."
        )


if __name__ == "__main__":
    with empty_caches():
        main()
