"""Keeps capture faithful: Dynamo and AOTAutograd rewrite a few ops into others with other bits."""

import contextlib
import functools
import os
from collections.abc import Iterator
from typing import Any

import torch
from torch._C import DispatchKey
from torch.fx import GraphModule, Node

_TENSORIFY = "TENSORIFY_PYTHON_SCALARS"
_PYTHON_COMPOSITE_KEYS = (DispatchKey.CompositeImplicitAutograd, DispatchKey.Autograd)


def restore_fused_ops(module: GraphModule) -> None:
    """Undoes Dynamo's spelling of `addcmul_`, `addcdiv_` and `add_(alpha=)` with Inductor's FMA."""
    for part in module.modules():
        if isinstance(part, GraphModule) and [node for node in part.graph.nodes if _restore(node)]:
            part.recompile()


def _restore(node: Node) -> bool:
    if node.op != "call_function" or not str(node.target).startswith("prims.fma"):
        return False
    term, factor, base = node.args
    if isinstance(factor, Node) and isinstance(factor.meta.get("example_value"), torch.Tensor):
        return False
    whole = {torch.mul: torch.addcmul, torch.div: torch.addcdiv}
    if isinstance(term, Node) and term.target in whole and len(term.users) == 1 and not term.kwargs:
        node.target, node.args, node.kwargs = (
            whole[term.target],
            (base, *term.args),
            {"value": factor},
        )
        node.graph.erase_node(term)
    else:
        node.target, node.args, node.kwargs = torch.add, (base, term), {"alpha": factor}
    return True


@functools.cache
def _resampling_ops() -> list[Any]:
    packets = (getattr(torch.ops.aten, name) for name in dir(torch.ops.aten) if "upsample" in name)
    return [getattr(packet, overload) for packet in packets for overload in packet.overloads()]


@contextlib.contextmanager
def faithful_tracing() -> Iterator[None]:
    """Has AOTAutograd keep Python floats as numbers, and `interpolate` as eager's own kernels.

    A float that became a 0-d tensor would be rounded to f32 before CUDA takes its reciprocal.
    Dynamo holds its compile lock meanwhile, so no other compilation sees these changes.
    """
    kernels = [
        (op, key)
        for op in _resampling_ops()
        for key in _PYTHON_COMPOSITE_KEYS
        if key in op.py_kernels
    ]
    removed = [(op, key, op.py_kernels.pop(key)) for op, key in kernels]
    setting = os.environ.get(_TENSORIFY)
    try:
        for op, _ in kernels:
            op._dispatch_cache.clear()
        os.environ[_TENSORIFY] = "0"
        yield
    finally:
        os.environ.pop(_TENSORIFY, None)
        os.environ.update({} if setting is None else {_TENSORIFY: setting})
        for op, key, kernel in removed:
            op.py_kernels[key] = kernel
            op._dispatch_cache.clear()
