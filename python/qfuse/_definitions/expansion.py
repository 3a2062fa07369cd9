"""Gives the graph that is compiled in place of a call of a defined op, for one kind of operands."""

import contextvars
from dataclasses import dataclass
from typing import Any

import torch

from qfuse import _native
from qfuse._definitions import derived
from qfuse._definitions.check import UNCOVERED, plainly, remembered, summary, trusted
from qfuse._definitions.phantoms import Declined, Operand, Phantom, PhantomRecorder
from qfuse._graph.nodes import is_check
from qfuse._graph.registry import Function, bound, definition_of
from qfuse._graph.typed import typed
from qfuse._torch.trees import tree_leaves, tree_map_only

# Each graph or reason, by all that it depends on.
_GRAPHS: dict[Any, _native.Graph | str] = {}
# The ops whose definitions are being traced, one inside another.
_CALLERS = contextvars.ContextVar[tuple[Any, ...]]("qfuse_callers", default=())


@dataclass
class DefinedCall:
    """Its tensors are `Operand`s."""

    op: Any
    args: tuple[Any, ...]
    kwargs: dict[str, Any]
    device: torch.device

    def graph(self, host: Any) -> _native.Graph:
        """Raises `ValueError` with the reason if the op must run in PyTorch."""
        if self.op in _CALLERS.get():
            raise ValueError("its definition calls the op itself")
        settings = host.fast, torch.get_default_dtype()
        key = self.op, definition_of(self.op), repr((self.args, self.kwargs)), settings

        def trace() -> _native.Graph | str:
            token = _CALLERS.set((*_CALLERS.get(), self.op))
            try:
                return self._traced(host)
            except ValueError as reason:
                return str(reason)
            finally:
                _CALLERS.reset(token)

        return remembered(_GRAPHS, key, trace)

    def _bound(self) -> Any:
        return bound(self.op, self.args, self.kwargs)

    def _operands(self) -> list[Operand]:
        return [x for x in tree_leaves((self.args, self.kwargs)) if isinstance(x, Operand)]

    def _function(self) -> Function:
        """The candidate that agrees with the installed op."""
        if (definition := definition_of(self.op)) is None:
            raise ValueError("it has no definition")
        if definition.samples is None:
            likes = tree_map_only(Operand, lambda x: derived.Like.of(x.like), self._bound())
            return trusted(self.op, definition, *derived.cut_down(likes))
        if any(operand.like.device != self.device for operand in self._operands()):
            raise ValueError("its definition doesn't cover tensors on two devices")
        phantoms = tree_map_only(Operand, lambda x: Phantom(x.like), self._bound())
        return trusted(self.op, definition, *phantoms)

    def _traced(self, host: Any) -> _native.Graph:
        with plainly():
            fn, recorder = self._function(), PhantomRecorder(host, self.device)
            try:
                graph = recorder.graph_of(fn, self._bound(), self._operands())
            except Declined:
                raise
            except Exception as error:  # A user's function may raise anything.
                why = error if type(error) is ValueError else summary(error)
                raise ValueError(f"its definition can't be traced: {why}") from error
        if graph.output_node().args[0] is NotImplemented:
            raise ValueError(UNCOVERED)
        for node in reversed(graph.nodes):
            if node.op == "call_function" and not node.users and not is_check(node):
                graph.erase_node(node)
        return typed(graph.nodes, {})
