"""Keeps capture faithful: Dynamo and AOTAutograd rewrite a few ops into others with other bits."""

import contextlib
import functools
import operator
import os
from collections.abc import Iterator
from typing import Any

import torch
from torch._C import DispatchKey
from torch._dynamo.exc import TensorifyScalarRestartAnalysis
from torch.fx import GraphModule, Node

_TENSORIFY = "TENSORIFY_PYTHON_SCALARS"
_PYTHON_COMPOSITE_KEYS = (DispatchKey.CompositeImplicitAutograd, DispatchKey.Autograd)


_retracing = False


def retrace_if_rewritten(module: GraphModule) -> None:
    """Has Dynamo trace again, without its decompositions, if it may have used one.

    It splits `add_(alpha=)`, `addcmul_` and `addcdiv_` before any back end is called, into ops that
    can't be told from a user's own. The setting is back as it was once the new graph arrives.
    """
    global _retracing
    config: Any = torch._dynamo.config
    if _retracing:
        _retracing, config.enable_dynamo_decompositions = False, True
    elif config.enable_dynamo_decompositions:
        graphs = (part.graph for part in module.modules() if isinstance(part, GraphModule))
        if any(_may_be_rewritten(node) for graph in graphs for node in graph.nodes):
            _retracing, config.enable_dynamo_decompositions = True, False
            # No other restart passes through a back end.
            raise TensorifyScalarRestartAnalysis


def _may_be_rewritten(node: Node) -> bool:
    if node.op == "call_method" and node.target == "add_":
        return getattr(node.args[-1], "target", None) in (torch.mul, operator.mul)
    return node.op == "call_function" and str(node.target).startswith("prims.fma")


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
