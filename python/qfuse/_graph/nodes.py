"""What the nodes of an ATen graph are, read once: asking a traced tensor is slow."""

import functools
import operator
import re
from collections.abc import Callable, Iterable
from typing import Any, NamedTuple

import torch
from torch.fx import Node

from qfuse import _native
from qfuse._base.report import SourceLine
from qfuse._graph.limits import TORCH_FOLDER
from qfuse._torch.ops import OpOverload

_FRAME = re.compile(r'^\s*File "(.*)", line (\d+), in .*\n?(?!\s*File ")(.*)', re.MULTILINE)
# What a size that depends on data is taken to be while the graph is partitioned.
_UNKNOWN_SIZE = 8
# The classes whose instances hold their own elements.
PLAIN = (torch.Tensor, torch.nn.Parameter)


class Traced(NamedTuple):
    """A tensor as it was in the call that was traced. A sparse one has no strides."""

    dtype: torch.dtype
    device: torch.device
    shape: list[int]
    strides: list[int] | None


def op_name(node: Node) -> str:
    """The op without its overload, such as `aten.add`."""
    return name_of(node.target)


@functools.lru_cache(maxsize=4096)
def name_of(target: Any) -> str:
    if isinstance(target, OpOverload):
        return str(target.overloadpacket)
    name = getattr(target, "__name__", str(target))
    return f"operator.{name}" if getattr(operator, name, None) is target else name


def source_line(node: Node) -> SourceLine | None:
    """The innermost line that led to a node, outside PyTorch if there is one."""
    if op_name(node) in ("aten.copy_", "qfuse.write") and isinstance(node.args[1], Node):
        # Inputs are written last, so the line is that of the value.
        return source_line(node.args[1])
    if "source_line" in node.meta:
        return node.meta["source_line"]  # type: ignore[no-any-return]
    frames = _FRAME.findall(node.meta.get("stack_trace") or "")
    lines = [
        SourceLine(file=file, line=int(line), text=text.strip()) for file, line, text in frames
    ]
    outside = [line for line in lines if not line.file.startswith(TORCH_FOLDER)]
    return (outside or lines)[-1] if lines else None


def hint(size: Any) -> Any:
    """A symbolic number's value in the call that was traced."""
    if type(size) not in (torch.SymInt, torch.SymFloat, torch.SymBool):
        return size
    if size.node.hint is None:
        return float(_UNKNOWN_SIZE) if isinstance(size, torch.SymFloat) else _UNKNOWN_SIZE
    return size.node.hint


def is_tensor(node: Node) -> bool:
    """AOTAutograd describes a tensor with a fake one, and `jit` with a `Traced`."""
    return isinstance(node.meta.get("val"), torch.Tensor | Traced)


def tensors_of(node: Node) -> list[Traced]:
    """The tensors that a node gives."""
    known: list[Traced] | None = node.meta.get("qfuse_tensors")
    if known is None:
        value = node.meta.get("val")
        items = value if isinstance(value, tuple | list) and not is_tensor(node) else [value]
        known = node.meta["qfuse_tensors"] = [
            item if isinstance(item, Traced) else traced(item)
            for item in items
            if isinstance(item, torch.Tensor | Traced)
        ]
    return known


def traced(tensor: torch.Tensor) -> Traced:
    if tensor.layout != torch.strided or tensor.is_nested:
        return Traced(tensor.dtype, tensor.device, [], None)
    shape, strides = (
        [n if type(n) is int else hint(n) for n in sizes]
        for sizes in (tensor.shape, tensor.stride())
    )
    return Traced(tensor.dtype, tensor.device, shape, strides)


def is_check(node: Node) -> bool:
    return op_name(node) == "aten._assert_async"


def is_op(node: Node) -> bool:
    """Whether a node touches tensors. Arithmetic on sizes and tuple indexing don't."""
    if node.op != "call_function" or node.target is operator.getitem:
        return False
    sources = node.all_input_nodes
    if op_name(node) == "aten._local_scalar_dense" and sources[0].op == "placeholder":
        # This is how a Python float that varies reaches the graph.
        return tensors_of(sources[0])[0].device.type != "cpu"
    return not op_name(node).startswith("aten.sym_") and any(map(tensors_of, [node, *sources]))


_is_view = functools.cache(_native.is_view)


def viewed(node: Node) -> Node | None:
    """The node whose storage this one shares."""
    viewer = node.args[0] if node.target is operator.getitem else node
    if isinstance(viewer, Node) and viewer.op == "call_function" and _is_view(op_name(viewer)):
        return node.all_input_nodes[0]
    return None


def owner_of(node: Node) -> Node:
    """The first node with this one's storage."""
    while (source := viewed(node)) is not None:
        node = source
    return node


def ancestors(roots: Iterable[Node], stop: Callable[[Node], bool] = lambda _: False) -> set[Node]:
    """The roots and what they are computed from, as far as the nodes that `stop` picks."""
    found: set[Node] = set()
    waiting = [*roots]
    while waiting:
        if (node := waiting.pop()) not in found:
            found.add(node)
            waiting += [] if stop(node) else node.all_input_nodes
    return found
