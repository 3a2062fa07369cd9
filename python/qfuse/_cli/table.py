"""An outcome as a table of text."""

import textwrap

from qfuse._base.errors import printable
from qfuse._tools.measure.outcome import Outcome, Result

HEADINGS = ("back end", "time", "spread", "speed-up", "GB/s", "of copy", "first call", "differing")


def duration(seconds: float) -> str:
    for unit, size in (("s", 1.0), ("ms", 1e-3)):
        if seconds >= size * 0.9995:
            return f"{seconds / size:#.3g}".removesuffix(".") + f" {unit}"
    return f"{seconds * 1e6:.1f} us"


def limit_seconds(outcome: Outcome) -> float:
    """The time to copy the bytes of the inputs and the results."""
    return (outcome.bytes_moved or 0) / (outcome.copy_bytes_per_second or 1)


def cells(result: Result, outcome: Outcome) -> list[str]:
    """Speed-up is over eager, or over the first back end if eager wasn't timed."""
    if not result.seconds:
        return [result.backend, *["-"] * (len(HEADINGS) - 2), "failed"]
    timed = {other.backend: other.seconds for other in outcome.results if other.seconds}
    return [
        result.backend,
        duration(result.seconds),
        f"{(result.spread_seconds or 0) / result.seconds:.0%}",
        f"{timed.get('eager', next(iter(timed.values()))) / result.seconds:.2f}x",
        f"{(outcome.bytes_moved or 0) / result.seconds / 1e9:,.1f}",
        f"{limit_seconds(outcome) / result.seconds:.0%}",
        duration(result.first_call_seconds or 0),
        "none" if result.identical else f"{result.differing:,} of {outcome.elements:,}",
    ]


def remarks(outcome: Outcome) -> list[str]:
    lines = [f"{r.backend} failed: {r.error}" for r in outcome.results if r.error]
    if report := outcome.report:
        kernels, left = len(report.kernels), len(report.fallbacks)
        lines.append(
            f"qfuse ran {kernels} kernel{'s' * (kernels != 1)} and left "
            f"{left} op{'s' * (left != 1)} to PyTorch."
            if report.graphs
            else "Dynamo gave qfuse nothing to compile, so its time is eager's."
        )
    if outcome.copy_bytes_per_second:
        lines.append(
            f"A call moves {(outcome.bytes_moved or 0) / 1e6:,.2f} MB, and a large copy runs at "
            f"{outcome.copy_bytes_per_second / 1e9:,.1f} GB/s ({outcome.machine})."
        )
    return lines


def _wrapped(text: str) -> list[str]:
    return textwrap.wrap(
        printable(text), 100, initial_indent="  ", subsequent_indent="    ", break_on_hyphens=False
    )


def heading(title: str, outcome: Outcome) -> list[str]:
    notes = [f"assumed: {note}" for note in outcome.assumed]
    notes += [f"can't run: {outcome.error}"] if outcome.error else []
    return [title, *(line for note in notes for line in _wrapped(note))]


def render(title: str, outcome: Outcome) -> str:
    lines = heading(title, outcome)
    if outcome.results:
        rows = [HEADINGS, *(cells(result, outcome) for result in outcome.results)]
        widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
        lines.append("")
        for name, *rest in rows:
            lines.append("  ".join(["", name.ljust(widths[0]), *map(str.rjust, rest, widths[1:])]))
        lines += ["", *(line for remark in remarks(outcome) for line in _wrapped(remark))]
    return "\n".join(lines)
