"""Turns `best[mask] = value[mask]` into a `where`, so that no size depends on the mask's values."""

from collections.abc import Collection, Sequence
from typing import Any

import torch
from torch import Tensor, fx

from qfuse._graph.nodes import Traced
from qfuse._graph.tape import Tape

aten = torch.ops.aten


class Picks:
    """The results of indexing by a mask, for as long as Python has done nothing but assign them."""

    def __init__(self, tape: Tape) -> None:
        self.tape = tape
        # For each, the nodes that check its size, and whether it has been seen to be assigned.
        self.checks: dict[fx.Node, list[fx.Node]] = {}
        self.assigned: set[fx.Node] = set()

    def see_function(self, name: str, args: Sequence[Any]) -> None:
        """Any other use may read its size. So does the gradient of an assignment."""
        for position, arg in enumerate(args):
            for x in arg if type(arg) in (list, tuple) else [arg]:
                value = self.tape.known(x) if isinstance(x, Tensor) else None
                if value is not None and value.storage.node in self.checks:
                    is_assigned = (name, position) == ("__setitem__", 2) and x is arg
                    if is_assigned and not (x.requires_grad or args[0].requires_grad):
                        self.assigned.add(value.storage.node)
                    else:
                        del self.checks[value.storage.node]

    def replace(self, results: Collection[fx.Node]) -> None:
        for pick, checks in self.checks.items():
            # An assignment drops the leading dimensions of size 1, by a view.
            views = [user for user in pick.users if user.target is aten.view.default]
            writes = {user for each in (pick, *views) for user in each.users} - {*views, *checks}
            is_private = pick in self.assigned and pick not in results
            if is_private and all(_puts_back(write, pick) for write in writes):
                for write in writes:
                    self._select(write, pick)
                for node in (*reversed(checks), *views, pick):
                    self.tape.graph.erase_node(node)

    def _select(self, write: fx.Node, pick: fx.Node) -> None:
        value, (mask,) = _operands(pick)
        with self.tape.graph.inserting_before(write):
            while len((like := mask.meta["val"]).shape) < len(value.meta["val"].shape):
                longer = Traced(like.dtype, like.device, [*like.shape, 1], [*like.strides, 1])
                mask = self.tape.emit(aten.unsqueeze.default, (mask, -1), result=longer)
        write.target, write.args = aten.where.self, (mask, value, write.args[0])


def _operands(node: Any) -> tuple[fx.Node, list[fx.Node]]:
    return node.args[0], [*node.args[1]]


def _puts_back(write: fx.Node, pick: fx.Node) -> bool:
    """Whether it writes the picked elements to their own places, in a tensor of the same type."""
    if write.target is not aten.index_put.default or any(write.args[3:]):
        return False
    (best, places), (value, masks) = _operands(write), _operands(pick)
    own, other, mask = (node.meta["val"] for node in (best, value, masks[0] or best))
    is_alike = (own.dtype, own.device, own.shape) == (other.dtype, other.device, other.shape)
    is_mask = masks[0] is not None and (mask.dtype, mask.device) == (torch.bool, own.device)
    return is_alike and is_mask and len(masks) == 1 and places == masks and best is not pick
