"""Turns an FX graph into the compiler's typed graph."""

import functools
import inspect
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import torch
from torch.fx import Node
from torch.fx.node import map_arg

from qfuse import _native
from qfuse._graph.harmless import is_harmless
from qfuse._graph.mutation import write
from qfuse._graph.nodes import hint, is_tensor, name_of, tensors_of
from qfuse._graph.registry import is_defined
from qfuse._torch.dialect import really_running
from qfuse._torch.ops import (
    IMPURE_FUNCTIONS,
    HigherOrderOperator,
    OpOverload,
    overload_name,
    schema_of,
)

aten = torch.ops.aten
Values = dict[Node, Any]
# Tracing may have seen other strides than these. Eager's `reshape` would then have copied.
_RESHAPES: dict[Any, Any] = dict.fromkeys(
    (aten.view.default, aten._unsafe_view.default), torch.Tensor.reshape
)
# These return nothing, but all that they can do is raise.
_ASSERTIONS = ("aten._assert", "aten.sym_constrain_range", "aten._linalg_check_errors")


def typed(nodes: Iterable[Node], constants: Mapping[Any, Any]) -> _native.Graph:
    """Its nodes have the positions of these. `constants` has what each `get_attr` names."""
    return _native.Graph([(node, _type_of(node), _kind_of(node, constants)) for node in nodes])


def one_call(target: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> _native.Graph:
    """A call whose result is yet to be found, with an input for each node that it reads."""
    sources: dict[Node, None] = {}
    map_arg((args, kwargs), sources.setdefault)
    inputs: list[Any] = [(node, _type_of(node), ("input",)) for node in sources]
    return _native.Graph([*inputs, (inputs, None, ("call", op_of(target), args, kwargs, False))])


def _type_of(node: Node) -> Any:
    tensors = tensors_of(node)
    if tensors:
        return tensors[0] if is_tensor(node) else tensors
    number = hint(node.meta.get("val"))
    return number if isinstance(number, int | float) else None


def _kind_of(node: Node, constants: Mapping[Any, Any]) -> tuple[Any, ...]:
    if node.op == "placeholder":
        return ("input",)
    if node.op == "output":
        return "output", node.args[0]
    if node.op == "get_attr":
        return "constant", constants[node.target], number_in(constants[node.target])
    args, kwargs = node.args, node.kwargs
    if is_defined(node.target):
        args, kwargs = map_arg((args, kwargs), _fixed)
    return "call", op_of(node.target), args, kwargs, node.meta.get("must_run", False)


def number_in(constant: Any) -> Any:
    """The one element of a plain tensor, if that is all it has."""
    if type(constant) is not torch.Tensor or constant.numel() != 1 or constant.is_meta:
        return None
    with really_running():
        return None if constant.is_complex() else constant.item()


def _fixed(node: Node) -> Any:
    """A definition may decide on a float, so Dynamo guards on its value while it still can."""
    value = node.meta.get("val")
    if isinstance(value, torch.SymFloat) and value.node.hint is not None:
        shapes: Any = value.node.shape_env
        return node if shapes.frozen else float(value)
    return value if type(value) is float else node


def runner_of(target: Any) -> Any:
    """What PyTorch calls to run a node with this target."""
    return _RESHAPES.get(target, target)


def op_of(target: Any) -> _native.Op:
    return _op_of(target, is_defined(target))


@functools.lru_cache(maxsize=4096)
def _op_of(target: Any, defined: bool) -> _native.Op:
    is_op = isinstance(target, OpOverload)
    if is_op:
        parameters = [(each.name, each.default_value) for each in schema_of(target).arguments]
    else:
        is_own = name_of(target).startswith("qfuse.")
        names = inspect.signature(target).parameters if is_own else ("self", "other")
        parameters = [(name, None) for name in names]
    tags = getattr(target, "tags", ())
    is_atens = is_op and target.namespace == "aten"
    return _native.Op(
        target,
        runner_of(target),
        name_of(target),
        overload_name(target) if is_op else "",
        parameters,
        is_defined=defined,
        is_higher_order=isinstance(target, HigherOrderOperator),
        is_view=is_op and target.is_view,
        may_alias=not is_atens or any(result.alias_info for result in schema_of(target).returns),
        mutates=_mutates(target),
        has_effects=may_have_effects(target),
        may_raise=not is_harmless(name_of(target).rpartition(".")[2], False),
        draws=torch.Tag.nondeterministic_seeded in tags,
        is_pointwise=torch.Tag.pointwise in tags,
    )


def _mutates(op: Any) -> bool:
    if isinstance(op, OpOverload):
        return bool(schema_of(op).is_mutable)
    return op is write or "mutation" in name_of(op)


def may_have_effects(op: Any) -> bool:
    """Whether a call may do more than give results, such as free a storage or wait for a stream.

    Only ATen's schemas are taken at their word, and those of the ops that have a definition.
    """
    if not isinstance(op, OpOverload):
        is_marked = op in IMPURE_FUNCTIONS
        return is_marked or isinstance(op, HigherOrderOperator) or _mutates(op)
    if op.namespace != "aten":
        return _mutates(op) or not is_defined(op)
    return _mutates(op) or not (schema_of(op).returns or name_of(op).startswith(_ASSERTIONS))


def run_in_pytorch(node: Node, values: Values) -> None:
    """For the tools that step through an FX graph in eager."""
    args, kwargs = map_arg((node.args, node.kwargs), values.__getitem__)
    values[node] = runner_of(node.target)(*args, **kwargs)
