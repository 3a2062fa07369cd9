"""Where a back end parts from eager, case by case: `python -m benchmarks.divergences`."""

import argparse
import runpy
from pathlib import Path

import torch

import qfuse
from benchmarks.workloads import WORKLOADS


def main() -> None:
    cases = runpy.run_path(str(Path(__file__).parents[1] / "tests/support/edge_cases.py"))["CASES"]
    parser = argparse.ArgumentParser(prog="python -m benchmarks.divergences", description=__doc__)
    parser.add_argument("names", nargs="*", default=["group_int4", "qat_int4", *cases])
    parser.add_argument("--backend", default="inductor")
    options = parser.parse_args()
    for name in options.names:
        torch.manual_seed(0)
        torch._dynamo.reset()
        workload = WORKLOADS.get(name)
        fn, args = (workload.fn, workload.inputs(128, 256, "cpu")) if workload else cases[name]()
        print(f"=== {name}", qfuse.verify(fn, *args, backend=options.backend), sep="\n", flush=True)


if __name__ == "__main__":
    main()
