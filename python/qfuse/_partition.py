"""Splits an ATen graph into fused regions and the ops that PyTorch runs between them.

Fusable nodes wait until something outside needs one. A region is then all that it takes to compute
that. Views, sizes, constants and widening casts cost less to repeat than to store, so each region
that needs one has its own copy.
"""

import math
import operator
from collections.abc import Iterable
from dataclasses import dataclass

import torch
from torch.fx import Graph, Node

from qfuse import _native
from qfuse._calls import device_of, hint, is_check, op_name, tensors_of


@dataclass
class Region:
    device: torch.device
    nodes: list[Node]
    operands: list[Node]
    results: list[Node]


def partition(graph: Graph, fusable: set[Node]) -> list[Node | Region]:
    """The regions and the nodes for PyTorch, in an order that they can run in."""
    return _Partitioner(graph, fusable).run()


def viewed(node: Node) -> Node | None:
    """The node whose storage this one shares."""
    source = node.args[0] if node.op == "call_function" and node.args else None
    if not isinstance(source, Node):
        return None
    shares = (
        viewed(source) is not None
        if node.target is operator.getitem
        else _native.is_view(op_name(node))
    )
    return source if shares else None


def _mutates(node: Node) -> bool:
    if isinstance(node.target, torch._ops.OpOverload):
        return bool(node.target._schema.is_mutable)
    return node.op == "call_function" and "mutation" in op_name(node)


def _elements(node: Node) -> int:
    return max((math.prod(map(hint, t.shape)) for t in tensors_of(node)), default=0)


def _is_repeatable(node: Node) -> bool:
    if is_check(node):
        return False
    sources = [tensor for source in node.all_input_nodes for tensor in tensors_of(source)]
    if viewed(node) is not None or not tensors_of(node) or not sources:
        return True
    widens = op_name(node) == "aten._to_copy" and tensors_of(node)[0].itemsize > sources[0].itemsize
    return widens or op_name(node) == "aten.lift_fresh_copy"


class _Partitioner:
    def __init__(self, graph: Graph, fusable: set[Node]) -> None:
        self.nodes: list[Node] = list(graph.nodes)
        self.position = {node: position for position, node in enumerate(self.nodes)}
        self.fusable = fusable
        self.repeatable = {node for node in fusable if _is_repeatable(node)}
        self.steps: list[Node | Region] = []
        # The nodes whose values exist, and those that have been computed, stored or not.
        self.stored: set[Node] = set()
        self.computed: set[Node] = set()
        self.checks: list[Node] = []
        # For each node, the position of the last one for PyTorch that must run before it.
        self.after: dict[Node, int] = {}
        self.now = barrier = 0
        for position, node in enumerate(self.nodes):
            barrier = position if _mutates(node) else barrier
            sources = [self.after[source] for source in node.all_input_nodes]
            self.after[node] = max([barrier, *sources]) if node in fusable else position

    def run(self) -> list[Node | Region]:
        for node in self.nodes:
            self.now = self.position[node]
            if is_check(node) and node in self.fusable:
                self.checks.append(node)
            elif node not in self.fusable:
                wanted = node.all_input_nodes
                if _mutates(node):
                    wanted = [*wanted, *filter(self._is_read_later, self.nodes[: self.now])]
                self._store(
                    [*wanted, *self.checks] if _mutates(node) or node.op == "output" else wanted
                )
                self._leave_to_pytorch(node)
            elif device_of(node) is None and self.stored.issuperset(node.all_input_nodes):
                self._leave_to_pytorch(node)
        return self.steps

    def _leave_to_pytorch(self, node: Node) -> None:
        self.steps.append(node)
        self.stored.add(node)
        self.computed.add(node)

    def _is_read_later(self, node: Node) -> bool:
        return node not in self.computed and any(
            self.position[user] >= self.now for user in node.users
        )

    def _owner(self, node: Node) -> Node:
        while node not in self.stored and (source := viewed(node)) is not None:
            node = source
        return node

    def _store(self, wanted: Iterable[Node]) -> None:
        """Makes these values exist."""
        waiting = [node for node in dict.fromkeys(wanted) if node not in self.stored]
        for device in dict.fromkeys(map(self._device, waiting)):
            here = [
                n
                for n in waiting
                if self._device(n) == device and self._owner(n) not in self.stored
            ]
            if here:
                self._fuse(device, here)
        for node in waiting:
            # What is left is a view of a stored tensor, which PyTorch makes without a kernel.
            if node not in self.stored:
                self._store(node.all_input_nodes)
                self._leave_to_pytorch(node)

    def _device(self, node: Node) -> torch.device:
        """A size is worked out with the tensor that it is taken from."""
        while (device := device_of(node)) is None:
            sources = [source for source in node.all_input_nodes if source not in self.stored]
            if not sources:
                return torch.device("cpu")
            node = sources[0]
        return device

    def _gather(self, device: torch.device, members: set[Node], roots: Iterable[Node]) -> set[Node]:
        """Adds what the roots are computed from, and returns what of that is on other devices."""
        foreign = set()
        waiting = list(roots)
        while waiting:
            node = waiting.pop()
            if node in members or node in self.stored:
                continue
            if self._device(node) != device:
                foreign.add(node)
                continue
            members.add(node)
            waiting += node.all_input_nodes
            if node not in self.repeatable:
                waiting += [user for user in node.users if user.target is operator.getitem]
        return foreign

    def _readers(self, node: Node, members: set[Node]) -> list[Node]:
        """The nodes that will need this one's value after the region."""
        readers = []
        for user in node.users:
            if user in self.repeatable and user not in self.stored:
                readers += self._readers(user, members)
            elif user not in self.computed and user not in members:
                readers.append(user)
        return readers

    def _grow(self, device: torch.device, members: set[Node], wanted: list[Node]) -> None:
        """Takes in the ready readers of a large value, so that it needn't be stored."""
        large = max(map(_elements, members)) // 4
        owners = set(map(self._owner, wanted))
        fresh = set(members)
        while fresh:
            before = set(members)
            for node in sorted(fresh - owners - self.repeatable, key=self.position.__getitem__):
                for reader in self._readers(node, members) if _elements(node) > large else ():
                    trial: set[Node] = set()
                    ready = reader in self.fusable and self.after[reader] < self.now
                    if ready and not self._gather(device, trial, [reader]):
                        members |= trial
            fresh = members - before

    def _fuse(self, device: torch.device, wanted: list[Node]) -> None:
        last = max(self.position[node] for node in wanted)
        checks = [c for c in self.checks if self.position[c] < last and self._device(c) == device]
        members: set[Node] = set()
        if foreign := self._gather(device, members, [*wanted, *checks]):
            self._store(sorted(foreign, key=self.position.__getitem__))
            return self._store(wanted)
        self._grow(device, members, wanted)

        nodes = sorted(members, key=self.position.__getitem__)
        operands = [s for node in nodes for s in node.all_input_nodes if s not in members]
        owners = set(map(self._owner, wanted))
        self.stored.update(wanted, filter(is_check, nodes))
        self.checks = [check for check in self.checks if check not in members]

        def is_result(node: Node) -> bool:
            if node in self.stored:
                return not is_check(node)
            return (node in owners or node not in self.repeatable) and bool(
                self._readers(node, members)
            )

        results = [*filter(is_result, nodes)]
        self.stored.update(results)
        self.computed.update(members - self.repeatable, results)
        self.steps.append(Region(device, nodes, [*dict.fromkeys(operands)], results))
        return None
