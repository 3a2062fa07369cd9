"""`qfuse verify`."""

import argparse
import json
from dataclasses import asdict
from typing import Any

from qfuse._base.files import write_whole
from qfuse._base.verification import Verification
from qfuse._cli import table
from qfuse._cli.subjects import any_failed, either_kind, warn
from qfuse._cli.timed import check_writable, outcome_of
from qfuse._cli.worker import Worker


def run(options: argparse.Namespace) -> int:
    check_writable(options.repro, options.target)
    subjects, entries, failures = either_kind(options), [], []
    reports: list[Verification] = []
    with Worker() as worker:
        for subject in subjects:
            outcome = outcome_of(worker, "verify", subject, options.backend)
            report = outcome.verification
            failures.append(outcome.error is not None)
            reports += [report] if report else []
            entry = subject.identity() | {"assumed": outcome.assumed, "error": outcome.error}
            entries.append(entry | _as_json(report))
            if not options.json:
                print(*table.heading(subject.title(), outcome), sep="\n", end="\n\n")
                print(f"{report}\n\n" if report else "", end="", flush=True)
    if options.json:
        print(json.dumps({"graphs": entries}, indent=1))
    if options.repro:
        found = next((report.divergence for report in reports if report.divergence), None)
        if found:
            write_whole(options.repro, found.script)
        warn(
            f"wrote {options.repro}"
            if found
            else "no op was found to diverge: no script is written"
        )
    return int(any_failed(failures, options) or not all(report.identical for report in reports))


def _as_json(report: Verification | None) -> dict[str, Any]:
    if report is None:
        return {"backend": None, "identical": None, "comparisons": [], "divergence": None}
    fields: dict[str, Any] = asdict(report) | {"identical": report.identical}
    if report.divergence:
        del fields["divergence"]["script"]
    return fields
