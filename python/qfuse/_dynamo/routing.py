"""Picks out the graphs of Dynamo's that AOTAutograd might not keep faithful, for the recorder.

Dynamo's graph is what eager runs. AOTAutograd makes its writes functional, drops what nothing
reads, and takes some ops apart in Python. That is relied on only in the plain cases below.
"""

import functools
import itertools
import operator
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor
from torch.fx import Graph, GraphModule, Node
from torch.fx.experimental.symbolic_shapes import statically_known_true

from qfuse._graph.harmless import is_harmless
from qfuse._graph.nodes import hint, traced
from qfuse._torch.ops import (
    DispatchKey,
    OpOverload,
    OpOverloadPacket,
    named_arguments,
    overload_of,
    overloads_of,
    packet_name,
    written_parameters,
)
from qfuse._torch.tensors import base_of, has_storage, identity_of, version_of
from qfuse._torch.trees import tensors_in, tree_leaves

_IN_PLACE_OPERATORS = frozenset(
    "setitem iadd isub imul itruediv ifloordiv imod ipow iand ior ixor ilshift irshift".split()
)
# A write through one of these has an exact inverse, which keeps the strides of what it views.
_PLAIN_VIEWS = frozenset(
    "getitem view view_as reshape flatten unflatten squeeze unsqueeze select narrow detach "
    "contiguous to float".split()
)
# These never fail for the dtype of their result.
_STORES = frozenset("setitem copy_ fill_ zero_ masked_fill_ index_put_ index_copy_".split())
_INTEGER_WRITES = frozenset(
    "add_ sub_ mul_ neg_ clamp_ iadd isub imul iand ior ixor ilshift irshift bitwise_and_ "
    "bitwise_or_ bitwise_xor_ scatter_ scatter_add_".split()
)
_INTEGER_SAFE = _INTEGER_WRITES - {"scatter_", "scatter_add_"} | {"copy_", "fill_", "output"}
# Their results don't depend on a tensor's values.
_SIZES = frozenset("size sym_size stride dim numel sym_numel".split())
# AOTAutograd follows these itself.
_BOOKKEEPING = frozenset(
    "_set_grad_enabled _enter_autocast _exit_autocast set_autocast_enabled set_autocast_dtype "
    "set_autocast_cache_enabled autocast_increment_nesting autocast_decrement_nesting "
    "clear_autocast_cache _log_api_usage_once _assert _assert_async _assert_scalar _check "
    "_assert_tensor_metadata sym_constrain_range_for_size _enter_inference_mode "
    "_exit_inference_mode item".split()
)
_NUMBERS = {
    **dict.fromkeys([int, torch.SymInt], torch.int64),
    **dict.fromkeys([float, torch.SymFloat], torch.float32),
    complex: torch.complex64,
}
# Their Python kernels call what the C++ ones do.
_FAITHFUL = ("empty", "broadcast_tensors", "split", "chunk")


def needs_recorder(module: GraphModule) -> bool:
    graphs = [part.graph for part in module.modules() if isinstance(part, GraphModule)]
    return not all(map(_is_plain, graphs))


def has_fixed_zero(module: GraphModule) -> bool:
    """Whether tracing has replaced a float that varies with zero, which has lost its sign.

    Its guard can't tell the signs apart either. AOTAutograd may add one, so this is asked after it.
    """
    graphs = [part.graph for part in module.modules() if isinstance(part, GraphModule)]
    values = (_value(node) for graph in graphs for node in graph.nodes)
    floats = (x for x in values if isinstance(x, float | torch.SymFloat))
    return any(hint(x) == 0 and statically_known_true(x == 0.0) for x in floats)


def drop_idle_dropout(module: GraphModule) -> None:
    """Eager gives back the operand, where tracing may copy it. A write would tell those apart."""
    idle = [*filter(_is_idle_dropout, module.graph.nodes)]
    if any(True for node in module.graph.nodes for _ in _written_by(node)):
        idle = [node for node in idle if _storage(node) == _storage(node.args[0])]
    for node in idle:
        node.replace_all_uses_with(node.args[0])
        module.graph.erase_node(node)
    if idle:
        module.recompile()


def _is_idle_dropout(node: Node) -> bool:
    if node.op != "call_function" or _name(node) != "dropout" or not node.args:
        return False
    given = dict(zip(("input", "p", "training"), node.args, strict=False)) | node.kwargs
    p = given.get("p", 0.5)
    is_off = given.get("training", given.get("train")) is False
    return isinstance(p, int | float) and (p == 0 or (is_off and 0 <= p <= 1))


def written_inputs(module: GraphModule) -> dict[int, int]:
    """Their positions, each with the number of writes that eager counts.

    Some ops write without saying so. Tracing counts those writes, unless in inference mode.
    """
    inputs = module.graph.find_nodes(op="placeholder")
    written = {_storage(target) for node in module.graph.nodes for target in _written_by(node)}
    dense = ((n, x) for n, x in enumerate(map(_value, inputs)) if _storage(x) is not None)
    counts = ((n, x, 0 if x.is_inference() else version_of(x)) for n, x in dense)
    return {
        n: count for n, x, count in counts if _storage(x) in written or x.is_inference() or count
    }


def _is_plain(graph: Graph) -> bool:
    """Goes backwards, so that it knows which nodes and storages are read later."""
    inputs = {*map(_storage, graph.find_nodes(op="placeholder"))} - {None}
    live: set[Node] = set()
    seen, may_raise_later = set(inputs), False
    for node in (
        node for node in reversed(graph.nodes) if node.op not in ("placeholder", "get_attr")
    ):
        targets = [*_written_by(node)]
        if _has_python_kernel(node) or not all(_is_plain_write(node, each) for each in targets):
            return False
        written = {*map(_storage, targets)}
        # Inputs are written last, so an error on a value would lose a write that eager has made.
        if may_raise_later and written & inputs:
            return False
        may_raise_later |= _checks_values(node)
        if node.op == "output" or written & seen or node in live or _name(node) in _BOOKKEEPING:
            sources = () if _name(node) in _SIZES else node.all_input_nodes
            live.update(sources)
            seen.update(map(_storage, sources))
        elif not _can_be_dropped(node):
            return False
    return True


def _name(node: Node) -> str:
    target = getattr(node.target, "overloadpacket", node.target)
    return str(getattr(target, "__name__", target))


def _value(node: Any) -> Any:
    return node.meta.get("example_value") if isinstance(node, Node) else node


def _storage(node: Any) -> int | None:
    value = _value(node)
    is_dense = isinstance(value, Tensor) and value.layout == torch.strided and not value.is_nested
    return identity_of(value.untyped_storage()) if is_dense and has_storage(value) else None


def _checks_values(node: Node) -> bool:
    """Whether it may raise at once for a value. On a GPU such an error ends the context."""
    operands = [x for x in map(_value, node.all_input_nodes) if isinstance(x, Tensor) and x.is_cpu]
    if _name(node).startswith(
        ("linalg_", "_assert", "cholesky", "inverse", "multinomial", "bernoulli")
    ):
        return bool(operands)
    has_integers = any(not x.is_floating_point() and x.dtype != torch.bool for x in operands)
    return has_integers and _name(node) not in _INTEGER_SAFE and not _can_be_dropped(node)


def _can_be_dropped(node: Node) -> bool:
    name, value = _name(node), _value(node)
    if name in ("getitem", "setitem"):
        return not any(isinstance(_value(x), Tensor) for x in tree_leaves(node.args[1]))
    if name in _SIZES or isinstance(value, torch.SymInt | torch.SymFloat | torch.SymBool):
        return True
    tensors = tensors_in(value)
    name = name[1:] if name in _IN_PLACE_OPERATORS else name
    return bool(tensors) and is_harmless(name, all(x.is_floating_point() for x in tensors))


@functools.cache
def _python_kernels() -> frozenset[str]:
    """The ops that tracing takes apart in Python, in place of what eager runs."""
    keys = DispatchKey.CompositeImplicitAutograd, DispatchKey.Autograd
    packets = (getattr(torch.ops.aten, name) for name in dir(torch.ops.aten))
    return frozenset(
        packet.__name__.removesuffix("_forward")
        for packet in packets
        if isinstance(packet, OpOverloadPacket)
        and not any(part in packet.__name__ for part in _FAITHFUL)
        and any(key in op.py_kernels for op in overloads_of(packet) for key in keys)
    )


def _has_python_kernel(node: Node) -> bool:
    name, is_on_cpu = _name(node), getattr(_value(node), "is_cpu", False)
    if name in ("batch_norm", "instance_norm"):
        # On a GPU, eager calls cuDNN.
        return not is_on_cpu
    if name == "dropout":
        return is_on_cpu or _is_idle_dropout(node)
    if name == "matmul" and len(node.args) == 2:
        # These are folded into one product in the same way.
        a, b = map(_value, node.args)
        return not (a.dim() == b.dim() > 1 or (a.dim() > b.dim() == 2 and _is_contiguous(a)))
    is_composite = name == "interpolate" or "dropout" in name
    return node.op == "call_module" or is_composite or name in _python_kernels()


def _written_by(node: Node) -> Iterator[Any]:
    name, op = _name(node), overload_of(node.target)
    if isinstance(op, OpOverloadPacket) and not packet_name(op).startswith("aten"):
        op = getattr(op, op.overloads()[0])
    if isinstance(op, OpOverload):
        given = named_arguments(op, node.args, node.kwargs)
        targets = [given.get(parameter) for parameter in written_parameters(op)]
    else:
        is_marked = name.endswith("_") and not name.endswith("__") and name not in ("and_", "or_")
        is_in_place = (
            is_marked or name.strip("_") in _IN_PLACE_OPERATORS or _is_asked_in_place(node)
        )
        first = node.args[:1] or [*node.kwargs.values()]
        targets = [*(first if is_in_place else ()), node.kwargs.get("out")]
    return (x for x in tree_leaves(targets) if isinstance(_value(x), Tensor))


def _is_asked_in_place(node: Node) -> bool:
    """As with `relu(x, inplace=True)`, however that is spelled."""
    code = getattr(node.target, "__code__", None)
    if code is None or "inplace" not in code.co_varnames[: code.co_argcount]:
        return False
    at = code.co_varnames.index("inplace")
    return bool(node.args[at] if at < len(node.args) else node.kwargs.get("inplace"))


def _is_plain_write(node: Node, target: Node) -> bool:
    """Whether it is to a contiguous tensor or a slice of one, which no other input shares."""
    name, dtype, storage = _name(node), _value(target).dtype, _storage(target)
    if name == "shallow_copy_data_":
        # This is `x.data = y`. AOTAutograd follows it, and refuses what it can't.
        return True
    others = [x for x in node.all_input_nodes if x is not target and _storage(x) is not None]
    if storage is None or "out" in node.kwargs or _is_no_plain_op(name):
        return False
    if storage in map(_storage, others) or not _can_cast(name, dtype, node):
        return False
    root = target
    while source := next((x for x in root.all_input_nodes if _storage(x) == storage), None):
        is_view = _name(root) in _PLAIN_VIEWS and _value(root).dtype == _value(source).dtype
        if not (is_view or source in _written_by(root)):
            return False
        root = source
    inputs = [x for x in node.graph.find_nodes(op="placeholder") if _storage(x) == storage]
    is_whole = root.op == "placeholder" or _name(root) != "getitem" or base_of(_value(root)) is None
    return inputs in ([], [root]) and is_whole and _is_contiguous(_value(root))


def _is_no_plain_op(name: str) -> bool:
    """It changes a layout, or draws, which goes by a layout that the functional op doesn't keep."""
    tags = {tag for op in overloads_of(getattr(torch.ops.aten, name, None)) for tag in op.tags}
    is_tagged = bool(tags & {torch.Tag.inplace_view, torch.Tag.nondeterministic_seeded})
    return is_tagged or name in ("set_", "requires_grad_")


def _can_cast(name: str, dtype: torch.dtype, node: Node) -> bool:
    """A functional op gives a result of any dtype, where one in place may refuse."""
    if name in _STORES:
        return True
    operands = [_value(x) for x in tree_leaves((node.args, dict(node.kwargs)))]
    kinds = [
        x.dtype if isinstance(x, Tensor) else _NUMBERS.get(type(x), torch.bool) for x in operands
    ]
    is_known = dtype.is_floating_point or name in _INTEGER_WRITES
    return is_known and all(torch.can_cast(kind, dtype) for kind in kinds)


def _is_contiguous(tensor: Tensor) -> bool:
    """The strides that tracing gives a tensor with no elements may not be eager's."""
    like = traced(tensor)
    strides = [*itertools.accumulate(reversed(like.shape), operator.mul, initial=1)][-2::-1]
    return 0 not in like.shape and like.strides == strides
