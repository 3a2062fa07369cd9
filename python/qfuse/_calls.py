"""Describes the nodes of an ATen graph to the compiler, and asks which it can fuse."""

import functools
import math
from collections.abc import Callable
from typing import Any

import torch
from torch.fx import Node

from qfuse import _definitions, _native
from qfuse._graph.nodes import WRITES, device_of, hint, is_tensor, op_name, tensors_of, viewed
from qfuse._runtime import faults as _faults
from qfuse._tracer import Call

_SUPPORTED = frozenset(_native.supported_ops())
# These say where a result goes or how it is tracked, and `_why_misplaced` looks at the result.
_PLACEMENT = frozenset({"device", "layout", "pin_memory", "non_blocking", "implicit"})
_CPU = torch.device("cpu")
_FAULTS: set[str] = set()


@functools.cache
def _defaults(target: Any) -> dict[str, Any]:
    """An op's parameters in order, each with its default."""
    if isinstance(target, torch._ops.OpOverload):
        return {parameter.name: parameter.default_value for parameter in target._schema.arguments}
    return {"self": None, "other": None}


def _plain(arg: Any, position: Callable[[Node], int]) -> Any:
    if isinstance(arg, Node):
        return (position(arg),)
    if isinstance(arg, (list, tuple)):
        return [_plain(item, position) for item in arg]
    return str(arg).removeprefix("torch.") if type(arg) is torch.memory_format else arg


def describe(node: Node, position: Callable[[Node], int], first: int) -> list[Call]:
    """The calls for a node, numbered from `first`. A value is a tuple that holds its `position`."""
    if _definitions.is_defined(node.target):
        return _definitions.expand(node, position, first, describe)
    op, defaults = op_name(node), _defaults(node.target)
    named = {**defaults, **dict(zip(defaults, node.args, strict=False)), **node.kwargs}
    given = ((key, arg) for key, arg in named.items() if arg is not None and key not in _PLACEMENT)
    return [(op, [(key, _plain(arg, position)) for key, arg in given])]


def why_unfused(node: Node, dialect_on: Callable[[torch.device], _native.Dialect]) -> str | None:
    """Why a call must run in PyTorch, going by what was traced."""
    op = op_name(node)
    if op not in _SUPPORTED and not _definitions.is_defined(node.target):
        if isinstance(node.target, torch._ops.HigherOrderOperator):
            return "it runs in PyTorch with all the ops inside it"
        if op == "aten.copy_":
            return "PyTorch writes the result back to the input"
        if op in ("aten._local_scalar_dense", "aten.equal", "tolist"):
            return "Python reads this value"
        return "qfuse has no lowering for this op"
    if op == "aten.copy" and _has_gaps(node) and _strides_are_seen(node):
        return "it writes to a tensor with gaps, whose strides a later op sees"
    device, inputs = device_of(node) or _CPU, node.all_input_nodes
    operands = [_operand(source, device) for source in inputs]
    if None in operands:
        return "an operand is neither a tensor nor a number"
    try:
        return _why_misplaced(node, device) or _native.why_declined(
            describe(node, inputs.index, len(inputs)), operands, dialect_on(device)
        )
    except ValueError as error:
        return str(error)
    except _native.Fault as fault:
        _faults.report(op, str(fault), _FAULTS)
        return str(fault)


def _strides_are_seen(root: Node) -> bool:
    """Whether a value is put to any use but being written into another tensor."""
    waiting, found = [root], {root}
    while waiting:
        node = waiting.pop()
        for user in node.users.keys() - found:
            is_written = op_name(user) in WRITES
            if viewed(user) is node or (is_written and user.args[0] is node):
                waiting.append(user)
                found.add(user)
            elif not is_written and user.kwargs.get("memory_format") != torch.contiguous_format:
                return True
    return False


def _has_gaps(node: Node) -> bool:
    (tensor,) = tensors_of(node)
    dims = zip(tensor.shape, tensor.strides or [], strict=False)
    return sum((size - 1) * stride for size, stride in dims) >= math.prod(tensor.shape) > 0


def _operand(node: Node, device: torch.device) -> Any:
    value = node.meta.get("val")
    if is_tensor(node):
        (tensor,) = tensors_of(node)
        return tensor.dtype, tensor.shape, tensor.strides or [], tensor.device != device
    return hint(value) if isinstance(hint(value), int | float) else None


def _why_misplaced(node: Node, device: torch.device) -> str | None:
    if device != _CPU and (device.type != "cuda" or torch.version.hip):
        return f"qfuse has no target for {device.type} devices"
    if node.kwargs.get("pin_memory"):
        return "the result is in pinned memory"
    if device_of(node) is None:
        return None
    for tensor in [t for source in (node, *node.all_input_nodes) for t in tensors_of(source)]:
        if tensor.strides is None:
            return "a tensor isn't strided"
        if tensor.device != device and (tensor.device != _CPU or tensor.shape):
            return "it moves data between devices"
    return None
