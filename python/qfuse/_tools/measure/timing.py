"""Times calls as a user would see them, with every output allocated afresh."""

import gc
import statistics
import time
from collections.abc import Callable, Sequence
from typing import Any

import torch

from qfuse._torch.compare import count_bytes
from qfuse._torch.cuda import spin_for_cycles

Arguments = tuple[Any, ...]

# Each contender gets about this long in a round. They take turns, so that drift is shared.
_SECONDS = 0.15
_ROUNDS = 3


def rotation(build: Callable[[], Arguments], device: torch.device) -> list[Arguments]:
    """Enough sets of inputs that a GPU's L2 cache has dropped each before it is used again."""
    sets = [build()]
    if device.type == "cuda":
        cache, size = torch.cuda.get_device_properties(device).L2_cache_size, count_bytes(sets[0])
        count = 1 if size > 16 * cache else min(256, 1 + -(-4 * cache // max(1, size)))
        sets += [build() for _ in range(count - 1)]
    return sets


def wall_seconds(call: Callable[[], Any], device: torch.device) -> tuple[float, Any]:
    """The time of one call up to the end of its work, and its result."""
    wait = torch.cuda.synchronize if device.type == "cuda" else lambda _device: None
    wait(device)
    start = time.perf_counter()
    result = call()
    wait(device)
    return time.perf_counter() - start, result


def first_seconds(call: Callable[[], Any], device: torch.device) -> tuple[float, Any]:
    """`wall_seconds` for a call that compiles, which mustn't pay to collect a rival's garbage."""
    gc.collect()
    return wall_seconds(call, device)


def _cpu_samples(fn: Callable[..., Any], sets: Sequence[Arguments]) -> list[float]:
    samples: list[float] = []
    end = time.perf_counter() + _SECONDS
    while (start := time.perf_counter()) < end or not samples:
        fn(*sets[len(samples) % len(sets)])
        samples.append(time.perf_counter() - start)
    return samples


def _gpu_samples(fn: Callable[..., Any], sets: Sequence[Arguments]) -> list[float]:
    """The device's time for a call. It spins while calls are queued, so never waits for one."""
    calls = [*sets] * -(-16 // len(sets))
    queueing, _ = wall_seconds(lambda: [fn(*args) is None for args in calls], torch.device("cuda"))
    samples = []
    for _ in range(3):
        start, end = torch.cuda.Event(enable_timing=True), torch.cuda.Event(enable_timing=True)
        spin_for_cycles(int(queueing * 3e9))
        start.record()
        for args in calls:
            fn(*args)
        end.record()
        end.synchronize()
        samples.append(start.elapsed_time(end) / 1e3 / len(calls))
    return samples


def sample_seconds(
    contenders: dict[str, Callable[..., Any]], sets: Sequence[Arguments], device: torch.device
) -> dict[str, list[float]]:
    """The times of calls of each contender, which must have been called before."""
    sample = _gpu_samples if device.type == "cuda" else _cpu_samples
    samples: dict[str, list[float]] = {name: [] for name in contenders}
    with torch.cuda.device(device if device.type == "cuda" else -1):
        for _ in range(_ROUNDS):
            for name, fn in contenders.items():
                samples[name] += sample(fn, sets)
    return samples


def median_seconds(
    contenders: dict[str, Callable[..., Any]], sets: Sequence[Arguments], device: torch.device
) -> dict[str, float]:
    samples = sample_seconds(contenders, sets, device)
    return {name: statistics.median(times) for name, times in samples.items()}


def copy_rate(device: torch.device) -> float:
    """The bytes read and written in a second by a large copy into memory that is already mapped."""
    source = torch.ones((2**28 if device.type == "cuda" else 2**26), device=device)
    target = source.clone()
    return 2 * source.nbytes / median_seconds({"copy": target.copy_}, [(source,)], device)["copy"]
