"""`qfuse replay` and `qfuse bench`."""

import argparse
import json
import os
from collections.abc import Sequence
from dataclasses import asdict
from typing import Any

from qfuse._base.errors import BadInput, CantRun
from qfuse._base.files import write_whole
from qfuse._cli import page, table
from qfuse._cli.progress import clear_progress
from qfuse._cli.subjects import Subject, any_failed, logged_graphs, user_function
from qfuse._cli.worker import Worker
from qfuse._tools.measure.outcome import Outcome


def replay(options: argparse.Namespace) -> int:
    return _run(logged_graphs([options.target], options), options)


def bench(options: argparse.Namespace) -> int:
    return _run([user_function(options)], options)


def check_writable(path: str | None, source: str) -> None:
    """Fails before the work is done, and not after."""
    if path is None:
        return
    if os.path.isdir(path) or not os.access(os.path.dirname(path) or ".", os.W_OK | os.X_OK):
        raise BadInput(f"can't write the file {path}")
    for given in (source, source.rpartition(":")[0]):
        if os.path.exists(path) and os.path.exists(given) and os.path.samefile(path, given):
            raise BadInput(f"{path} is the input, and would be lost")


def outcome_of(worker: Worker, job: str, subject: Subject, *args: Any) -> Outcome:
    try:
        return worker.run(job, subject, *args)  # type: ignore[no-any-return]
    except CantRun as error:
        return Outcome(error=str(error))
    finally:
        clear_progress()


def _run(subjects: Sequence[Subject], options: argparse.Namespace) -> int:
    check_writable(options.html, options.target)
    done: list[tuple[Subject, Outcome]] = []
    with Worker() as worker:
        for subject in subjects:
            done.append((subject, outcome_of(worker, "contest", subject, options.backends)))
            if not options.json:
                print(table.render(subject.title(), done[-1][1]), end="\n\n", flush=True)
    failures = [outcome.error is not None for _, outcome in done]
    if options.json:
        print(json.dumps({"graphs": [s.identity() | _as_json(o) for s, o in done]}, indent=1))
    elif len(done) > 1:
        print(f"{failures.count(False)} of {len(done)} graphs ran.")
    if options.html:
        sections = [(subject.title(), outcome) for subject, outcome in done]
        write_whole(options.html, page.render(options.target, sections))
    ours = [
        result for _, outcome in done for result in outcome.results if result.backend == "qfuse"
    ]
    return int(any_failed(failures, options) or not all(result.identical for result in ours))


def _as_json(outcome: Outcome) -> dict[str, Any]:
    fields, report = asdict(outcome), outcome.report
    del fields["report"], fields["verification"]
    fields["kernels"] = len(report.kernels) if report else None
    fields["fallbacks"] = len(report.fallbacks) if report else None
    return fields
