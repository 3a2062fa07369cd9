"""`qfuse explain`."""

import argparse
import json
from dataclasses import asdict

from qfuse._cli import table
from qfuse._cli.subjects import any_failed, either_kind
from qfuse._cli.timed import outcome_of
from qfuse._cli.worker import Worker


def run(options: argparse.Namespace) -> int:
    subjects, entries, failures = either_kind(options), [], []
    with Worker() as worker:
        for subject in subjects:
            outcome = outcome_of(worker, "explain", subject, options.mode)
            failures.append(outcome.error is not None)
            plan = asdict(outcome.report) if outcome.report else {}
            entries.append(
                subject.identity()
                | {"assumed": outcome.assumed, "error": outcome.error}
                | {key: plan.get(key, []) for key in ("kernels", "fallbacks")}
            )
            if not options.json:
                print(*table.heading(subject.title(), outcome), sep="\n", end="\n\n")
                kernels = outcome.report.kernels if outcome.report and options.code else []
                for part in filter(None, [outcome.report, *(kernel.code for kernel in kernels)]):
                    print(part, end="\n\n", flush=True)
    if options.json:
        print(json.dumps({"graphs": entries}, indent=1))
    return int(any_failed(failures, options))
