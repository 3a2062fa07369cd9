"""Rewrites of the ATen graph that let more of it fuse. Each keeps eager's bits.

They need what lowering a single op doesn't have: the ops before it, or an answer from eager.
"""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.fx import Graph, Node

from qfuse._graph.nodes import Traced, is_tensor, op_name, tensors_of, traced, viewed
from qfuse._runtime import tables as _tables
from qfuse._torch.dialect import really_running

aten = torch.ops.aten

_NARROW = (torch.bfloat16, torch.float16)
_TABULATED = frozenset(
    f"aten.{name}" for name in "exp exp2 log log2 rsqrt pow tanh erf sin cos sigmoid silu".split()
)
_ROUNDINGS = (aten.floor.default, aten.ceil.default, aten.round.default)
# These give whole numbers whenever their operands are whole.
_KEEP_WHOLE = frozenset(
    f"aten.{name}"
    for name in (
        "add sub rsub mul neg abs clamp clamp_min clamp_max minimum maximum amin amax where "
        "masked_fill clone _to_copy full scalar_tensor zeros ones arange"
    ).split()
)
_MOVES = frozenset(["aten.clone", "aten.cat", "aten.stack", "aten._to_copy", "aten.copy"])


def inline_constants(graph: Graph, constants: dict[Any, Any]) -> None:
    """Spells `torch.tensor(3)` as a number, so that its value can simplify the kernel."""
    for node in graph.find_nodes(op="call_function", target=aten.lift_fresh_copy.default):
        source = node.all_input_nodes[0]
        constant = constants[source.target] if source.op == "get_attr" else None
        if type(constant) is Tensor and constant.numel() == 1 and not constant.is_complex():
            with really_running():
                node.args = (list(constant.shape), constant.item())
            node.target = aten.full.default
            node.kwargs = {"dtype": constant.dtype, "device": constant.device}


class _OfOneTensor:
    """An op with its other arguments bound. Keywords are only for the lowering."""

    def __init__(self, op: Any, args: tuple[Any, ...]) -> None:
        self.op, self.args, self.__name__ = op, args, str(op.overloadpacket)

    def __call__(self, x: Tensor, **_for_lowering: Any) -> Tensor:
        return self.op(*(x if arg is ... else arg for arg in self.args))  # type: ignore[no-any-return]


@functools.lru_cache(maxsize=256)
def _bound(op: Any, args: tuple[Any, ...], _spelling: str) -> _OfOneTensor:
    return _OfOneTensor(op, args)


def _of_one_tensor(op: Any, *args: Any) -> _OfOneTensor:
    """The tensor goes where `args` has an ellipsis. Numbers are spelled, since -0.0 equals 0.0."""
    return _bound(op, args, repr(args))


def _as_function(node: Node) -> _OfOneTensor | None:
    if len(node.all_input_nodes) != 1 or node.kwargs or not is_tensor(node.all_input_nodes[0]):
        return None
    args: list[Any] = [... if isinstance(arg, Node) else arg for arg in node.args]
    return _of_one_tensor(node.target, *args)


def rewrite(graph: Graph, constants: dict[Any, Any], is_fusable: Callable[[Node], bool]) -> None:
    """Adds the tables that it needs to `constants`."""
    inline_constants(graph, constants)
    rewriter = _Rewriter(graph, constants)
    for node in [*graph.nodes]:
        if not isinstance(node.target, torch._ops.OpOverload) or not is_tensor(node):
            continue
        (result,), op = tensors_of(node), op_name(node)
        if result.device.type not in ("cpu", "cuda"):
            continue
        if result.dtype == torch.float4_e2m1fn_x2:
            rewriter.move_as_bytes(node)
        elif result.dtype in _NARROW and op in _TABULATED and not is_fusable(node):
            rewriter.tabulate(node)
        elif result.dtype == torch.float32 and op == "aten.log2" and not is_fusable(node):
            rewriter.round_logarithm(node)
        elif result.dtype == torch.float32 and op in ("aten.exp2", "aten.pow", "aten.ldexp"):
            rewriter.raise_two(node)


class _Rewriter:
    def __init__(self, graph: Graph, constants: dict[Any, Any]) -> None:
        self.graph, self.constants = graph, constants
        self.whole: dict[Node, bool] = {}

    def _before(self, node: Node, op: Any, args: Sequence[Any], like: Traced) -> Node:
        with self.graph.inserting_before(node):
            added = self.graph.call_function(op, tuple(args))
        added.meta = {
            key: node.meta[key] for key in ("stack_trace", "source_line") if key in node.meta
        }
        added.meta["val"] = like
        return added

    def _constant(self, node: Node, tensor: Tensor) -> Node:
        name = f"qfuse_table_{len(self.constants)}"
        self.constants[name] = tensor
        with self.graph.inserting_before(node):
            added = self.graph.create_node("get_attr", name)
        added.meta["val"] = traced(tensor)
        return added

    def tabulate(self, node: Node) -> None:
        if (function := _as_function(node)) is None:
            return
        (x,), layout = tensors_of(node.all_input_nodes[0]), _layout_of(node)
        if x.dtype in _NARROW and (table := _tables.of_every_value(function, x.dtype, x.device)):
            node.target, node.args = function, tuple(node.all_input_nodes)
            values = self._constant(node, table.values)
            node.kwargs = {"table": values, "dense_only": table.dense_only, **layout}

    def round_logarithm(self, node: Node) -> None:
        """The logarithm that only a rounding reads is replaced by what that rounding gives."""
        readers, function = {user.target for user in node.users}, _as_function(node)
        if function is None or len(readers) != 1 or not readers <= {*_ROUNDINGS}:
            return
        if (steps := _tables.log2_steps(*readers, tensors_of(node)[0].device)) is not None:
            node.target, node.kwargs = function, {"steps": self._constant(node, steps)}

    def raise_two(self, node: Node) -> None:
        exponent = node.args[-1]
        if (
            not isinstance(exponent, Node)
            or not is_tensor(exponent)
            or not self._is_whole(exponent)
        ):
            return
        (n,), op = tensors_of(exponent), op_name(node)
        if op == "aten.ldexp":
            base = node.args[0]
            if isinstance(base, Node) and n.dtype == tensors_of(base)[0].dtype == torch.float32:
                power = self._before(node, aten.pow.Scalar, (2.0, exponent), n)
                node.target, node.args = aten.mul.Tensor, (base, power)
                self.raise_two(power)
            return
        if op == "aten.exp2":
            function = _of_one_tensor(aten.exp2.default, ...)
        elif _is_two(node.args[0], tensors_of(node)[0], n):
            function = _of_one_tensor(aten.pow.Scalar, 2.0, ...)
        else:
            return
        if n.dtype != torch.bool and _tables.gives_powers_of_two(function, n.dtype, n.device):
            sources = node.all_input_nodes
            node.kwargs = {"whole": True} | _layout_of(node)
            node.target, node.args = function, (exponent,)
            for unread in (source for source in sources if not source.users):
                self.graph.erase_node(unread)

    def _is_whole(self, root: Node) -> bool:
        waiting = [root]
        while waiting:
            node = waiting[-1]
            sources = node.all_input_nodes if _keeps_whole(node) and not _gives_whole(node) else []
            if unknown := [source for source in sources if source not in self.whole]:
                waiting += unknown
                continue
            inherits = _keeps_whole(node) and all(self.whole[source] for source in sources)
            self.whole[waiting.pop()] = _gives_whole(node) or inherits
        return self.whole[root]

    def move_as_bytes(self, node: Node) -> None:
        """Packed FP4 is only ever moved, so it moves as `uint8` and is viewed as FP4 at the end."""
        sources = [source for source in node.all_input_nodes if is_tensor(source)]
        is_move = op_name(node) in _MOVES or (viewed(node) and node.target is not aten.view.dtype)
        if not is_move or any(tensors_of(s)[0].dtype != torch.float4_e2m1fn_x2 for s in sources):
            return
        for source in sources:
            like = tensors_of(source)[0]._replace(dtype=torch.uint8)
            inner = source.all_input_nodes[0] if source.target is aten.view.dtype else None
            if inner is None or tensors_of(inner) != [like]:
                inner = self._before(node, aten.view.dtype, (source, torch.uint8), like)
            node.replace_input_with(source, inner)
            if not source.users and source.target is aten.view.dtype:
                self.graph.erase_node(source)
        moved = self._before(
            node, node.target, node.args, tensors_of(node)[0]._replace(dtype=torch.uint8)
        )
        moved.kwargs = {key: arg for key, arg in node.kwargs.items() if key != "dtype"}
        node.target, node.args, node.kwargs = aten.view.dtype, (moved, torch.float4_e2m1fn_x2), {}


def _layout_of(node: Node) -> dict[str, Any]:
    """A number to the power of a tensor is row-major, unlike other elementwise results."""
    return {"row_major": True} if node.target is aten.pow.Scalar else {}


def _is_two(base: Any, result: Traced, exponent: Traced) -> bool:
    if not isinstance(base, Node):
        return bool(base == 2)
    fills = {"aten.full": 1, "aten.full_like": 1, "aten.scalar_tensor": 0}
    position = fills.get(op_name(base))
    is_laid_out_alike = (result.shape, result.strides) == (exponent.shape, exponent.strides)
    return position is not None and bool(base.args[position] == 2) and is_laid_out_alike


def _gives_whole(node: Node) -> bool:
    dtype = tensors_of(node)[0].dtype if is_tensor(node) else torch.float32
    is_integer = not (dtype.is_floating_point or dtype.is_complex)
    return is_integer or node.target in (*_ROUNDINGS, aten.trunc.default)


def _keeps_whole(node: Node) -> bool:
    if not is_tensor(node) or tensors_of(node)[0].dtype.itemsize < 2:
        return False
    numbers = (arg for arg in (*node.args, *node.kwargs.values()) if isinstance(arg, float))
    is_view = viewed(node) is not None and node.target is not aten.view.dtype
    return (is_view or op_name(node) in _KEEP_WHOLE) and all(n.is_integer() for n in numbers)
