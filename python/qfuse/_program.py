"""Turns an ATen graph into a callable: fused regions, with PyTorch's own ops between them."""

import functools
import operator
import os
import sys
import warnings
from collections.abc import Callable, Sequence
from contextvars import ContextVar
from dataclasses import dataclass, field
from typing import Any

import torch
from torch.fx import Graph, GraphModule, Node
from torch.fx.graph import _BoxedCodeGen
from torch.fx.node import map_arg

from qfuse import _native
from qfuse._calls import describe, op_name, source_line, tensors_of, why_unfused
from qfuse._dialect import dialect_of, really_running, target_of
from qfuse._partition import Region, partition, viewed
from qfuse._report import Fallback, Kernel
from qfuse._tracer import Call


@dataclass
class Recording:
    """What has run since `explain` began."""

    kernels: list[Kernel] = field(default_factory=list)
    fallbacks: list[Fallback] = field(default_factory=list)
    graphs: int = 0

    def note(self, region: "FusedRegion", operands: Sequence[Any]) -> None:
        plan = region.native.plan(operands)
        if plan.reason is not None:
            self.fallbacks += [
                _fallback(node, plan.reason) for node in region.nodes if _is_op(node)
            ]
        for positions, read, written, code in plan.kernels():
            nodes = dict.fromkeys(region.origins[position] for position in positions)
            lines = sorted({line for node in nodes if (line := source_line(node))})
            ops = [op_name(node) for node in nodes if _is_op(node)]
            self.kernels.append(
                Kernel(
                    target=region.target,
                    ops=ops,
                    source_lines=lines,
                    bytes_read=read,
                    bytes_written=written,
                    code=code,
                )
            )


RECORDING: ContextVar[Recording | None] = ContextVar("qfuse_recording", default=None)


def _is_op(node: Node) -> bool:
    """Whether a node touches tensors. Arithmetic on sizes and tuple indexing don't."""
    if node.op != "call_function" or node.target is operator.getitem:
        return False
    sources = node.all_input_nodes
    if op_name(node) == "aten._local_scalar_dense" and sources[0].op == "placeholder":
        # This is how a Python float that varies reaches the graph.
        return tensors_of(sources[0])[0].device.type != "cpu"
    return not op_name(node).startswith("aten.sym_") and any(map(tensors_of, [node, *sources]))


def _fallback(node: Node, reason: str) -> Fallback:
    return Fallback(op=op_name(node), source_line=source_line(node), reason=reason)


class FusedRegion:
    """A region as one call. PyTorch runs it, op by op, for operands that qfuse declines."""

    def __init__(self, region: Region, number: int, dialect: _native.Dialect) -> None:
        self.__name__ = self.__qualname__ = f"fused_{number}"
        self.nodes, self.operands, self.results = region.nodes, region.operands, region.results
        self.target = target_of(region.device)
        position = {node: n for n, node in enumerate(self.operands)}
        self.calls: list[Call] = []
        self.origins: list[Node] = []
        for node in self.nodes:
            calls = describe(node, position.__getitem__, len(self.operands) + len(self.calls))
            self.calls += calls
            self.origins += [node] * len(calls)
            position[node] = len(self.operands) + len(self.calls) - 1
        self.returned = [position[node] for node in self.results]
        self.native = _native.Region(self.calls, self.returned, dialect, self.target, region.device)

    def __call__(self, *operands: Any) -> list[Any]:
        if (recording := RECORDING.get()) is not None:
            recording.note(self, operands)
        results = self.native.run(operands)
        return self._run_in_pytorch(operands) if results is None else results

    def _run_in_pytorch(self, operands: Sequence[Any]) -> list[Any]:
        plan = self.native.plan(operands)
        if plan.fault:
            if os.environ.get("QFUSE_STRICT") == "1":
                raise RuntimeError(f"qfuse can't compile a region: {plan.reason}")
            warnings.warn(f"qfuse runs a region in PyTorch: {plan.reason}", stacklevel=1)
        values = dict(zip(self.operands, operands, strict=True))
        for node in self.nodes:
            args, kwargs = map_arg((node.args, node.kwargs), values.__getitem__)
            values[node] = node.target(*args, **kwargs)  # type: ignore[operator]
        return [values[node] for node in self.results]


def _inline_constants(module: GraphModule) -> None:
    """Spells `torch.tensor(3)` as a number, so that its value can simplify the kernel."""
    for node in module.graph.find_nodes(
        op="call_function", target=torch.ops.aten.lift_fresh_copy.default
    ):
        source = node.all_input_nodes[0]
        constant = getattr(module, str(source.target), None) if source.op == "get_attr" else None
        if type(constant) is torch.Tensor and constant.numel() == 1 and not constant.is_complex():
            with really_running():
                node.args = (list(constant.shape), constant.item())
            node.target = torch.ops.aten.full.default
            node.kwargs = {"dtype": constant.dtype, "device": constant.device}


def _survey(
    graph: Graph, dialect_on: Callable[[torch.device], _native.Dialect]
) -> dict[Node, str | None]:
    """For each call, why it can't be fused."""
    reasons: dict[Node, str | None] = {}
    for node in (node for node in graph.nodes if node.op == "call_function"):
        if node.target is operator.getitem:
            reasons[node] = reasons.get(node.all_input_nodes[0], "it reads an input")
        else:
            reasons[node] = why_unfused(node, dialect_on)
    return reasons


def build(module: GraphModule, fast: bool) -> Callable[[list[Any]], Any]:
    """A function of the graph's inputs. It empties their list, so that each is freed early."""
    _inline_constants(module)
    dialect_on = functools.cache(lambda device: dialect_of(device, fast))
    reasons = _survey(module.graph, dialect_on)
    graph = Graph()
    graph.set_codegen(_BoxedCodeGen())
    copies: dict[Node, Node] = {}
    fallbacks = []
    steps = partition(module.graph, {node for node, reason in reasons.items() if reason is None})
    for number, step in enumerate(steps):
        if isinstance(step, Region):
            fused = FusedRegion(step, number, dialect_on(step.device))
            call = graph.call_function(fused, tuple(copies[node] for node in step.operands))
            for position, node in enumerate(step.results):
                copies[node] = graph.call_function(operator.getitem, (call, position))
        else:
            copies[step] = graph.node_copy(step, copies.__getitem__)
            if (reason := reasons.get(step)) and _is_op(step) and viewed(step) is None:
                fallbacks.append(_fallback(step, reason))
    program = GraphModule(module, graph)
    _log(module, program, fallbacks)
    forward = program.forward

    def run(inputs: list[Any]) -> Any:
        if (recording := RECORDING.get()) is not None:
            recording.graphs += 1
            recording.fallbacks += fallbacks
        return forward(inputs)

    run._boxed_call = True  # type: ignore[attr-defined]
    return run


def _log(captured: GraphModule, program: GraphModule, fallbacks: list[Fallback]) -> None:
    wanted = {stage.strip() for stage in os.environ.get("QFUSE_LOG", "").split(",")}
    if wanted & {"1", "all", "graph"}:
        print("=== qfuse: graph ===", captured.code, sep="\n", file=sys.stderr)
    if wanted & {"1", "all", "regions"}:
        print("=== qfuse: regions ===", program.code, *fallbacks, sep="\n", file=sys.stderr)
