"""Times a CPU quantizer on more and more threads, for one long row and for many short ones."""

import os

import torch

from benchmarks.workloads import per_token_fp8
from qfuse import _native, jit
from qfuse._tools.measure import timing
from qfuse._tools.measure.contest import machine_of
from qfuse._torch.compare import is_identical

ELEMENTS = 2**25


def main() -> None:
    cpu, cores = torch.device("cpu"), len(os.sched_getaffinity(0))
    counts = sorted({cores, *(2**n for n in range(cores.bit_length()))})
    print(f"{machine_of(cpu)}, per_token_fp8 on {ELEMENTS:,} elements, in milliseconds\n")
    print(f"{'threads':>16}", *(f"{count:8}" for count in counts))
    for rows in (1, 4096, 2**18):
        x, fused = torch.randn(rows, ELEMENTS // rows).bfloat16(), jit(per_token_fp8)
        expected, times = per_token_fp8(x), []
        fused(x)
        for count in counts:
            torch.set_num_threads(count)
            before = _native.kernels_run()
            if not all(map(is_identical, fused(x), expected)) or _native.kernels_run() == before:
                raise SystemExit(f"on {count} threads, no kernel ran or the result differs")
            times.append(timing.median_seconds({"qfuse": fused}, [(x,)], cpu)["qfuse"])
        print(f"{rows} x {x.shape[1]}".rjust(16), *(f"{time * 1e3:8.2f}" for time in times))


if __name__ == "__main__":
    main()
