"""Runs the backward pass of a recorded call by hand, from its results to its inputs and no further.

Autograd's engine would go on into the caller's graph wherever one input is computed from another,
and would fire the caller's hooks.
"""

import heapq
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.autograd.function import BackwardCFunction
from torch.autograd.graph import get_gradient_edge

from qfuse._jit.limits import Unrecordable

_Edge = tuple[Any, int]


def edge_of(tensor: Tensor) -> _Edge:
    if tensor.grad_fn is not None:
        return tensor.grad_fn, tensor.output_nr
    return get_gradient_edge(tensor)[:2]


def _is_inside(node: Any, first_sequence_number: int) -> bool:
    return node._sequence_nr() >= first_sequence_number and not hasattr(node, "variable")


def custom_nodes(outputs: Iterable[Tensor], first_sequence_number: int) -> list[Any]:
    """The nodes of `autograd.Function`s behind these, among those made from this number on."""
    found: dict[Any, None] = {}
    waiting: list[Any] = [output.grad_fn for output in outputs]
    while waiting:
        node = waiting.pop()
        if node is not None and node not in found and _is_inside(node, first_sequence_number):
            found[node] = None
            waiting += (source for source, _ in node.next_functions)
    return [node for node in found if issubclass(type(node), BackwardCFunction)]


def propagate(
    outputs: Sequence[Tensor],
    tangents: Sequence[Tensor],
    first_sequence_number: int,
    add_up: bool,
    run_custom: Callable[[Any, list[Tensor | None]], Any],
) -> list[tuple[_Edge, Tensor]]:
    """The gradients that leave the nodes made from this number on, in order, or each edge's sum.

    `run_custom` applies the node of an `autograd.Function`, which is Python, to its tangents.
    """
    grads: dict[_Edge, Tensor] = {}
    leaving: list[tuple[_Edge, Tensor]] = []
    # The engine takes the latest node first, and that order decides how sums are rounded.
    ready: list[tuple[int, Any]] = []
    queued = set()

    def send(edge: _Edge, grad: Tensor) -> None:
        node, number = edge[0], edge[0]._sequence_nr()
        wanted = node._input_metadata[edge[1]]
        # A sum of one element would turn -0 into 0.
        grad = grad if [*grad.shape] == [*wanted.shape] else grad.sum_to_size(wanted.shape)
        grad = grad.to(wanted.dtype)
        is_inside = _is_inside(node, first_sequence_number)
        if is_inside or add_up:
            grads[edge] = grads[edge] + grad if edge in grads else grad
        else:
            leaving.append((edge, grad))
        if is_inside and node not in queued:
            queued.add(node)
            heapq.heappush(ready, (-number, node))

    for output, tangent in zip(outputs, tangents, strict=True):
        send(edge_of(output), tangent)
    while ready:
        _, node = heapq.heappop(ready)
        given = [grads.pop((node, n), None) for n in range(len(node._input_metadata))]
        for edge, grad in _apply(node, given, run_custom):
            if edge[0] is not None and grad is not None:
                send(edge, grad)
    return [*leaving, *grads.items()]


def _apply(
    node: Any, given: list[Tensor | None], run_custom: Callable[..., Any]
) -> list[tuple[_Edge, Tensor | None]]:
    if not issubclass(type(node), BackwardCFunction):
        return [*zip(node.next_functions, _as_tuple(node(*given)), strict=True)]
    device = next(grad.device for grad in given if grad is not None)
    # An output that isn't differentiable, or no tensor at all, has no dtype here.
    zeros = [
        torch.zeros(wanted.shape, dtype=wanted.dtype, device=device)
        if grad is None and _has_dtype(wanted)
        else grad
        for grad, wanted in zip(given, node._input_metadata, strict=True)
    ]
    results = _as_tuple(run_custom(node, zeros))
    if len(results) < len(node.needs_input_grad):
        raise Unrecordable(f"{node.name()} returns too few gradients")
    needed = [grad for grad, needs in zip(results, node.needs_input_grad, strict=False) if needs]
    return [
        *zip((edge for edge in node.next_functions if edge[0] is not None), needed, strict=True)
    ]


def _has_dtype(metadata: Any) -> bool:
    try:
        return metadata.dtype is not None
    except (RuntimeError, ValueError):
        return False


def _as_tuple(results: Any) -> tuple[Any, ...]:
    return tuple(results) if isinstance(results, tuple | list) else (results,)
