"""What `verify` returns."""

import textwrap
from dataclasses import dataclass, field

from qfuse._base.report import SourceLine


@dataclass(frozen=True, kw_only=True)
class Comparison:
    """A back end beside eager on one set of inputs."""

    inputs: str
    """`given`, or the kind of hard values that were planted in them."""
    elements: int = 0
    differing: int = 0
    most_steps: int | None = None
    """The widest gap, counted in values of the dtype. A NaN beside a number has none."""
    unsteady: int = 0
    """Further elements that differ where eager's own bits aren't defined. They don't count."""
    error: str | None = None
    """How the back end failed."""
    skipped: str | None = None
    """Why eager refused these inputs."""

    def __str__(self) -> str:
        text = f"{self.differing:,} of {self.elements:,} elements differ"
        if self.most_steps:
            text += f", by up to {self.most_steps:,} step{'s' * (self.most_steps != 1)}"
        text = text if self.differing else "identical"
        if self.unsteady:
            text += f" (apart from {self.unsteady:,} that eager leaves undefined)"
        text = f"skipped, as eager refuses them: {self.skipped}" if self.skipped else text
        return f"{self.inputs:12}{f'failed: {self.error}' if self.error else text}"


@dataclass(frozen=True, kw_only=True)
class Divergence:
    """The first op whose result differs, as reproduced on a cut-down graph."""

    op: str
    source_line: SourceLine | None
    inputs: str
    index: list[int]
    """One offending element of the op's result."""
    expected: str
    actual: str
    """Eager's value and the back end's, in decimal and in hex."""
    cause: str | None
    ops: list[str]
    """The ops of the cut-down graph."""
    script: str = field(repr=False)
    """That graph and its inputs, as a Python file that needs only PyTorch."""


@dataclass(frozen=True, kw_only=True, repr=False)
class Verification:
    backend: str
    comparisons: list[Comparison]
    divergence: Divergence | None

    @property
    def identical(self) -> bool:
        return not any(c.differing or c.error for c in self.comparisons)

    def __str__(self) -> str:
        verdict = "is identical to" if self.identical else "differs from"
        lines = [f"{self.backend} {verdict} eager.", "", *(f"  {c}" for c in self.comparisons)]
        if found := self.divergence:
            where = found.source_line
            lines += ["", f"The first op that diverges, on the {found.inputs} inputs: {found.op}"]
            lines += [f"  {where.file}:{where.line}", f"    {where.text}"] if where else []
            width = max(len(self.backend), len("eager")) + 2
            lines += [f"  element {found.index}", f"    {'eager':{width}}{found.expected}"]
            lines += [f"    {self.backend:{width}}{found.actual}"]
            notes = [f"likely cause: {found.cause}"] if found.cause else []
            for note in [*notes, f"reproduced on a graph cut down to: {', '.join(found.ops)}"]:
                lines += textwrap.wrap(note, 100, initial_indent="  ", subsequent_indent="    ")
        elif any(c.differing for c in self.comparisons):
            lines += ["", "No part of its ATen graph reproduces that alone, so no op is named."]
        return "\n".join(lines)

    __repr__ = __str__
