"""Splits an ATen graph into fused regions and the ops that PyTorch runs between them.

Fusable nodes wait until something outside needs one. A region is then all that it takes to compute
that. Views, sizes, constants and widening casts cost less to repeat than to store, so each region
that needs one has its own copy. An op that may have an effect is a barrier: no fusable node moves
across it.
"""

import math
import operator
from collections import Counter
from collections.abc import Container, Iterable, Iterator
from dataclasses import dataclass

import torch
from torch.fx import Graph, Node

from qfuse._definitions import is_defined
from qfuse._graph.nodes import device_of, is_check, is_op, op_name, tensors_of, viewed

# These only move elements, which a generated kernel does no faster.
_MOVES = frozenset(
    f"aten.{name}" for name in "clone cat stack gather index index_select embedding scatter".split()
)
# These return nothing, but all that they can do is raise.
_ASSERTIONS = ("aten._assert", "aten.sym_constrain_range", "aten._linalg_check_errors")


@dataclass
class Region:
    device: torch.device
    nodes: list[Node]
    operands: list[Node]
    results: list[Node]


def partition(graph: Graph, fusable: set[Node]) -> list[Node | Region]:
    """The regions and the nodes for PyTorch, in an order that they can run in."""
    return _Partitioner(graph, fusable).run()


def not_worth_fusing(steps: list[Node | Region], unfused: Container[Node]) -> Iterator[Node]:
    """Each op that is a region by itself, beside PyTorch's ops, and as quick without fusing."""
    for region in (step for step in steps if isinstance(step, Region)):
        ops = [n for n in region.nodes if is_op(n) and viewed(n) is None]
        if len(ops) != 1 or not (op_name(ops[0]) in _MOVES or "table" in ops[0].kwargs):
            continue
        neighbours = [*region.operands, *(user for node in region.results for user in node.users)]
        if any(
            n in unfused and is_op(n) and not _mutates(n) and viewed(n) is None for n in neighbours
        ):
            yield ops[0]


def _mutates(node: Node) -> bool:
    if isinstance(node.target, torch._ops.OpOverload):
        return bool(node.target._schema.is_mutable)
    return node.op == "call_function" and "mutation" in op_name(node)


def may_have_effects(node: Node) -> bool:
    """Whether a call may do more than give results, such as free a storage or wait for a stream.

    Only ATen's schemas are taken at their word, and those of the ops that have a definition.
    """
    op = node.target
    if not isinstance(op, torch._ops.OpOverload):
        is_marked = node.op == "call_function" and op in torch.fx.node._side_effectful_functions
        return is_marked or isinstance(op, torch._ops.HigherOrderOperator) or _mutates(node)
    if op.namespace != "aten":
        return _mutates(node) or not is_defined(op)
    return _mutates(node) or not (op._schema.returns or op_name(node).startswith(_ASSERTIONS))


def _elements(node: Node) -> int:
    return max((math.prod(t.shape) for t in tensors_of(node)), default=0)


def _is_repeatable(node: Node) -> bool:
    if is_check(node):
        return False
    sources = [tensor for source in node.all_input_nodes for tensor in tensors_of(source)]
    if viewed(node) is not None or not tensors_of(node) or not sources:
        return True
    widens = (
        op_name(node) == "aten._to_copy"
        and tensors_of(node)[0].dtype.itemsize > sources[0].dtype.itemsize
    )
    return widens or op_name(node) == "aten.lift_fresh_copy"


class _Partitioner:
    def __init__(self, graph: Graph, fusable: set[Node]) -> None:
        self.nodes: list[Node] = list(graph.nodes)
        self.position = {node: position for position, node in enumerate(self.nodes)}
        self.fusable = fusable
        self.repeatable = {node for node in fusable if _is_repeatable(node)}
        self.barriers = {n for n in self.nodes if n not in fusable and may_have_effects(n)}
        self.steps: list[Node | Region] = []
        # The nodes whose values exist, and those that have been computed, stored or not.
        self.stored: set[Node] = set()
        self.computed: set[Node] = set()
        self.checks: list[Node] = []
        # For each node, the position of the last one for PyTorch that must run before it.
        self.after: dict[Node, int] = {}
        self.now = barrier = 0
        for position, node in enumerate(self.nodes):
            barrier = position if node in self.barriers else barrier
            sources = [self.after[source] for source in node.all_input_nodes]
            self.after[node] = max([barrier, *sources]) if node in fusable else position

    def run(self) -> list[Node | Region]:
        # The fusable nodes since the last barrier, which must not wait past the next.
        waiting: list[Node] = []
        for node in self.nodes:
            self.now = self.position[node]
            if node not in self.fusable:
                wanted = node.all_input_nodes
                if node in self.barriers or node.op == "output":
                    wanted = [*wanted, *filter(self._is_read_later, waiting), *self.checks]
                    waiting.clear()
                self._store(wanted)
                self._leave_to_pytorch(node)
            elif is_check(node):
                self.checks.append(node)
            elif device_of(node) is None and self.stored.issuperset(node.all_input_nodes):
                self._leave_to_pytorch(node)
            else:
                waiting.append(node)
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
            views = []
            while node not in self.stored:
                views.append(node)
                node = node.all_input_nodes[0]
            for view in reversed(views):
                self._store(view.all_input_nodes)
                self._leave_to_pytorch(view)

    def _device(self, node: Node) -> torch.device:
        """A size is worked out with the tensor that it is taken from."""
        while (device := device_of(node)) is None:
            sources = [source for source in node.all_input_nodes if source not in self.stored]
            if not sources:
                return torch.device("cpu")
            node = sources[0]
        return device

    def _gather(self, roots: Iterable[Node], members: set[Node]) -> set[Node]:
        """The roots and what they are computed from, unless it is stored or a member."""
        found: set[Node] = set()
        waiting = list(roots)
        while waiting:
            node = waiting.pop()
            if node not in found and node not in members and node not in self.stored:
                found.add(node)
                waiting += node.all_input_nodes
                if node not in self.repeatable:
                    waiting += [user for user in node.users if user.target is operator.getitem]
        return found

    def _readers(self, node: Node, members: set[Node]) -> list[Node]:
        """The nodes that will need this one's value after the region."""
        readers, seen, waiting = [], set(), list(node.users)
        while waiting:
            if (user := waiting.pop()) not in seen:
                seen.add(user)
                if user in self.repeatable and user not in self.stored:
                    waiting += user.users
                elif user not in self.computed and user not in members:
                    readers.append(user)
        return readers

    def _grow(self, device: torch.device, members: set[Node], wanted: list[Node]) -> None:
        """Takes in the ready readers of a large value, so that it needn't be stored."""
        large = max(map(_elements, members)) // 4
        owners = set(map(self._owner, wanted))
        waiting = sorted(members, key=self.position.__getitem__)
        while waiting:
            node = waiting.pop()
            if node in owners or node in self.repeatable or _elements(node) <= large:
                continue
            for reader in self._readers(node, members):
                if reader in self.fusable and self.after[reader] < self.now:
                    more = self._gather([reader], members)
                    if all(self._device(other) == device for other in more):
                        members |= more
                        waiting += sorted(more, key=self.position.__getitem__)

    def _fuse(self, device: torch.device, wanted: list[Node]) -> None:
        last = max(self.position[node] for node in wanted)
        checks = [c for c in self.checks if self.position[c] < last and self._device(c) == device]
        members = self._gather([*wanted, *checks], set())
        crossing = [
            source
            for node in sorted(members, key=self.position.__getitem__)
            for source in node.all_input_nodes
            if source in members and self._device(node) == device != self._device(source)
        ]
        if crossing:
            self._store(crossing)
            return self._store(wanted)
        self._grow(device, members, wanted)

        nodes = sorted(members, key=self.position.__getitem__)
        operands = [s for node in nodes for s in node.all_input_nodes if s not in members]
        owner_of = {node: self._owner(node) for node in wanted}
        owners = Counter(owner_of.values())
        self.stored.update(wanted, filter(is_check, nodes))
        for node, owner in owner_of.items():
            # A region gives one tensor for each storage. Where more are needed PyTorch takes the
            # views, so that they share a version counter and a base as eager's do.
            if owners[owner] > 1 or self._readers(owner, members):
                self.stored.discard(node)
                self.stored.add(owner)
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
