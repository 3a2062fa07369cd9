"""Runs the backward pass of a recorded call by hand, from its results to its inputs and no further.

Autograd's engine would go on into the caller's graph wherever one input is computed from another,
and would fire the caller's hooks.
"""

import heapq
from collections.abc import Callable, Iterable, Mapping
from typing import Any

import torch
from torch import Tensor
from torch.autograd.function import BackwardCFunction
from torch.autograd.graph import get_gradient_edge

from qfuse._graph.limits import Unrecordable
from qfuse._torch.autograd import input_metadata, sequence_number

# A node of autograd's, and the position of one of the results that it was made for.
Edge = tuple[Any, int]


def edge_of(tensor: Tensor) -> Edge:
    if tensor.grad_fn is not None:
        return tensor.grad_fn, tensor.output_nr
    return get_gradient_edge(tensor)[:2]


def numbering(inputs: Iterable[Tensor]) -> Callable[[Any], int]:
    """Gives a node's place in the order in which nodes were made. The inputs' come before all.

    Their own numbers say nothing, since each thread counts for itself.
    """
    outer = {x.grad_fn for x in inputs}
    return lambda node: -1 if node in outer or hasattr(node, "variable") else sequence_number(node)


def is_custom(node: Any) -> bool:
    """Whether it is that of an `autograd.Function`, and so runs Python."""
    return issubclass(type(node), BackwardCFunction)


def custom_nodes(
    outputs: Iterable[Tensor], first: int, number_of: Callable[[Any], int]
) -> list[Any]:
    """Those behind these tensors, among the nodes from this number on."""
    found: dict[Any, None] = {}
    waiting: list[Any] = [output.grad_fn for output in outputs]
    while waiting:
        node = waiting.pop()
        if node is not None and node not in found and number_of(node) >= first:
            found[node] = None
            waiting += (source for source, _ in node.next_functions)
    return [*filter(is_custom, found)]


def propagate(
    tangents: Mapping[Edge, Tensor],
    first: int,
    number_of: Callable[[Any], int],
    add_up: bool,
    run_custom: Callable[[Any, list[Tensor | None]], Any],
) -> list[tuple[Edge, Tensor]]:
    """The gradients that leave the nodes from this number on, in order, or each edge's sum.

    `run_custom` applies a custom node to its tangents.
    """
    grads: dict[Edge, Tensor] = {}
    leaving: list[tuple[Edge, Tensor]] = []
    # The engine takes the latest node first, and that order decides how sums are rounded.
    ready: list[tuple[int, Any]] = []
    queued = set()

    def send(edge: Edge, grad: Tensor) -> None:
        node, number = edge[0], number_of(edge[0])
        wanted = input_metadata(node)[edge[1]]
        # A sum of one element would turn -0 into 0.
        grad = grad if [*grad.shape] == [*wanted.shape] else grad.sum_to_size(wanted.shape)
        grad = grad.to(wanted.dtype)
        if number >= first or add_up:
            grads[edge] = grads[edge] + grad if edge in grads else grad
        else:
            leaving.append((edge, grad))
        if number >= first and node not in queued:
            queued.add(node)
            heapq.heappush(ready, (-number, node))

    for edge, tangent in tangents.items():
        send(edge, tangent)
    while ready:
        _, node = heapq.heappop(ready)
        given = [grads.pop((node, n), None) for n in range(len(input_metadata(node)))]
        for edge, grad in _apply(node, given, run_custom):
            if edge[0] is not None and grad is not None:
                send(edge, grad)
    return [*leaving, *grads.items()]


def _apply(
    node: Any, given: list[Tensor | None], run_custom: Callable[..., Any]
) -> list[tuple[Edge, Tensor | None]]:
    if not is_custom(node):
        return [*zip(node.next_functions, _as_tuple(node(*given)), strict=True)]
    device = next(grad.device for grad in given if grad is not None)
    # An output that isn't differentiable, or no tensor at all, has no dtype here.
    zeros = [
        torch.zeros(wanted.shape, dtype=wanted.dtype, device=device)
        if grad is None and _has_dtype(wanted)
        else grad
        for grad, wanted in zip(given, input_metadata(node), strict=True)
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
