"""What `explain` returns."""

import os
import textwrap
from collections import Counter
from dataclasses import dataclass, field


@dataclass(frozen=True, kw_only=True, order=True)
class SourceLine:
    """A line of the user's program."""

    file: str
    line: int
    text: str

    def __str__(self) -> str:
        return f"{os.path.basename(self.file)}:{self.line}  {self.text}".rstrip()


@dataclass(frozen=True, kw_only=True)
class Kernel:
    """One generated kernel: one pass over memory."""

    target: str
    """`avx512`, `avx2`, `portable`, or `cuda sm_90` and the like."""
    ops: list[str]
    """The ATen ops that it computes, in order."""
    source_lines: list[SourceLine]
    bytes_read: int
    bytes_written: int
    code: str = field(repr=False)
    """The generated code: CUDA C, or a schedule with its disassembly."""

    @property
    def bytes_moved(self) -> int:
        return self.bytes_read + self.bytes_written

    def __str__(self) -> str:
        counts = Counter(op.removeprefix("aten.") for op in self.ops)
        ops = ", ".join(op if count == 1 else f"{op} x{count}" for op, count in counts.items())
        head = f"{self.target}, reads {_size(self.bytes_read)}, writes {_size(self.bytes_written)}"
        body = [*textwrap.wrap(f"ops: {ops}", 94, subsequent_indent="     "), *self.source_lines]
        return "\n  ".join([head, *map(str, body)])


@dataclass(frozen=True, kw_only=True)
class Fallback:
    """One op that runs in PyTorch, an uncompiled function, or a CUDA graph that isn't captured."""

    op: str
    source_line: SourceLine | None
    reason: str

    def __str__(self) -> str:
        where = f"\n  {self.source_line}" if self.source_line else ""
        return f"{self.op}: {self.reason}{where}"


@dataclass(frozen=True, kw_only=True)
class GraphBreak:
    """A place where Dynamo stopped tracing, and ran Python eagerly."""

    source_line: SourceLine | None
    reason: str


@dataclass(frozen=True, kw_only=True, repr=False)
class Report:
    """What one call ran: the kernels and the fallbacks, each in order."""

    kernels: list[Kernel]
    fallbacks: list[Fallback]
    graphs: int
    """The graphs that Dynamo captured or `jit` replayed."""
    graph_breaks: list[GraphBreak] = field(default_factory=list)

    def __str__(self) -> str:
        counts = {"graph": self.graphs}
        counts |= {"graph break": len(self.graph_breaks)} if self.graph_breaks else {}
        counts |= {"kernel": len(self.kernels), "fallback": len(self.fallbacks)}
        parts = [", ".join(f"{n} {noun}{'' if n == 1 else 's'}" for noun, n in counts.items())]
        if self.graphs == 0 and not self.fallbacks and not self.graph_breaks:
            parts.append(
                "Nothing was captured, so the call ran eagerly. TORCH_LOGS=dynamo says why."
            )
        for each in self.graph_breaks:
            parts.append(
                f"graph break: {each.reason}" + f"\n  {each.source_line}" * bool(each.source_line)
            )
        by_reason: dict[str, list[Fallback]] = {}
        for fallback in self.fallbacks:
            by_reason.setdefault(fallback.reason, []).append(fallback)
        parts += [_group(reason, group) for reason, group in by_reason.items()]
        alike = Counter(map(str, self.kernels)).items()
        parts += [f"kernel {n}{_times(count)}: {text}" for n, (text, count) in enumerate(alike, 1)]
        return "\n\n".join(parts)

    __repr__ = __str__


def _times(count: int) -> str:
    return "" if count == 1 else f" x{count}"


def _group(reason: str, fallbacks: list[Fallback]) -> str:
    alike = Counter((each.op, each.source_line) for each in fallbacks).most_common()
    lines = [f"  {op}{_times(count)}  {line or ''}".rstrip() for (op, line), count in alike]
    return "\n".join([f"fallback{_times(len(fallbacks))}: {reason}", *lines])


def _size(count: int) -> str:
    for unit, size in (("GB", 10**9), ("MB", 10**6), ("kB", 10**3)):
        if count >= size:
            return f"{count / size:.1f} {unit}"
    return f"{count} B"
