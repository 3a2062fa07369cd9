"""Finds what must be left to PyTorch because it depends on where a tensor lies in its storage.

A region knows its operands by their sizes, strides and addresses. Their storage offsets may differ
from call to call, and the results of its writes don't keep them.
"""

import operator
from collections.abc import Container, Iterator

import torch
from torch.fx import Graph, Node

from qfuse._graph.nodes import WRITES, op_name, tensors_of, viewed

_VIEW = "a view as a wider dtype depends on the storage offset"
_WRITE = "it writes to a tensor whose place in its storage a later op sees"
_READERS = ("aten.as_strided", "aten.view_as_complex", "aten.sym_storage_offset", "storage_offset")


def depend_on_offsets(graph: Graph, unfused: Container[Node]) -> dict[Node, str]:
    """The calls that could otherwise be fused, each with the reason."""
    reasons: dict[Node, str] = {}
    # For each value whose offset is unknown: the bytes in which that offset moves.
    steps: dict[Node, int] = {}
    visited: set[Node] = set()

    def writes_under(node: Node | None) -> Iterator[Node]:
        while node is not None and node in steps and node not in visited:
            visited.add(node)
            if op_name(node) in WRITES:
                yield node
            node = _placed_like(node)

    for node in graph.nodes:
        source = _placed_like(node)
        step = steps.get(source) if source else None
        widens = node.target is torch.ops.aten.view.dtype and step and _item_size(node) > step
        if widens:
            reasons[node] = _VIEW
        if widens or (node.op == "call_function" and op_name(node).startswith(_READERS)):
            reasons |= dict.fromkeys(writes_under(node.all_input_nodes[0]), _WRITE)
        if widens or node.op == "placeholder" or (node in unfused and _may_alias(node)):
            steps[node] = _item_size(node)
        elif step:
            steps[node] = step
    return {node: reason for node, reason in reasons.items() if node not in unfused}


def _item_size(node: Node) -> int:
    return min((tensor.dtype.itemsize for tensor in tensors_of(node)), default=0)


def _placed_like(node: Node) -> Node | None:
    """The node whose storage this one shares, or copies whole with its layout."""
    if node.op != "call_function":
        return None
    is_view = viewed(node) or getattr(node.target, "is_view", False)
    is_write = op_name(node) in WRITES or op_name(node).endswith("_scatter")
    return node.all_input_nodes[0] if is_view or is_write else None


def _may_alias(node: Node) -> bool:
    """Whether a call that PyTorch runs may give a tensor that isn't new."""
    op = node.all_input_nodes[0].target if node.target is operator.getitem else node.target
    if not isinstance(op, torch._ops.OpOverload) or op.namespace != "aten":
        return True
    return any(result.alias_info for result in op._schema.returns)
