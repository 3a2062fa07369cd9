"""Times each workload in eager, Inductor and qfuse, in one run: `python -m benchmarks`."""

import argparse
import json
import statistics
from collections.abc import Callable
from dataclasses import asdict, dataclass
from typing import Any

import torch
from torch.utils._pytree import tree_leaves

from benchmarks.algorithms import ALGORITHMS, COLUMN_LOOPS, UPDATES
from benchmarks.generated import generate
from benchmarks.layouts import LAYOUTS, ON_A_GPU
from benchmarks.recipes import LOOKUPS, RECIPES
from benchmarks.workloads import WORKLOADS, Workload
from qfuse import _native
from qfuse._tools.measure import timing
from qfuse._tools.measure.backends import compiled_with, warm_up
from qfuse._tools.measure.caches import empty_caches
from qfuse._tools.measure.contest import machine_of
from qfuse._torch.compare import count_differing
from qfuse._torch.copies import copied

KNOWN = WORKLOADS | ALGORITHMS | UPDATES | COLUMN_LOOPS | RECIPES | LOOKUPS | LAYOUTS | ON_A_GPU
RIVALS = ("eager", "aot_eager", "inductor", "qfuse-fast")
# What `--sweep` changes in each of its runs.
SWEEP: list[dict[str, int]] = [
    {"further": True},
    *({"rows": rows} for rows in (1, 16, 256, 32768)),
    *({"cols": cols} for cols in (768, 4099, 5504, 14336)),
]


@dataclass
class Result:
    seconds: float
    first_call_seconds: float
    differing: int


@dataclass
class Row:
    workload: str
    # The time to move the inputs (once for each pass) and the outputs at the copy rate.
    limit_seconds: float
    # Without the rivals that fail to compile it.
    results: dict[str, Result]


def measure(name: str, workload: Workload, options: argparse.Namespace, rate: float) -> Row:
    device = torch.device(options.device)
    torch.manual_seed(0)
    torch._dynamo.reset()
    sets = timing.rotation(
        lambda: workload.inputs(options.rows, options.cols, options.device), device
    )

    def first_call(fn: Callable[..., Any]) -> tuple[float, Any]:
        """With the results, what it leaves in its arguments."""
        args = copied(sets[0])
        torch.manual_seed(1)
        seconds, result = timing.first_seconds(lambda: fn(*args), device)
        return seconds, (result, args if workload.traffic else ())

    _, expected = first_call(workload.fn)
    contenders = {backend: compiled_with(workload.fn, backend) for backend in options.backends}
    first = {}
    for backend, fn in contenders.items():
        try:
            seconds, result = first_call(fn)
        except torch._dynamo.exc.BackendCompilerFailed:
            if backend.startswith("qfuse"):
                raise
        else:
            first[backend] = seconds, count_differing(result, expected)
    contenders = {backend: contenders[backend] for backend in first}
    times = timing.median_seconds(contenders, sets, device)
    before = _native.kernels_run()
    contenders["qfuse"](*sets[0])
    if _native.kernels_run() == before:
        raise SystemExit(f"{name}: no qfuse kernel ran, so its time would be eager's")
    moved = workload.passes * sum(x.nbytes for x in sets[0]) + sum(
        x.nbytes for x in tree_leaves(expected)
    )
    moved = workload.traffic(*sets[0]) if workload.traffic else moved
    return Row(name, moved / rate, {b: Result(times[b], *first[b]) for b in contenders})


def _columns(row: Row, backends: list[str], unit: float) -> dict[str, str]:
    def cell(backend: str, text: Callable[[Result], str]) -> str:
        return text(row.results[backend]) if backend in row.results else "fails"

    ours = row.results["qfuse"]
    cells = {
        "workload": row.workload.partition(":")[0],
        "limit": f"{row.limit_seconds / unit:.1f}",
    }
    cells |= {b: cell(b, lambda result: f"{result.seconds / unit:.1f}") for b in backends}
    cells["of copy"] = f"{row.limit_seconds / ours.seconds:.0%}"
    if "inductor" in backends:
        cells["vs inductor"] = cell("inductor", lambda its: f"{its.seconds / ours.seconds:.2f}x")
    compiled = [backend for backend in backends if backend != "eager"]
    cells |= {f"first s: {b}": cell(b, lambda r: f"{r.first_call_seconds:.3f}") for b in compiled}
    return cells | {f"differ: {b}": cell(b, lambda r: f"{r.differing:,}") for b in compiled}


def _print_line(cells: dict[str, str], remark: str = "") -> None:
    name, *rest = cells.items()
    print(
        f"{name[1]:22}",
        *(f"{cell:>{max(len(head), 8)}}" for head, cell in rest),
        remark,
        sep="  ",
        flush=True,
    )


def _summary(rows: list[Row]) -> str:
    shares = (row.limit_seconds / row.results["qfuse"].seconds for row in rows)
    parts = [f"{statistics.geometric_mean(shares):.0%} of the copy rate"]
    for rival in dict.fromkeys(b for row in rows for b in row.results if b != "qfuse"):
        both = [row.results for row in rows if rival in row.results]
        ratios = [results[rival].seconds / results["qfuse"].seconds for results in both]
        parts.append(f"{statistics.geometric_mean(ratios):.2f}x {rival} (least {min(ratios):.2f}x)")
    return ", ".join(parts)


def _parse() -> argparse.Namespace:
    parser = argparse.ArgumentParser(prog="python -m benchmarks", description=__doc__)
    parser.add_argument("workloads", nargs="*", metavar="WORKLOAD", help="all by default")
    parser.add_argument("--further", action="store_true", help="run the further recipes instead")
    parser.add_argument(
        "--algorithms", action="store_true", help="run the whole algorithms instead"
    )
    parser.add_argument("--updates", action="store_true", help="run the updates instead")
    parser.add_argument("--layouts", action="store_true", help="run the layouts instead")
    parser.add_argument("--seed", type=int, help="run recipes made at random from this instead")
    parser.add_argument("--count", type=int, default=40, help="how many of those")
    parser.add_argument("--device", default="cuda" if torch.cuda.is_available() else "cpu")
    parser.add_argument("--rows", type=int, default=4096)
    parser.add_argument("--cols", type=int, default=8192)
    parser.add_argument(
        "--sweep",
        action="store_true",
        help="run the further recipes, and then the workloads at eight other sizes",
    )
    parser.add_argument("--against", default="eager,inductor", help=f"any of {','.join(RIVALS)}")
    parser.add_argument("--json", metavar="FILE", help="also write the figures to FILE")
    options = parser.parse_args()
    options.backends = [*filter(None, options.against.split(",")), "qfuse"]
    for given, known in ((options.workloads, KNOWN), (options.backends[:-1], RIVALS)):
        if unknown := [name for name in given if name not in known]:
            parser.error(f"{unknown[0]!r} is not one of {', '.join(known)}")
    if options.sweep and (options.further or options.json):
        parser.error("--sweep makes several runs, so it takes neither --further nor --json")
    if options.device.startswith("cuda") and not torch.cuda.is_available():
        parser.error("PyTorch finds no CUDA device")
    return options


def run(options: argparse.Namespace) -> list[Row]:
    device = torch.device(options.device)
    rate = timing.copy_rate(device)
    on_gpu = device.type == "cuda"
    small = on_gpu or options.rows * options.cols < 2**22
    print(f"{machine_of(device)}, {options.rows} x {options.cols}")
    print(
        f"The copy rate is {rate / 1e9:,.1f} GB/s.",
        f"Times are in {'microseconds' if small else 'milliseconds'}.\n",
    )
    for backend in options.backends:
        warm_up(backend, device)
    rows: list[Row] = []
    groups = {"further": RECIPES, "algorithms": ALGORITHMS, "updates": UPDATES}
    groups["layouts"] = LAYOUTS | (ON_A_GPU if on_gpu else {})
    usual = next((group for flag, group in groups.items() if getattr(options, flag)), WORKLOADS)
    usual = usual if options.seed is None else generate(options.seed, options.count)
    for name, workload in ({name: KNOWN[name] for name in options.workloads} or usual).items():
        try:
            workload.fn(*workload.inputs(options.rows, options.cols, options.device))
        except (RuntimeError, ValueError):
            print(f"{name:22}  skipped: eager doesn't accept this size")
            continue
        rows.append(measure(name, workload, options, rate))
        cells = _columns(rows[-1], options.backends, 1e-6 if small else 1e-3)
        if len(rows) == 1:
            _print_line({head: head for head in cells})
        _print_line(cells, name.partition(":")[2])
    if rows:
        print("\nGeometric mean:", _summary(rows))
        shares = sorted(row.limit_seconds / row.results["qfuse"].seconds for row in rows)
        mean, tenth = statistics.mean(shares), shares[len(shares) // 10]
        print(
            f"Of the copy rate: mean {mean:.0%}, tenth percentile {tenth:.0%},",
            f"worst {shares[0]:.0%}",
        )
    if options.json:
        with open(options.json, "w") as file:
            json.dump({"copy_bytes_per_second": rate, "rows": [*map(asdict, rows)]}, file, indent=1)
    return rows


def sweep(options: argparse.Namespace) -> None:
    lines = []
    for change in SWEEP:
        if rows := run(argparse.Namespace(**vars(options) | change)):
            ((name, value),) = change.items()
            label = f"--{name}" if value is True else f"--{name} {value}"
            lines.append(f"{label:14}{len(rows):3} workloads: {_summary(rows)}")
        print()
    print(*lines, sep="\n")


def main() -> None:
    options = _parse()
    (sweep if options.sweep else run)(options)


if __name__ == "__main__":
    with empty_caches():
        main()
