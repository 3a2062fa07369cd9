"""What the worker does for the commands."""

import functools
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import torch

import qfuse
from qfuse._base.errors import CantRun, describe
from qfuse._cli import functions
from qfuse._cli.progress import show_progress
from qfuse._cli.subjects import LoggedGraph, Subject
from qfuse._tools.logs.devices import parse_device
from qfuse._tools.logs.inputs import make_inputs
from qfuse._tools.logs.prepare import prepare
from qfuse._tools.logs.script import script
from qfuse._tools.measure.backends import check_backends
from qfuse._tools.measure.contest import Contest
from qfuse._tools.measure.outcome import Outcome
from qfuse._torch import dynamo


@dataclass
class _Ready:
    fn: Callable[..., Any]
    args: tuple[Any, ...]
    device: torch.device
    assumed: list[str]
    advice: str = ""


def _ready(subject: Subject) -> _Ready:
    if isinstance(subject, LoggedGraph):
        # The graph was whole when it was logged, so it stays whole.
        dynamo.config.capture_scalar_outputs = True
        dynamo.config.capture_dynamic_output_shape_ops = True
        rebuilt = prepare(subject.graph, subject.overrides)
        args = make_inputs(rebuilt.inputs)
        return _Ready(rebuilt.module, args, rebuilt.device, rebuilt.assumed, rebuilt.advice)
    device, fn = parse_device(subject.device), functions.load(subject)
    if isinstance(fn, torch.nn.Module):
        fn.to(device)
    return _Ready(fn, make_inputs(functions.describe_inputs(fn, subject, device)), device, [])


def contest(subject: Subject, backends: Sequence[str]) -> Outcome:
    progress = functools.partial(show_progress, subject.title())
    progress("preparing")
    if isinstance(subject, LoggedGraph):
        check_backends(*backends)
    ready = _ready(subject)
    # A user's file may have registered one.
    check_backends(*backends)
    try:
        outcome = Contest(ready.fn, ready.args, ready.device).run(backends, progress)
    except CantRun as error:
        outcome = Outcome(error=str(error) + ready.advice)
    outcome.assumed[:0] = ready.assumed
    return outcome


def explain(subject: Subject, mode: str) -> Outcome:
    ready = _ready(subject)
    try:
        with torch.no_grad():
            report = qfuse.explain(ready.fn, *ready.args, mode=mode)
    except Exception as error:
        return Outcome(ready.assumed, error=describe(error))
    return Outcome(ready.assumed, report=report)


def verify(subject: Subject, backend: str) -> Outcome:
    show_progress(subject.title(), f"verifying {backend}")
    ready = _ready(subject)
    check_backends(backend)
    try:
        return Outcome(
            ready.assumed, verification=qfuse.verify(ready.fn, *ready.args, backend=backend)
        )
    except Exception as error:
        return Outcome(ready.assumed, error=describe(error) + ready.advice)


def write_script(subject: LoggedGraph) -> str:
    return script(prepare(subject.graph, subject.overrides), subject.title())
