"""Describes the nodes of an ATen graph to the compiler, and asks which it can fuse."""

import operator
import os
import re
from collections.abc import Callable
from typing import Any

import torch
from torch.fx import Node

from qfuse import _definitions, _native
from qfuse._report import SourceLine
from qfuse._tracer import Call

_SUPPORTED = frozenset(_native.supported_ops())
# These say where a result goes or how it is tracked, and `_why_misplaced` looks at the result.
_PLACEMENT = frozenset({"device", "layout", "pin_memory", "non_blocking", "implicit"})
_FRAME = re.compile(r'^\s*File "(.*)", line (\d+), in .*\n?(?!\s*File ")(.*)', re.MULTILINE)
_TORCH_FOLDER = os.path.dirname(torch.__file__) + os.sep
# What a size that depends on data is taken to be while the graph is partitioned.
_UNKNOWN_SIZE = 8


def op_name(node: Node) -> str:
    """The op without its overload, such as `aten.add`."""
    target: Any = node.target
    if isinstance(target, torch._ops.OpOverload):
        return str(target.overloadpacket)
    name = getattr(target, "__name__", str(target))
    return f"operator.{name}" if getattr(operator, name, None) is target else name


def source_line(node: Node) -> SourceLine | None:
    """The innermost line that led to a node, outside PyTorch if there is one."""
    frames = _FRAME.findall(node.meta.get("stack_trace") or "")
    lines = [
        SourceLine(file=file, line=int(line), text=text.strip()) for file, line, text in frames
    ]
    outside = [line for line in lines if not line.file.startswith(_TORCH_FOLDER)]
    return (outside or lines)[-1] if lines else None


def tensors_of(node: Node) -> list[torch.Tensor]:
    """The traced stand-ins for the tensors that a node gives."""
    value = node.meta.get("val")
    items = value if isinstance(value, tuple | list) else [value]
    return [item for item in items if isinstance(item, torch.Tensor)]


def device_of(node: Node) -> torch.device | None:
    """Where a node runs: where its result is, or for a check its operand. A size runs nowhere."""
    tensors = tensors_of(node)
    if not tensors and is_check(node):
        tensors = tensors_of(node.all_input_nodes[0])
    return tensors[0].device if tensors else None


def is_check(node: Node) -> bool:
    return op_name(node) == "aten._assert_async"


def hint(size: Any) -> Any:
    """A symbolic number's value in the call that was traced."""
    if not isinstance(size, torch.SymInt | torch.SymFloat | torch.SymBool):
        return size
    if size.node.hint is None:
        return float(_UNKNOWN_SIZE) if isinstance(size, torch.SymFloat) else _UNKNOWN_SIZE
    return size.node.hint


def describe(node: Node, position: Callable[[Node], int], first: int) -> list[Call]:
    """The calls for a node, numbered from `first`. A value is a tuple that holds its `position`."""
    if _definitions.is_defined(op_name(node)):
        return _definitions.expand(node, position, first)

    def plain(arg: Any) -> Any:
        if isinstance(arg, Node):
            return (position(arg),)
        if isinstance(arg, list | tuple):
            return [plain(item) for item in arg]
        return str(arg).removeprefix("torch.") if isinstance(arg, torch.memory_format) else arg

    named: dict[str, Any]
    if isinstance(node.target, torch._ops.OpOverload):
        parameters = node.target._schema.arguments
        named = {parameter.name: parameter.default_value for parameter in parameters}
        named |= dict(zip(named, node.args, strict=False)) | dict(node.kwargs)
    else:
        named = dict(zip(("self", "other"), node.args, strict=False))
    return [
        (op_name(node), [(key, plain(arg)) for key, arg in named.items() if key not in _PLACEMENT])
    ]


def why_unfused(node: Node, dialect_on: Callable[[torch.device], _native.Dialect]) -> str | None:
    """Why a call must run in PyTorch, going by what was traced."""
    if op_name(node) not in _SUPPORTED and not _definitions.is_defined(op_name(node)):
        if isinstance(node.target, torch._ops.HigherOrderOperator):
            return "it runs in PyTorch with all the ops inside it"
        if op_name(node) == "aten.copy_":
            return "PyTorch writes the result back to the input"
        return "qfuse has no lowering for this op"
    device = device_of(node) or torch.device("cpu")
    inputs = node.all_input_nodes
    operands = [_operand(source.meta.get("val"), device) for source in inputs]
    if None in operands:
        return "an operand is neither a tensor nor a number"
    try:
        return _why_misplaced(node, device) or _native.why_declined(
            describe(node, inputs.index, len(inputs)), operands, dialect_on(device)
        )
    except ValueError as error:
        return str(error)


def _operand(value: Any, device: torch.device) -> Any:
    if isinstance(value, torch.Tensor):
        strides = value.stride() if value.layout == torch.strided else value.shape
        on_host = value.device != device
        return value.dtype, [*map(hint, value.shape)], [*map(hint, strides)], on_host
    return hint(value) if isinstance(hint(value), int | float) else None


def _why_misplaced(node: Node, device: torch.device) -> str | None:
    if device.type not in ("cpu", "cuda") or (device.type == "cuda" and torch.version.hip):
        return f"qfuse has no target for {device.type} devices"
    if node.kwargs.get("pin_memory"):
        return "the result is in pinned memory"
    if device_of(node) is None:
        return None
    for tensor in (t for source in (node, *node.all_input_nodes) for t in tensors_of(source)):
        if tensor.layout != torch.strided or tensor.is_nested:
            return "a tensor isn't strided"
        if tensor.device != device and (tensor.device.type != "cpu" or tensor.dim() > 0):
            return "it moves data between devices"
    return None
