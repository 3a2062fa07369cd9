"""A region as one call, and the record of calls that `explain` keeps."""

from collections.abc import Sequence
from contextvars import ContextVar
from dataclasses import dataclass, field
from typing import Any, Self

import torch
from torch.fx import Node
from torch.fx.node import map_arg

from qfuse import _native
from qfuse._base.report import Fallback, GraphBreak, Kernel, Report
from qfuse._calls import describe
from qfuse._graph.nodes import is_op, op_name, source_line, viewed
from qfuse._partition import Region
from qfuse._runtime import faults as _faults
from qfuse._torch.dialect import target_of
from qfuse._tracer import Call

Values = dict[Node, Any]

# Tracing may have seen other strides than these. Eager's `reshape` would then have copied.
_RESHAPES: dict[Any, Any] = dict.fromkeys(
    (torch.ops.aten.view.default, torch.ops.aten._unsafe_view.default), torch.Tensor.reshape
)
# `jit` records these calls, which run no kernel.
_METADATA = ("data", "shape", "storage_offset", "count_writes")


def run_in_pytorch(node: Node, values: Values) -> None:
    args, kwargs = map_arg((node.args, node.kwargs), values.__getitem__)
    op: Any = _RESHAPES.get(node.target, node.target)
    values[node] = op(*args, **kwargs)


class FusedRegion:
    """PyTorch runs the region, op by op, for operands that qfuse declines."""

    def __init__(self, region: Region, dialect: _native.Dialect) -> None:
        self.nodes, self.operands, self.results = region.nodes, region.operands, region.results
        self.target = target_of(region.device)
        position = {node: n for n, node in enumerate(self.operands)}
        self.calls: list[Call] = []
        self.origins: list[Node] = []
        self.reported: set[str] = set()
        for node in self.nodes:
            calls = describe(node, position.__getitem__, len(self.operands) + len(self.calls))
            self.calls += calls
            self.origins += [node] * len(calls)
            position[node] = len(self.operands) + len(self.calls) - 1
        self.returned = [position[node] for node in self.results]
        self.native = _native.Region(self.calls, self.returned, dialect, self.target, region.device)

    def __call__(self, values: Values) -> None:
        operands = [values[node] for node in self.operands]
        if (recording := OBSERVER.get()) is not None:
            recording.note(self, operands)
        try:
            results = self.native.run(operands)
        except _native.Fault as fault:
            _faults.report("a region", str(fault), self.reported)
            if recording is not None:
                recording.retract(self, operands, str(fault))
            results = None
        except RuntimeError:
            # If a check has failed, such as on an index, eager has its own error for that.
            self._run_unfused(operands)
            raise
        if results is None:
            results = self._run_unfused(operands)
        values.update(zip(self.results, results, strict=False))

    def _run_unfused(self, operands: Sequence[Any]) -> list[Any]:
        plan = self.native.plan(operands)
        if plan.fault:
            _faults.report("a region", str(plan.reason), self.reported)
        values = dict(zip(self.operands, operands, strict=True))
        for node in self.nodes:
            run_in_pytorch(node, values)
        return [values[node] for node in self.results]

    def __str__(self) -> str:
        results, operands, nodes = (
            ", ".join(map(str, part)) for part in (self.results, self.operands, self.nodes)
        )
        return f"{results} = fused({operands}) for {self.target}: {nodes}"


@dataclass
class Observer:
    """What runs inside a `with` block."""

    kernels: list[Kernel] = field(default_factory=list)
    fallbacks: list[Fallback] = field(default_factory=list)
    graphs: int = 0
    graph_breaks: list[GraphBreak] = field(default_factory=list)
    # The dispatch mode that sees what runs between Dynamo's graphs.
    mode: Any = None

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

    def note_fallback(self, node: Node, reason: str) -> None:
        if is_op(node) and viewed(node) is None and op_name(node) not in _METADATA:
            self.fallbacks.append(
                Fallback(op=op_name(node), source_line=source_line(node), reason=reason)
            )

    def retract(self, region: FusedRegion, operands: Sequence[Any], reason: str) -> None:
        """The kernels that were last noted couldn't be launched."""
        del self.kernels[len(self.kernels) - len(region.native.plan(operands).kernels()) :]
        for node in region.nodes:
            self.note_fallback(node, reason)

    def note(self, region: FusedRegion, operands: Sequence[Any]) -> None:
        plan = region.native.plan(operands)
        if plan.reason is not None:
            for node in region.nodes:
                self.note_fallback(node, plan.reason)
        for positions, read, written, code in plan.kernels():
            nodes = dict.fromkeys(region.origins[position] for position in positions)
            kernel = Kernel(
                target=region.target,
                ops=[op_name(node) for node in nodes if is_op(node)],
                source_lines=sorted({line for node in nodes if (line := source_line(node))}),
                bytes_read=read,
                bytes_written=written,
                code=code,
            )
            self.kernels.append(kernel)


OBSERVER: ContextVar[Observer | None] = ContextVar("qfuse_recording", default=None)
