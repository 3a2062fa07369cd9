"""A recorded call as one node of autograd's graph."""

import functools
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor, fx

from qfuse._jit.split import extract
from qfuse._nodes import Traced, is_tensor, tensors_of
from qfuse._program import Program

aten = torch.ops.aten


class Interrupted(Exception):
    """The forward pass has run and made its writes, and then a hook on saved tensors has raised.

    That is how activation checkpointing ends a repeated call, once it has all that it needs.
    """

    def __init__(self, error: Exception, values: list[Tensor]) -> None:
        self.error, self.values = error, values


@dataclass
class Gradient:
    """The backward graph takes what the forward one gives after its results, and then tangents."""

    graph: fx.Graph
    constants: Mapping[str, Tensor]
    fast: bool
    results: int
    # The results that have a gradient, each with the layout that its tangent was recorded in.
    tangents: dict[int, Traced]
    # The operand that each of the graph's results is a gradient for.
    owners: list[int]
    _programs: dict[tuple[bool, ...], Program] = field(default_factory=dict)

    def apply(self, forward: Program, operands: list[Tensor]) -> list[Tensor]:
        # An operand is given once for each of its gradients, so that autograd adds them up among
        # those from outside in eager's order.
        receivers = [operands[owner] for owner in self.owners]
        made: list[Tensor] = []
        try:
            return [*_Node.apply((forward, self, operands, made), *receivers)]
        except Exception as error:
            if made:
                raise Interrupted(error, made) from None
            raise

    def run(self, saved: Sequence[Tensor], given: Sequence[Tensor | None]) -> Any:
        tangents = [(given[n], like) for n, like in self.tangents.items()]
        present = tuple(tangent is not None for tangent, _ in tangents)
        if present not in self._programs:
            self._programs[present] = Program(
                _pruned(self.graph, present), self.constants, self.fast
            )
        # The bits of a sum depend on strides, so a tangent keeps its own wherever it can.
        lay_out = _laid_out if self._is_rigid else lambda tangent, _like: tangent
        live = [lay_out(tangent, like) for tangent, like in tangents if tangent is not None]
        return self._programs[present]([*saved, *live])

    @functools.cached_property
    def _is_rigid(self) -> bool:
        return _depends_on_strides(self.graph)


def _pruned(whole: fx.Graph, present: tuple[bool, ...]) -> fx.Graph:
    """The graph without what only unused results lead to. Zeros there could meet an infinity."""
    inputs, outputs = whole.find_nodes(op="placeholder"), whole.output_node().args[0]
    graph = extract(whole, inputs, outputs)  # type: ignore[arg-type]
    inputs = graph.find_nodes(op="placeholder")
    flows = dict(zip(inputs[-len(present) :], present, strict=True))
    for node in [node for node in graph.nodes if node.op == "call_function"]:
        sources = [source for source in node.all_input_nodes if source in flows]
        live = [source for source in sources if flows[source]]
        if sources:
            flows[node] = bool(live)
        if not live or live == sources:
            continue
        if (
            node.target is aten.add.Tensor
            and not node.kwargs
            and tensors_of(live[0]) == tensors_of(node)
        ):
            node.replace_all_uses_with(live[0])
            continue
        for source in (source for source in sources if source not in live and is_tensor(source)):
            (like,) = tensors_of(source)
            with graph.inserting_before(node):
                placement: dict[str, Any] = {"dtype": like.dtype, "device": like.device}
                zeros = graph.call_function(aten.zeros.default, (like.shape,), placement)
            zeros.meta["val"] = like
            node.replace_input_with(source, zeros)
    results: Any = graph.output_node().args[0]
    effects = [n for n in graph.nodes if n.meta.get("has_effect") and flows.get(n, True)]
    kept = [node for node in inputs if flows.get(node, True)]
    return extract(graph, kept, [n if flows.get(n, True) else None for n in results], effects)


class _Node(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, call: tuple[Program, Gradient, list[Tensor], list[Tensor]], *_receivers: Tensor
    ) -> Any:
        forward, gradient, operands, made = call
        ctx.gradient = gradient
        with torch._C._DisableAutocast():
            values = forward([*operands])
        ctx.save_for_backward(*values[gradient.results :])
        # Autograd forbids writing to a view that a function like this one returns.
        results = [_unviewed(result, operands) for result in values[: gradient.results]]
        ctx.mark_non_differentiable(
            *(r for n, r in enumerate(results) if n not in gradient.tangents)
        )
        ctx.set_materialize_grads(False)
        made += results
        return tuple(results)

    @staticmethod
    def backward(ctx: Any, *given: Tensor | None) -> tuple[Tensor | None, ...]:
        with torch.no_grad(), torch._C._DisableAutocast():
            grads = ctx.gradient.run(ctx.saved_tensors, given)
        if torch.is_grad_enabled():
            grads = [
                grad if grad is None else _Final.apply(grad.detach().requires_grad_())
                for grad in grads
            ]
        return None, *grads


class _Final(torch.autograd.Function):
    """Under `create_graph`, a gradient would otherwise pass for a constant."""

    @staticmethod
    def forward(_ctx: Any, grad: Tensor) -> Tensor:
        return grad.detach()

    @staticmethod
    def backward(_ctx: Any, *_grads: Tensor) -> None:
        raise RuntimeError("a function under qfuse.jit has no second derivative")


def _unviewed(result: Tensor, operands: Sequence[Tensor]) -> Tensor:
    if result._base is None:
        return result
    is_of_operand = any(result._base is x or result._base is x._base for x in operands)
    return result if is_of_operand else result.detach()


def _depends_on_strides(graph: fx.Graph) -> bool:
    ops = (node.target for node in graph.nodes)
    return any(
        op is aten.view.dtype or "as_strided" in str(op) or "view_as" in str(op) for op in ops
    )


def _laid_out(tangent: Tensor, like: Traced) -> Tensor:
    if [*tangent.stride()] == like.strides:
        return tangent
    return tangent.new_empty_strided(like.shape, like.strides or []).copy_(tangent)
