"""Shows how qfuse's time and memory for a first call grow from 1,000 ops to 10,000."""

import resource
import time
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from multiprocessing import get_context

import torch
from torch import Tensor

import qfuse
from qfuse import _native


def chain(x: Tensor, ops: int) -> list[Tensor]:
    for n in range(ops // 4):
        x = (x * (1 + n / ops) + 0.3).round().clamp(-99, 99 + n)
    return [x]


def _fake_quantize(x: Tensor, n: int) -> Tensor:
    scale = x.abs().amax(-1, keepdim=True).clamp(min=1e-6) / (7 + n)
    return (x / scale).round().clamp(-8 - n, 7 + n) * scale


def reductions(x: Tensor, ops: int) -> list[Tensor]:
    for n in range(ops // 8):
        x = _fake_quantize(x, n)
    return [x]


def layers(x: Tensor, ops: int) -> list[Tensor]:
    weight = x.t() @ x / 512
    for n in range(ops // 9):
        x = _fake_quantize(x, n) @ weight
    return [x]


def side_by_side(x: Tensor, ops: int) -> list[Tensor]:
    return [_fake_quantize(x, n) for n in range(ops // 8)]


def search(x: Tensor, ops: int) -> list[Tensor]:
    best = x
    for n in range(ops // 5):
        best = torch.minimum(best, ((x * (n + 2)).round() - x).abs())
    return [best]


def column_loop(x: Tensor, ops: int) -> list[Tensor]:
    """Its tensor grows with its steps, to 2 MiB."""
    steps = ops // 10
    w, factor = x.view(-1, 1).repeat(1, steps), x.view(-1).repeat(2)[:steps]
    for i in range(steps):
        error = w[:, i] - w[:, i].round()
        w[:, i:] -= error[:, None] * factor[i:]
    return [w]


GRAPHS: list[Callable[[Tensor, int], list[Tensor]]] = [
    chain,
    reductions,
    layers,
    side_by_side,
    search,
    column_loop,
]


def first_call(graph: Callable[[Tensor, int], list[Tensor]], ops: int) -> tuple[float, float]:
    """Its seconds, and the MB by which it raises the peak memory of a new process."""
    x = torch.randn(8, 64)
    qfuse.jit(graph)(x, 20)
    peak, launches = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss, _native.kernels_run()
    start = time.perf_counter()
    qfuse.jit(graph)(x, ops)
    seconds = time.perf_counter() - start
    if _native.kernels_run() == launches:
        raise RuntimeError(f"{graph.__name__}: no qfuse kernel ran")
    return seconds, (resource.getrusage(resource.RUSAGE_SELF).ru_maxrss - peak) / 1e3


def main() -> None:
    print(f"{'graph':14}{'s at 1,000':>12}{'at 10,000':>11}{'ratio':>7}{'MB':>7}{'MB':>7}")
    with ProcessPoolExecutor(1, get_context("spawn"), max_tasks_per_child=1) as pool:
        for graph in GRAPHS:
            (short, least), (long, most) = pool.map(first_call, [graph] * 2, [1000, 10_000])
            times = f"{short:12.2f}{long:11.2f}{long / short:7.1f}"
            print(f"{graph.__name__:14}{times}{least:7.0f}{most:7.0f}", flush=True)


if __name__ == "__main__":
    main()
