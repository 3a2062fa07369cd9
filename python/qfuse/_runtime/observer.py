"""What `explain` keeps of the programs that run."""

from collections.abc import Iterable, Sequence
from contextvars import ContextVar
from dataclasses import dataclass, field
from typing import Any, NamedTuple, Self

from torch.fx import Node

from qfuse import _native
from qfuse._base.report import Fallback, GraphBreak, Kernel, Report
from qfuse._graph.nodes import source_line

# `jit` records these calls, which run no kernel.
_METADATA = ("data", "shape", "storage_offset")


class RegionRun(NamedTuple):
    region: _native.Region
    operands: Sequence[Any]
    plan: _native.Plan
    # Why PyTorch ran it, if it did.
    reason: str | None


@dataclass
class Observer:
    """What runs inside a `with` block."""

    kernels: list[Kernel] = field(default_factory=list)
    fallbacks: list[Fallback] = field(default_factory=list)
    graphs: int = 0
    graph_breaks: list[GraphBreak] = field(default_factory=list)
    # The dispatch mode that sees what runs between Dynamo's graphs.
    mode: Any = None
    # How many programs are under way.
    running: int = 0

    def __enter__(self) -> Self:
        self._token = OBSERVER.set(self)
        _native.add_observers(1)
        return self

    def __exit__(self, *_error: object) -> None:
        _native.add_observers(-1)
        OBSERVER.reset(self._token)

    def report(self) -> Report:
        return Report(
            kernels=self.kernels,
            fallbacks=self.fallbacks,
            graphs=self.graphs,
            graph_breaks=[*dict.fromkeys(self.graph_breaks)],
        )

    def begin(self) -> None:
        self.running += 1

    def end(self, program: Any, runs: Iterable[tuple[Any, ...]] | None) -> None:
        """There are no `runs` if the program has given up, to be run in another way."""
        self.running -= 1
        if runs is None:
            return
        self.graphs += 1
        self.graph_breaks += program.graph_breaks
        for call in (call for call in program.unfused if call.is_work):
            self._note_fallback(call.name, call.origin, call.reason)
        for run in map(RegionRun._make, runs):
            if run.reason is None:
                self.note(run, program.nodes)
                continue
            for name, origin in run.region.work():
                self._note_fallback(name, program.nodes[origin], run.reason)

    def _note_fallback(self, name: str, node: Node, reason: str) -> None:
        if name not in _METADATA:
            self.fallbacks.append(Fallback(op=name, source_line=source_line(node), reason=reason))

    def note(self, run: RegionRun, nodes: Sequence[Node]) -> None:
        """A region has run as kernels."""
        for calls, read, written, code in run.region.kernels(run.plan):
            kernel = Kernel(
                target=run.region.target,
                ops=[name for name, _ in calls if name],
                source_lines=sorted({line for _, at in calls if (line := source_line(nodes[at]))}),
                bytes_read=read,
                bytes_written=written,
                code=code,
            )
            self.kernels.append(kernel)


OBSERVER: ContextVar[Observer | None] = ContextVar("qfuse_observer", default=None)
