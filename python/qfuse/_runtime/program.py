"""Turns an ATen graph into a callable: fused regions, with PyTorch's own ops between them."""

import functools
import operator
import sys
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

from torch.fx import Graph, Node
from torch.fx.node import map_arg

from qfuse import _native
from qfuse._base import settings as _settings
from qfuse._base.errors import describe
from qfuse._base.report import GraphBreak
from qfuse._calls import why_unfused
from qfuse._definitions import split_sums
from qfuse._graph.nodes import op_name
from qfuse._offsets import depend_on_offsets
from qfuse._partition import Region, not_worth_fusing, partition
from qfuse._rewrites import rewrite
from qfuse._runtime import faults as _faults
from qfuse._runtime.observer import OBSERVER, FusedRegion, Values, run_in_pytorch
from qfuse._torch.dialect import dialect_of

MODES = ("default", "fast")
_NO_GAIN = "alone among ops that PyTorch runs, it would save no pass over memory"


def check_mode(mode: str, modes: Sequence[str] = MODES) -> None:
    if mode not in modes:
        raise ValueError(f"qfuse has no mode {mode!r}: choose one of {', '.join(map(repr, modes))}")


def survey(graph: Graph, fast: bool) -> dict[Node, str]:
    """The calls that can't be fused, each with the reason."""
    dialect_on = functools.cache(lambda device: dialect_of(device, fast))
    reasons: dict[Node, str] = {}
    for node in (node for node in graph.nodes if node.op == "call_function"):
        if node.target is operator.getitem:
            source = node.all_input_nodes[0]
            reason = reasons.get(source) if source.op == "call_function" else "it reads an input"
        elif node.meta.get("must_run"):
            reason = "nothing reads its result, but it may raise"
        else:
            reason = why_unfused(node, dialect_on)
        reasons.update({node: reason} if reason else {})
    return reasons | depend_on_offsets(graph, reasons)


Step = Node | FusedRegion


def _fused(
    graph: Graph, constants: dict[Any, Any], fast: bool
) -> tuple[list[Step], dict[Node, str]]:
    """The steps of a graph, which it rewrites, and the reason for each call that isn't fused."""
    dialect_on = functools.cache(lambda device: dialect_of(device, fast))
    if not fast:
        split_sums(graph)
    rewrite(graph, constants, lambda node: why_unfused(node, dialect_on) is None)
    unfused = survey(graph, fast)
    calls = {node for node in graph.nodes if node.op == "call_function"}
    parts = partition(graph, calls - unfused.keys())
    if lone := dict.fromkeys(not_worth_fusing(parts, unfused), _NO_GAIN):
        unfused |= lone
        parts = partition(graph, calls - unfused.keys())
    steps = [
        FusedRegion(step, dialect_on(step.device)) if isinstance(step, Region) else step
        for step in parts
        if isinstance(step, Region) or step.op == "call_function"
    ]
    return steps, unfused


def _remember(graph: Graph) -> Callable[[], Graph]:
    """A way to have the graph again as it is now, whatever a rewrite leaves half done."""
    nodes = [(node, node.target, node.args, node.kwargs) for node in graph.nodes]

    def recall() -> Graph:
        copy = Graph()
        copies: dict[Node, Node] = {}
        for node, target, *arguments in nodes:
            args, kwargs = map_arg(arguments, copies.__getitem__)
            copies[node] = copy.create_node(node.op, target, args, kwargs, node.name)
            copies[node].meta = node.meta
        return copy

    return recall


class SoleRegion(NamedTuple):
    """A program that is one region: which inputs it takes, and which results are returned."""

    native: _native.Region
    operands: list[int]
    results: list[int]

    def run(self, inputs: Sequence[Any]) -> list[Any] | None:
        """The results, or `None` if the program's steps must deal with these inputs."""
        native, operands, results = self
        try:
            made = native.run([inputs[n] for n in operands])
        except RuntimeError:  # It has changed nothing.
            return None
        return None if made is None else [made[n] for n in results]


class Program:
    """A function of the graph's inputs. It empties their list, so that each is freed early."""

    def __init__(self, graph: Graph, constants: Mapping[Any, Any], fast: bool) -> None:
        # This has AOTAutograd pass the inputs as one list. Its wrappers copy only instance fields.
        self._boxed_call = True
        self.graph_breaks: list[GraphBreak] = []
        # A wrong setting is the user's error, and no fault.
        _settings.check()
        constants, as_traced = dict(constants), _remember(graph)
        try:
            steps, self.unfused = _fused(graph, constants, fast)
        except Exception as error:
            if _settings.is_strict():
                raise
            reason = f"a fault in the compiler: {describe(error)}"
            _faults.report("a graph", reason, set())
            graph = as_traced()
            self.unfused = {node: reason for node in graph.nodes if node.op == "call_function"}
            steps = [*self.unfused]
        self.graph = graph
        self.inputs: list[Node] = graph.find_nodes(op="placeholder")
        attributes = graph.find_nodes(op="get_attr", sort=False)
        self.constants = {node: constants[node.target] for node in attributes}
        output = graph.output_node()
        self.results: Any = output.args[0]
        # Each step, with the values that nothing reads after it.
        self.steps: list[tuple[Callable[[Values], None], list[Node]]] = []
        read_later = set(output.all_input_nodes)
        for step in reversed(steps):
            touched = (
                [step, *step.all_input_nodes]
                if isinstance(step, Node)
                else [*step.operands, *step.results]
            )
            run = functools.partial(run_in_pytorch, step) if isinstance(step, Node) else step
            self.steps.append((run, [node for node in touched if node not in read_later]))
            read_later.update(touched)
        self.steps.reverse()
        self.sole = self._sole_region(steps)
        _log("graph", lambda: graph.python_code("self").src)
        _log("regions", lambda: "\n".join(map(self._show, steps)))

    def _sole_region(self, steps: list[Step]) -> SoleRegion | None:
        if len(steps) != 1 or not isinstance(region := steps[0], FusedRegion):
            return None
        inputs = {node: n for n, node in enumerate(self.inputs)}
        made = {node: n for n, node in enumerate(region.results)}
        if not ({*region.operands} <= inputs.keys() and {*self.results} <= made.keys()):
            return None
        operands = [inputs[node] for node in region.operands]
        return SoleRegion(region.native, operands, [made[node] for node in self.results])

    def _show(self, step: Step) -> str:
        if isinstance(step, FusedRegion):
            return str(step)
        reason = f"  # {self.unfused[step]}" if step in self.unfused else ""
        return f"{step} = {op_name(step)}({', '.join(map(str, step.all_input_nodes))}){reason}"

    def __call__(self, inputs: list[Any]) -> Any:
        if (recording := OBSERVER.get()) is not None:
            recording.graphs += 1
            recording.graph_breaks += self.graph_breaks
            for node, reason in self.unfused.items():
                recording.note_fallback(node, reason)
        elif self.sole and (results := self.sole.run(inputs)) is not None:
            inputs.clear()
            return results
        values = dict(zip(self.inputs, inputs, strict=True))
        values.update(self.constants)
        inputs.clear()
        for run, spent in self.steps:
            run(values)
            for node in spent:
                del values[node]
        return [values[item] if isinstance(item, Node) else item for item in self.results]


def _log(stage: str, text: Callable[[], str]) -> None:
    if _settings.is_logged(stage):
        print(f"=== qfuse: {stage} ===", text(), sep="\n", file=sys.stderr)
