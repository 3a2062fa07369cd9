"""A part of a recorded graph, with eager's values as its inputs."""

import operator
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, fx

from qfuse._graph.nodes import ancestors, is_tensor, op_name, viewed
from qfuse._graph.typed import Values, run_in_pytorch
from qfuse._jit.split import extract
from qfuse._tools.measure.backends import compiled_with
from qfuse._torch.ops import OpOverload


def is_given(node: fx.Node) -> bool:
    """Whether a node is always an input: it can't be compiled, or wouldn't give the same again."""
    source = node.all_input_nodes[0] if node.target is operator.getitem else node
    op = source.target
    if not isinstance(op, OpOverload):
        return True
    is_random = torch.Tag.nondeterministic_seeded in op.tags
    return is_random or op is torch.ops.aten.lift_fresh_copy.default or "empty" in op.name()


def computes(node: fx.Node) -> bool:
    return viewed(node) is None and node.target is not operator.getitem


def within(root: fx.Node, depth: float) -> set[fx.Node]:
    """The root and what is up to this many ops before it. Views and tuples count for nothing."""
    left: dict[fx.Node, float] = {}
    waiting = [(root, depth)]
    while waiting:
        node, budget = waiting.pop()
        if not is_given(node) and left.get(node, 0) < budget:
            left[node] = budget
            spent = 1 if computes(node) else 0
            waiting += [(source, budget - spent) for source in node.all_input_nodes]
    return set(left)


@dataclass
class Cut:
    graph: fx.Graph
    inputs: list[Tensor]

    @staticmethod
    def of(members: set[fx.Node], outputs: Sequence[fx.Node], values: Values) -> "Cut":
        def is_input(node: fx.Node) -> bool:
            return node not in members and is_tensor(node)

        reached = ancestors(outputs, is_input)
        inputs = [node for node in values if node in reached and is_input(node)]
        graph = extract(outputs[0].graph, inputs, outputs)
        return Cut(graph, [values[node].detach() for node in inputs])

    @property
    def calls(self) -> list[fx.Node]:
        return [node for node in self.graph.nodes if node.op == "call_function"]

    @property
    def ops(self) -> list[str]:
        return [op_name(node) for node in self.calls if computes(node)]

    def values(self, run: Callable[[fx.Node, Values], None] = run_in_pytorch) -> Values:
        values = dict(zip(self.graph.find_nodes(op="placeholder"), self.inputs, strict=True))
        for node in self.calls:
            run(node, values)
        return values

    def eager(self, run: Callable[[fx.Node, Values], None] = run_in_pytorch) -> Tensor:
        """Its first result."""
        return self.values(run)[self.graph.output_node().all_input_nodes[0]]  # type: ignore[no-any-return]

    def compiled(self, backend: Any) -> list[Tensor] | None:
        """Its results under a back end, unless that fails."""
        forward = compiled_with(fx.GraphModule({}, self.graph).forward, backend)
        try:
            return [*forward(*self.inputs)]
        except Exception:
            return None
