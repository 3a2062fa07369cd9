"""A recorded call as one node of autograd's graph."""

import functools
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor, fx

from qfuse import _native
from qfuse._fused import run_in_pytorch
from qfuse._jit.split import extract
from qfuse._nodes import Traced, is_tensor, tensors_of
from qfuse._program import Program
from qfuse._second_order import refuse_through

aten = torch.ops.aten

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
    # Whether the gradients depend on the inputs only in steps, as with a straight-through
    # estimator.
    is_linear: bool
    _programs: dict[tuple[bool, ...], Program] = field(default_factory=dict)

    def apply(
        self, forward: Program, operands: list[Tensor], guards: BackwardGuards, inputs: list[Any]
    ) -> list[Tensor]:
        # An operand is given once for each of its gradients, so that autograd adds them up among
        # those from outside in eager's order.
        receivers = [operands[owner] for owner in self.owners]
        made: list[Tensor] = []
        roots = tuple(inputs[position] for position in guards.roots)
        try:
            results = [*_Node.apply((forward, self, operands, made, guards, roots), *receivers)]
        except Exception as error:
            if made:
                raise Interrupted(error, made) from None
            raise
        if not self.is_linear:
            refuse = functools.partial(guards.refuse, "its second derivative is taken")
            refuse_through(results[min(self.tangents)].grad_fn, receivers, _NO_SECOND, refuse)
        return results

    def run(self, saved: Sequence[Tensor], given: Sequence[Tensor | None]) -> Any:
        tangents = [(given[n], like) for n, like in self.tangents.items()]
        present = tuple(tangent is not None for tangent, _ in tangents)
        # The bits of a sum depend on strides, so a tangent keeps its own wherever it can.
        lay_out = _laid_out if self._is_rigid else lambda tangent, _like: tangent
        live = [lay_out(tangent, like) for tangent, like in tangents if tangent is not None]
        if torch.is_grad_enabled() and self.is_linear:
            return self._run_in_autograd(present, [*(x.detach() for x in saved), *live])
        if present not in self._programs:
            graph = _pruned(self.graph, present)
            self._programs[present] = Program(graph, self.constants, self.fast)
        with torch.no_grad():
            return self._programs[present]([*saved, *live])

    def _run_in_autograd(self, present: tuple[bool, ...], inputs: list[Tensor]) -> Any:
        """Under `create_graph`, eager's own ops give eager's second derivative."""
        graph = _pruned(self.graph, present)
        values = dict(zip(graph.find_nodes(op="placeholder"), inputs, strict=True))
        for node in graph.nodes:
            if node.op == "get_attr":
                values[node] = self.constants[node.target]
            elif node.op == "call_function":
                run_in_pytorch(node, values)
        return fx.node.map_arg(graph.output_node().args[0], values.__getitem__)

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
    def forward(ctx: Any, call: tuple[Any, ...], *_receivers: Tensor) -> Any:
        forward, gradient, operands, made, ctx.guards, ctx.roots = call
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
        ctx.guards.check(ctx.roots)
        with torch._C._DisableAutocast():
            return None, *ctx.gradient.run(ctx.saved_tensors, given)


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
