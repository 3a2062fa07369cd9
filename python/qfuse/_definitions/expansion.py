"""Turns a call of a defined op into the calls that the compiler lowers in its place."""

import functools
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch.fx import Graph, Node
from torch.fx.node import map_arg

from qfuse._definitions import derived, recording
from qfuse._definitions.check import UNCOVERED, summary, trusted
from qfuse._graph.nodes import Traced, device_of, hint, is_tensor, owner_of, tensors_of
from qfuse._graph.registry import Definition, Function, bound, definition_of, is_functional
from qfuse._tracer import Call, Symbol, Tape

Position = Callable[[Node], int]
Describe = Callable[[Node, Position, int], list[Call]]
_SYMBOLIC = (torch.SymInt, torch.SymFloat, torch.SymBool)
_KEPT = 256
# The graphs of users' definitions for fixed sizes, by the op, its definition and the call's text.
_GRAPHS: dict[tuple[Any, Definition, str], Graph] = {}


@dataclass(eq=False)
class Part:
    """As a node's target, part of a built-in definition that has been checked."""

    fn: Function
    __name__: str

    def __call__(self, *args: Any) -> Any:
        return self.fn(*args)


def is_defined(target: Any) -> bool:
    return isinstance(target, Part) or (definition_of(target) is not None and is_functional(target))


def expand(node: Node, position: Position, first: int, describe: Describe) -> list[Call]:
    """The calls that stand for a defined op, numbered from `first`. The last gives its result.

    Raises `ValueError` with the reason if the op must run in PyTorch.
    """
    definition = definition_of(node.target)
    tape = Tape(first, device_of(node) or torch.device("cpu"), _inline)
    try:
        if definition is not None and definition.samples is None:
            result = _splice(_graph_of(node, definition), node, position, tape, describe)
        else:
            result = _inline(node.target, *symbols_for(node, position, tape))
    except ValueError:
        raise
    except Exception as error:  # A decision on a size that depends on data, for one.
        raise ValueError(f"its definition can't be traced ({summary(error)})") from error
    if _has_late_guards(node):
        raise ValueError("its definition decides on a size, too late for Dynamo to guard it")
    tape.record("operator.pos", result)
    return tape.calls


def symbols_for(node: Node, position: Position, tape: Tape) -> Any:
    """A node's arguments as a built-in definition takes them. Dynamo guards on each number."""

    def symbol(source: Node) -> Any:
        value = source.meta["val"]
        if not is_tensor(source):
            return type(hint(value))(value)
        if value.device != tape.device:
            raise ValueError("its definition doesn't cover tensors on two devices")
        return Symbol(tape, position(source), value.dtype, value.shape)

    return map_arg((node.args, node.kwargs), functools.cache(symbol))


def _inline(op: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
    fn = op
    if not isinstance(op, Part):
        if (definition := definition_of(op)) is None or definition.samples is None:
            raise ValueError(f"its definition relies on the built-in one of {op}")
        args, kwargs = bound(op, args, kwargs)
        fn = trusted(op, definition, args, kwargs)
    if (result := fn(*args, **kwargs)) is NotImplemented:
        raise ValueError(UNCOVERED)
    return result


def _symbolic_numbers(node: Node) -> list[Any]:
    values = [source.meta["val"] for source in node.all_input_nodes]
    numbers = [n for value in values for n in getattr(value, "shape", [value])]
    return [n for n in numbers if isinstance(n, _SYMBOLIC)]


def _has_late_guards(node: Node) -> bool:
    """A backward graph may be compiled once Dynamo has fixed its guards."""
    environments = (n.node.shape_env for n in _symbolic_numbers(node))
    return any(env.frozen and env.counter["ignored_backward_guard"] for env in environments)


def _graph_of(node: Node, definition: Definition) -> Graph:
    """The graph of a user's definition. It has a placeholder for each of the node's inputs."""
    op: Any = node.target
    sources = node.all_input_nodes
    hints = [tensors_of(n)[0] if is_tensor(n) else hint(n.meta["val"]) for n in sources]

    def arguments(operands: Sequence[Any]) -> Any:
        values = dict(zip(sources, operands, strict=True))
        args, kwargs = map_arg((node.args, node.kwargs), values.__getitem__)
        return bound(op, args, kwargs)

    likes = [derived.Like.of(x) if isinstance(x, Traced) else x for x in hints]
    fn = trusted(op, definition, *derived.cut_down(arguments(likes)))

    def call(*operands: Any) -> Any:
        args, kwargs = arguments(operands)
        if (result := fn(*args, **kwargs)) is NotImplemented:
            raise ValueError(UNCOVERED)
        return result

    if _symbolic_numbers(node):
        if "qfuse_definition" not in node.meta:
            values = [source.meta["val"] for source in sources]
            node.meta["qfuse_definition"] = _recorded(recording.record_symbolic, call, values)
        return node.meta["qfuse_definition"]  # type: ignore[no-any-return]
    key = op, definition, repr(arguments([*enumerate(hints)]))
    if (graph := _GRAPHS.get(key)) is None:
        if len(_GRAPHS) >= _KEPT:
            _GRAPHS.clear()
        graph = _GRAPHS[key] = _recorded(recording.record_fixed, call, hints)
    return graph


def _recorded(record: Callable[..., Graph], call: Function, operands: Sequence[Any]) -> Graph:
    try:
        return record(call, operands)
    except ValueError as error:
        reason = str(error)
        raise ValueError(
            reason if reason == UNCOVERED else f"its definition can't be traced: {reason}"
        ) from error


def _splice(graph: Graph, node: Node, position: Position, tape: Tape, describe: Describe) -> Any:
    """Adds a definition's graph to the tape, and gives its results."""
    callers = (*node.meta.get("qfuse_callers", ()), node.target)
    places = dict(
        zip(graph.find_nodes(op="placeholder"), map(position, node.all_input_nodes), strict=True)
    )
    for inner in (inner for inner in graph.nodes if inner.op == "call_function"):
        if inner.target in callers:
            raise ValueError("its definition calls the op itself")
        if any(tensor.device != tape.device for tensor in tensors_of(inner)):
            raise ValueError("its definition makes a tensor on another device")
        inner.meta["qfuse_callers"] = callers
        tape.calls += describe(inner, places.__getitem__, tape.first + len(tape.calls))
        places[inner] = tape.first + len(tape.calls) - 1

    def result(inner: Node) -> Any:
        """An op's result never shares an argument's storage."""
        owner, symbol = owner_of(inner), Symbol(tape, places[inner])
        return symbol.clone() if owner.op == "placeholder" and is_tensor(inner) else symbol

    return map_arg(graph.output_node().args[0], result)
