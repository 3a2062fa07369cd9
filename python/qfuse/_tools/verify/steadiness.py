"""Finds the results whose bits eager itself doesn't define, by making its free choices otherwise.

Those choices are which NaN a NaN is, the sign of a zero that a minimum or maximum picks from zeros
of both signs, and the integer that a float beyond 32 bits converts to.
"""

import functools

import torch
from torch import Tensor, fx

from qfuse._graph.nodes import op_name
from qfuse._graph.typed import Values, run_in_pytorch
from qfuse._tools.verify.run import Run
from qfuse._torch.compare import RAW, differs
from qfuse._torch.trees import tree_leaves, tree_structure, tree_unflatten

# The bits that are tried where eager is free to choose.
FILLS = (-1, 0, 0x55555555)
_EXTREMES = frozenset(f"aten.{name}" for name in ("amax", "amin", "aminmax", "max", "min"))


def unsteady_results(run: Run) -> dict[int, Tensor]:
    """For each result by position, the elements that depend on a free choice."""
    found: dict[int, Tensor] = {}
    usual = run.values(run.results)
    usual = {node: usual[node] for node in run.results}
    for fill in FILLS:
        try:
            other = run.values(run.results, functools.partial(run_otherwise, fill=fill))
        except (RuntimeError, IndexError):  # Such an integer may be an index.
            continue
        for position, node in enumerate(run.results):
            if other[node].shape == usual[node].shape:
                found[position] = differs(other[node], usual[node]) | found.get(position, False)
    return found


def run_otherwise(node: fx.Node, values: Values, fill: int) -> None:
    run_in_pytorch(node, values)
    sources, op, result = node.all_input_nodes, op_name(node), values[node]
    x = values[sources[-1]] if sources else None
    if not isinstance(x, Tensor) or not x.is_floating_point() or x.dtype == torch.float4_e2m1fn_x2:
        return
    if op in _EXTREMES and len(sources) == 1:
        values[node] = _with_other_zeros(node, x, result)
    elif op in ("aten._to_copy", "aten.copy") and _is_integer(result):
        limit = 2.0**63 if result.dtype == torch.int64 else 2.0**31
        is_defined = (x.double().abs() < limit).to(result.device)
        values[node] = torch.where(is_defined, result, torch.tensor(fill).to(result))
    elif op == "aten.view" and result.dtype != x.dtype and x.itemsize > 1:
        # The exponent of a NaN is always the same.
        info, raw = torch.finfo(x.dtype), x.view(RAW[x.itemsize])
        free = int(1 / info.eps) // 2 - 1 - 2 ** (info.bits - 1)
        values[node] = torch.where(x.isnan(), raw ^ (free & fill), raw).view(result.dtype)
    elif op in ("aten.signbit", "aten.copysign") and fill:
        other = dict(values) | {sources[-1]: torch.where(x.isnan(), -x, x)}
        run_in_pytorch(node, other)
        values[node] = other[node]


def _is_integer(x: Tensor) -> bool:
    return not (x.is_floating_point() or x.is_complex() or x.dtype == torch.bool)


def _with_other_zeros(node: fx.Node, x: Tensor, result: object) -> object:
    def reduced(operand: Tensor) -> list[Tensor]:
        values = {node.all_input_nodes[0]: operand}
        run_in_pytorch(node, values)
        return tree_leaves(values[node])

    # An extreme of these signs is nonzero both ways round only where both zeros occur.
    signs = torch.where(x == 0, torch.where(x.signbit(), 1, -1), 0).to(x.dtype)
    parts = zip(tree_leaves(result), reduced(signs), reduced(-signs), strict=True)
    flipped = [
        torch.where((r == 0) & (a != 0) & (b != 0), -r, r) if r.is_floating_point() else r
        for r, a, b in parts
    ]
    return tree_unflatten(flipped, tree_structure(result))
