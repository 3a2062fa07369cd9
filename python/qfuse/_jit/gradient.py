"""A recorded call in autograd's graph.

It is one node for each result that has a gradient, so that one result can be computed from another
and have a hook, as in eager. A *stage* is the part of the backward pass that such a node runs.
"""

import functools
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor, fx

from qfuse import _native
from qfuse._graph.nodes import Traced, is_tensor, tensors_of
from qfuse._graph.typed import run_in_pytorch
from qfuse._jit.split import pruned
from qfuse._runtime.program import Program
from qfuse._runtime.second_order import refuse_through
from qfuse._torch.modes import is_autocasting, without_autocast
from qfuse._torch.ops import OpOverload, has_kernel_for
from qfuse._torch.tensors import base_of

_AGAIN = "From now on the function runs eagerly where it needs gradients, so compute it again"
_NO_SECOND = f"qfuse has no second derivative of this call of a jitted function. {_AGAIN}"


class Interrupted(Exception):
    """The forward pass has run and made its writes, and then a hook on saved tensors has raised.

    That is how activation checkpointing ends a repeated call, once it has all that it needs.
    """

    def __init__(self, error: Exception, values: list[Tensor]) -> None:
        self.error, self.values = error, values


@dataclass
class BackwardGuards:
    """The Python state that a custom backward read when it was recorded, and must find again."""

    guards: _native.Guards | None
    # The position of each of their roots among a replay's inputs.
    roots: list[int]
    # It is told why calls that need gradients must run eagerly from now on.
    on_refusal: Callable[[str], None]
    is_refused: bool = False

    def refuse(self, reason: str) -> None:
        self.is_refused = True
        self.on_refusal(reason)

    def check(self, roots: tuple[Any, ...]) -> None:
        if self.guards and (label := self.guards.changed(roots)) is not None:
            reason = f"`{label}` changes between its forward pass and its backward pass"
            self.refuse(reason)
            raise RuntimeError(f"qfuse can't give a jitted function's gradient: {reason}. {_AGAIN}")


@dataclass
class Stage:
    """Its graph takes what the forward pass has kept for it, and then a tangent for each output."""

    graph: fx.Graph
    constants: Mapping[str, Tensor]
    fast: bool
    # Where the forward graph gives what it keeps.
    kept: slice
    # Each output's layout, and its position among the results. Without one it stands for a value
    # inside the call, to which a later stage sends a gradient.
    outputs: list[tuple[Traced, int | None]]
    # Where each of the graph's results goes: a position among the operands and then the outputs of
    # the earlier stages. One is listed for each gradient, so autograd adds them in eager's order.
    receivers: list[int]
    # Whether the gradients depend on the inputs only in steps, as with a straight-through
    # estimator.
    is_linear: bool
    # Whether an unused result's tangent is zeros, as it is for an `autograd.Function`.
    takes_zeros: bool
    _programs: dict[tuple[bool, ...], Program] = field(default_factory=dict)

    def run(self, saved: Sequence[Tensor], given: Sequence[Tensor | None]) -> Any:
        if self.takes_zeros and any(tangent is not None for tangent in given):
            given = [
                _zeros(like) if tangent is None and result is not None else tangent
                for tangent, (like, result) in zip(given, self.outputs, strict=True)
            ]
        present = tuple(tangent is not None for tangent in given)
        # The bits of a sum depend on strides, so a tangent keeps its own wherever it can.
        live = [
            _laid_out(tangent, like) if self._is_rigid else tangent
            for tangent, (like, _) in zip(given, self.outputs, strict=True)
            if tangent is not None
        ]
        builds_graph = torch.is_grad_enabled() and self.is_linear
        if builds_graph or (is_autocasting() and self._autocast_acts):
            with torch.set_grad_enabled(builds_graph):
                return self._run_unfused(present, [*(x.detach() for x in saved), *live])
        if present not in self._programs:
            graph = pruned(self.graph, present)
            self._programs[present] = Program(graph, self.constants, self.fast)
        with torch.no_grad(), without_autocast():
            return self._programs[present]([*saved, *live])

    def _run_unfused(self, present: tuple[bool, ...], inputs: list[Tensor]) -> Any:
        """Autograd and autocast then act on the same ops as in eager."""
        graph = pruned(self.graph, present)
        values = dict(zip(graph.find_nodes(op="placeholder"), inputs, strict=True))
        for node in graph.nodes:
            if node.op == "get_attr":
                values[node] = self.constants[node.target]
            elif node.op == "call_function" and node.meta.get("is_recomputed"):
                with without_autocast():
                    run_in_pytorch(node, values)
            elif node.op == "call_function":
                run_in_pytorch(node, values)
                if is_tensor(node):
                    values[node] = values[node].to(tensors_of(node)[0].dtype)
        return fx.node.map_arg(graph.output_node().args[0], values.__getitem__)

    @functools.cached_property
    def _is_rigid(self) -> bool:
        names = [str(node.target) for node in self.graph.nodes]
        return any(
            part in name for name in names for part in ("view.dtype", "as_strided", "view_as")
        )

    @functools.cached_property
    def _autocast_acts(self) -> bool:
        key = f"Autocast{self.outputs[0][0].device.type.upper()}"
        return any(
            has_kernel_for(node.target.name(), key)
            for node in self.graph.nodes
            if isinstance(node.target, OpOverload) and not node.meta.get("is_recomputed")
        )


@dataclass
class Gradient:
    # The earliest first.
    stages: list[Stage]
    results: int

    def apply(
        self, forward: Program, operands: list[Tensor], guards: BackwardGuards, inputs: list[Any]
    ) -> list[Tensor]:
        with torch.no_grad(), without_autocast():
            values = forward([*operands])
        # Autograd forbids writing to a view that a function returns.
        results = [x if base_of(x) is None else x.detach() for x in values[: self.results]]
        roots, places = tuple(inputs[position] for position in guards.roots), [*operands]
        for stage in self.stages:
            outputs = [_zeros(like) if n is None else results[n] for like, n in stage.outputs]
            receivers = [places[position] for position in stage.receivers]
            try:
                made = _Node.apply((stage, values[stage.kept], outputs, guards, roots), *receivers)
            except Exception as error:
                raise Interrupted(error, results) from None
            for output, (_, position) in zip(made, stage.outputs, strict=True):
                if position is not None:
                    results[position] = output
            places += made
            if not stage.is_linear and made[0].grad_fn:
                refuse = functools.partial(guards.refuse, "its second derivative is taken")
                refuse_through(made[0].grad_fn, receivers, _NO_SECOND, refuse)
        return results


class _Node(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, call: tuple[Any, ...], *_receivers: Tensor) -> Any:
        ctx.stage, kept, outputs, ctx.guards, ctx.roots = call
        ctx.save_for_backward(*kept)
        ctx.set_materialize_grads(False)
        return tuple(outputs)

    @staticmethod
    def backward(ctx: Any, *given: Tensor | None) -> tuple[Tensor | None, ...]:
        ctx.guards.check(ctx.roots)
        return None, *ctx.stage.run(ctx.saved_tensors, given)


def _zeros(like: Traced) -> Tensor:
    """It has one element in memory."""
    zero = torch.zeros((), dtype=like.dtype, device=like.device)
    return zero.expand(like.shape).detach()


def _laid_out(tangent: Tensor, like: Traced) -> Tensor:
    if [*tangent.stride()] == like.strides:
        return tangent
    return tangent.new_empty_strided(like.shape, like.strides or []).copy_(tangent)
