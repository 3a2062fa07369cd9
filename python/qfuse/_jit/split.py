"""Cuts a tape into the graphs that are run: the forward pass and, if there is one, the backward."""

import math
from collections.abc import Callable, Container, Iterable, Sequence
from dataclasses import dataclass

import torch
from torch import fx

from qfuse._jit.recorder import Expectation
from qfuse._nodes import is_tensor, tensors_of, viewed

aten = torch.ops.aten


def has_effect(node: fx.Node) -> bool:
    op = node.target
    if not isinstance(op, torch._ops.OpOverload):
        return isinstance(op, Expectation) or "." in getattr(op, "__name__", "")
    acts = op._schema.is_mutable or not op._schema.returns or op.namespace != "aten"
    return acts or torch.Tag.nondeterministic_seeded in op.tags


def ancestors(
    roots: Iterable[fx.Node], stop: Callable[[fx.Node], bool] = lambda _: False
) -> set[fx.Node]:
    """The roots and what they are computed from, as far as the nodes that `stop` picks."""
    found: set[fx.Node] = set()
    waiting = [*roots]
    while waiting:
        if (node := waiting.pop()) not in found:
            found.add(node)
            waiting += [] if stop(node) else node.all_input_nodes
    return found


def extract(
    whole: fx.Graph,
    inputs: Sequence[fx.Node],
    outputs: Sequence[fx.Node | None],
    effects: Iterable[fx.Node] = (),
) -> fx.Graph:
    """The part of a graph that gives these outputs from these inputs."""
    graph = fx.Graph()
    needed = ancestors([*filter(None, outputs), *effects], set(inputs).__contains__)
    images: dict[fx.Node, fx.Node] = {}
    for node in inputs:
        images[node] = graph.placeholder(node.name)
        images[node].meta.update(node.meta)
    for node in whole.nodes:
        if node in needed and node not in images:
            images[node] = graph.node_copy(node, images.__getitem__)
    graph.output([node and images[node] for node in outputs])
    return graph


def _bytes(node: fx.Node) -> int:
    return sum(math.prod(t.shape) * t.dtype.itemsize for t in tensors_of(node))


@dataclass
class Saving:
    """Chooses what the forward pass keeps for the backward.

    Eager keeps what the backward ops read. Computing that again from earlier values is nearly free
    in a fused kernel, and is chosen where it holds less memory.
    """

    forward: set[fx.Node]
    unfused: Container[fx.Node]
    # The inputs that live on anyway, and those that the call writes to.
    parameters: set[fx.Node]
    written: set[fx.Node]

    def choose(
        self, graph: fx.Graph, roots: Sequence[fx.Node | None]
    ) -> tuple[list[fx.Node], list[fx.Node]]:
        """The nodes that the backward pass starts from, and the node that is kept for each."""
        small = max(map(_bytes, self.forward), default=0) // 8

        def is_kept(node: fx.Node) -> bool:
            is_dear = node.op == "placeholder" or node in self.unfused or _bytes(node) <= small
            return is_tensor(node) and viewed(node) is None and is_dear

        eagers = self._frontier(roots, lambda node: viewed(node) is None)
        earlier = self._frontier(roots, is_kept)
        # An input that eager doesn't keep may be written before the backward pass.
        inputs = {node for node in earlier - eagers if node.op == "placeholder"}
        copied = {node for node in inputs if _bytes(node) <= small}
        # One that this call writes may change its size too, and a call that is repeated for a
        # checkpoint has to save the same sizes.
        if self.written & inputs or self._held(earlier) >= self._held(eagers):
            earlier, copied = eagers, set()
        saved = [node for node in graph.nodes if node in earlier]
        return saved, [_copy_of(node) if node in copied else node for node in saved]

    def _frontier(
        self, roots: Sequence[fx.Node | None], is_kept: Callable[[fx.Node], bool]
    ) -> set[fx.Node]:
        def stop(node: fx.Node) -> bool:
            return node in self.forward and is_kept(node)

        return set(filter(stop, ancestors(filter(None, roots), stop)))

    def _held(self, nodes: set[fx.Node]) -> int:
        return sum(_bytes(node) for node in nodes if node not in self.parameters)


def _copy_of(node: fx.Node) -> fx.Node:
    with node.graph.inserting_after(node):
        copy = node.graph.call_function(aten.clone.default, (node,))
    copy.meta.update(node.meta)
    return copy
