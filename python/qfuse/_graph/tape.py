"""A functional FX graph, built from ops as they run. It follows views and writes by itself.

A write makes a new node for the whole storage, and each view of it is taken again when it is next
read. Tensors from outside are written once, at the end, so a replay can stop early unharmed.
"""

import operator
import weakref
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor, fx
from torch.fx.node import map_aggregate

from qfuse._base.report import SourceLine
from qfuse._graph import mutation
from qfuse._graph.limits import Unrecordable, current_line
from qfuse._graph.nodes import PLAIN, Traced, traced
from qfuse._torch.graphs import add_node
from qfuse._torch.tensors import set_versions, version_of

aten = torch.ops.aten


@dataclass(eq=False)
class Storage:
    # What its first tensor holds now, and how many writes have led there.
    node: fx.Node
    writes: int = 0
    # Where it is from outside: the tensor, its node on entry, and its contents and version then.
    outer: Tensor | None = None
    entry: fx.Node | None = None
    backup: tuple[Tensor, int] | None = None


@dataclass(eq=False)
class Value:
    """A tensor. It is the first of its storage, or a view of another by an op and its arguments."""

    storage: Storage
    traced: Traced
    offset: int
    parent: "Value | None" = None
    view: tuple[Any, tuple[Any, ...]] = (None, ())
    # The nodes that have been made for a view, by the number of writes before each.
    nodes: dict[int, fx.Node] = field(default_factory=dict)


def itself(tensor: Tensor) -> Tensor:
    return tensor


class Tape:
    def __init__(self, admit: Callable[[Tensor], bool]) -> None:
        """`admit` says whether a tensor from outside is an input. Otherwise it is a constant."""
        self.graph, self.admit = fx.Graph(), admit
        self.inputs: list[Storage] = []
        self.constants: dict[str, Tensor] = {}
        self.line: Callable[[], SourceLine | None] = current_line
        self._by_identity: dict[int, tuple[weakref.ref[Tensor], Value]] = {}
        self._by_memory: weakref.WeakKeyDictionary[Any, list[Value]] = weakref.WeakKeyDictionary()

    def emit(self, op: Any, args: Sequence[Any], kwargs: Any = None, result: Any = None) -> fx.Node:
        """Adds a call. `result` is what it gave, or a description of that."""
        name = getattr(op, "overloadpacket", op).__name__.rpartition(".")[2].strip("_")
        node = add_node(self.graph, "call_function", op, tuple(args), kwargs or {}, name)
        is_many = isinstance(result, tuple | list) and not isinstance(result, Traced)
        node.meta["val"] = [*map(_described, result)] if is_many else _described(result)
        node.meta["source_line"] = self.line()
        return node

    def item(self, many: fx.Node, index: int) -> fx.Node:
        return self.emit(operator.getitem, (many, index), result=many.meta["val"][index])

    def known(self, tensor: Tensor) -> Value | None:
        reference, value = self._by_identity.get(id(tensor), (None, None))
        return value if reference is not None and reference() is tensor else None

    def bind(self, tensor: Tensor, value: Value) -> Value:
        self._by_identity[id(tensor)] = weakref.ref(tensor), value
        self._by_memory.setdefault(tensor.untyped_storage(), []).append(value)
        return value

    def own(self, tensor: Tensor, node: fx.Node) -> Value:
        """Takes a tensor for the first of a new storage."""
        if tensor.layout != torch.strided or tensor.is_nested or tensor.is_quantized:
            raise Unrecordable("it uses a sparse, nested or quantized tensor", self.line())
        node.meta["val"] = traced(tensor)
        return self.bind(
            tensor, Value(Storage(node), node.meta["val"], int(tensor.storage_offset()))
        )

    def view(self, tensor: Tensor, parent: Value, op: Any, args: Sequence[Any]) -> Value:
        offset = int(tensor.storage_offset())
        value = Value(parent.storage, traced(tensor), offset, parent, (op, tuple(args)))
        self.read(value)
        return self.bind(tensor, value)

    def input(self, tensor: Tensor) -> Value:
        value = self.own(tensor, self.graph.placeholder(f"arg{len(self.inputs)}"))
        value.storage.outer, value.storage.entry = tensor, value.storage.node
        self.inputs.append(value.storage)
        return value

    def constant(self, tensor: Tensor) -> Value:
        name = f"constant{len(self.constants)}"
        self.constants[name] = tensor.detach().clone()
        source = self.graph.create_node("get_attr", name)
        source.meta["val"] = traced(tensor)
        return self.own(tensor, self.emit(aten.lift_fresh_copy.default, [source]))

    def value(self, tensor: Tensor) -> Value:
        if (value := self.known(tensor)) is not None:
            return value
        try:
            return (
                self.input(tensor)
                if self.admit(tensor)
                else self._twin(tensor) or self.constant(tensor)
            )
        except Unrecordable:
            if type(tensor) not in PLAIN or (value := self._twin(tensor)) is None:
                raise
            return value

    def _twin(self, tensor: Tensor) -> Value | None:
        """`.data` and autograd make new tensors over the same elements, without an op."""
        layout = traced(tensor), tensor.storage_offset()
        for other in reversed(self._by_memory.get(tensor.untyped_storage(), ())):
            if (other.traced, other.offset) == layout:
                return self.view(tensor, other, aten.detach.default, ())
        return None

    def read(self, value: Value) -> fx.Node:
        if value.parent is None:
            return value.storage.node
        if value.storage.writes not in value.nodes:
            op, args = value.view
            node = self.emit(op, (self.read(value.parent), *args), result=value.traced)
            value.nodes = {value.storage.writes: node}
        return value.nodes[value.storage.writes]

    def nodes_for(self, args: Any) -> Any:
        return map_aggregate(
            args, lambda x: self.read(self.value(x)) if isinstance(x, Tensor) else x
        )

    def before_write(self, tensor: Tensor) -> None:
        storage = self.value(tensor).storage
        if storage.outer is not None and storage.backup is None:
            if storage.outer.requires_grad and tensor.requires_grad and torch.is_grad_enabled():
                raise Unrecordable("it writes to an input that needs a gradient", self.line())
            dims = zip(storage.outer.shape, storage.outer.stride(), strict=True)
            if any(size > 1 and stride == 0 for size, stride in dims):
                raise Unrecordable("it writes to an input that overlaps itself", self.line())
            storage.backup = backup_of(storage.outer)

    def write(self, tensor: Tensor, node: fx.Node) -> None:
        """The tensor now holds the node's value, broadcast and converted."""
        value = self.value(tensor)
        if traced(tensor) != value.traced:
            self.resize(tensor)
        node = self.emit(aten.copy.default, (self.read(value), node), result=value.traced)
        while (parent := value.parent) is not None:
            whole, like = self.read(parent), parent.traced
            call = mutation.inverse(*value.view, like, parent.parent is None, whole, node)
            if call is None:
                raise Unrecordable(f"it writes through {value.view[0]}", self.line())
            if call[0] is aten.view.default:
                packed = {"memory_format": torch.contiguous_format}
                call = (
                    call[0],
                    (self.emit(aten.clone.default, [node], packed, value.traced), like.shape),
                )
            node = self.emit(
                aten.copy.default, (whole, self.emit(call[0], call[1], result=like)), result=like
            )
            value = parent
        value.storage.node = node
        value.storage.writes += 1

    def resize(self, tensor: Tensor) -> None:
        """Follows a change of shape. The elements that were there stay, as eager keeps them."""
        value, like = self.value(tensor), traced(tensor)
        old = value.traced
        if value.parent is not None or not tensor.is_contiguous() or old.dtype != like.dtype:
            raise Unrecordable("it resizes a view", self.line(), passing=True)
        args = self.read(value), like.shape
        value.traced, value.storage.node = like, self.emit(resized, args, result=like)
        value.storage.writes += 1

    def write_back(self) -> None:
        """Ends the graph's writes to its inputs. From here on, their views are the inputs' own."""
        for storage in self.inputs:
            if storage.backup and storage.entry and storage.outer is not None:
                target, like = storage.entry, storage.node.meta["val"]
                versions = _version(storage.outer) - storage.backup[1]
                # A later call's tensor may have the counter that an inference tensor lacks.
                versions += storage.outer.is_inference()
                if like.shape != target.meta["val"].shape:
                    target = self.emit(aten.resize_.default, (target, like.shape), result=like)
                    versions = max(0, versions - 1)
                self.emit(mutation.write, (target, storage.node, versions), result=like)
                storage.node, storage.writes = storage.entry, storage.writes + 1

    def alias_inputs(self) -> dict[fx.Node, Storage]:
        """From here on, each input is read through a node of its own, which stands for the tensor
        as it is at that later time."""
        for storage in self.inputs:
            like = traced(storage.outer) if storage.outer is not None else None
            storage.node = self.emit(itself, [storage.node], result=like)
            storage.writes += 1
        return {storage.node: storage for storage in self.inputs}

    def undo(self) -> list[tuple[Tensor, tuple[Tensor, int]]]:
        """Puts the inputs back as they were. Gives each that was written, with what it held."""
        written = [(s.outer, s.backup) for s in self.inputs if s.backup and s.outer is not None]
        held = [(tensor, backup_of(tensor)) for tensor, _ in written]
        for tensor, backup in written:
            restore(tensor, backup)
        return held


def backup_of(tensor: Tensor) -> tuple[Tensor, int]:
    return tensor.detach().clone(), _version(tensor)


def restore(tensor: Tensor, backup: tuple[Tensor, int]) -> None:
    contents, version = backup
    if tensor.shape != contents.shape:
        tensor.resize_(contents.shape)
    tensor.data.copy_(contents)
    if version >= 0 and set_versions:
        set_versions((tensor,), (version,))


def resized(tensor: Tensor, shape: list[int]) -> Tensor:
    kept = tensor.flatten()[: torch.Size(shape).numel()]
    return torch.cat([kept, kept.new_zeros(torch.Size(shape).numel() - len(kept))]).view(shape)


def _version(tensor: Tensor) -> int:
    return -1 if tensor.is_inference() else version_of(tensor)


def _described(result: Any) -> Any:
    return traced(result) if isinstance(result, Tensor) else result
