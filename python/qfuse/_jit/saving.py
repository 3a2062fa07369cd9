"""Chooses what a forward pass keeps for its backward pass.

Eager keeps what the backward ops read. It may hold less memory to keep what those ops make of it,
such as a mask, or to keep what it was computed from, which a fused kernel repeats for nearly
nothing. An input may change before the backward pass, so it is kept only where eager reads it then.
To compute from it, a copy is kept.
"""

import math
from collections.abc import Callable, Container, Mapping, Sequence
from dataclasses import dataclass

import torch
from torch import fx

from qfuse._graph.nodes import ancestors, is_tensor, owner_of, tensors_of, viewed
from qfuse._jit.split import has_effect


@dataclass
class Saving:
    forward: set[fx.Node]
    unfused: Container[fx.Node]
    # As for `Backward.inputs`.
    inputs: Mapping[fx.Node, fx.Node]
    results: set[fx.Node]

    def choose(self, graph: fx.Graph, roots: Sequence[fx.Node]) -> dict[fx.Node, fx.Node]:
        """The nodes that the backward pass starts from, each with the node that is kept for it."""
        eagers = self._frontier(roots, lambda node: node in self.forward)
        # The caller can change these too.
        shared = {*self.inputs, *(eagers & {*map(owner_of, self.results)})}
        small = max(map(_bytes, self.forward), default=0) // 8

        def is_dear(node: fx.Node) -> bool:
            is_start = node.op == "placeholder" or node in self.unfused or node in shared
            return node in self.forward and (is_start or _bytes(node) <= small)

        early = self._computable_early(graph, shared)
        choices = eagers, self._frontier(roots, early.__contains__), self._frontier(roots, is_dear)
        chosen = min(choices, key=lambda nodes: sum(map(_bytes, nodes - shared)))
        saved = [node for node in graph.nodes if node in chosen]
        return {node: self._kept_for(node) for node in saved}

    def _frontier(
        self, roots: Sequence[fx.Node], can_keep: Callable[[fx.Node], bool]
    ) -> set[fx.Node]:
        def stop(node: fx.Node) -> bool:
            return node in self.inputs or (can_keep(node) and is_tensor(node) and not viewed(node))

        return set(filter(stop, ancestors(roots, stop)))

    def _computable_early(self, graph: fx.Graph, shared: set[fx.Node]) -> set[fx.Node]:
        """The forward nodes, and the backward ones that depend on no tangent and on nothing
        shared."""
        late, early = set(shared), set(self.forward)
        for node in graph.nodes:
            sources = node.all_input_nodes
            if node in self.forward:
                late.update([node] * (viewed(node) in late))
            elif not (self._can_move(node) and late.isdisjoint(sources)):
                late.add(node)
            elif not early.isdisjoint(sources):
                early.add(node)
        return early

    def _can_move(self, node: fx.Node) -> bool:
        return node.op == "call_function" and node not in self.unfused and not has_effect(node)

    def _kept_for(self, node: fx.Node) -> fx.Node:
        if node in self.inputs or node.op != "placeholder":
            return self.inputs.get(node, node)
        with node.graph.inserting_after(node):
            copy = node.graph.call_function(torch.ops.aten.clone.default, (node,))
        copy.meta.update(node.meta)
        return copy


def _bytes(node: fx.Node) -> int:
    return sum(math.prod(t.shape) * t.dtype.itemsize for t in tensors_of(node))
