"""Graphs as the log readers give them. Nothing here imports torch.

`crates/logs` documents the fields. Every string in a graph is text from a log.
"""

import json
import math
import operator
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, Literal, TypedDict

from qfuse import _native
from qfuse._base.errors import BadInput, CantRun

# A whole number, a symbol or an expression of those. It is `None` where the log doesn't say.
Size = Any


class Type(TypedDict):
    kind: Literal["tensor", "int", "float", "bool", "unknown"]
    dtype: str | None
    shape: list[Size] | None
    strides: list[Size] | None
    device: str | None
    value: Size


class Input(TypedDict):
    name: str
    type: Type


class Call(TypedDict):
    name: str
    target: str
    method: bool
    args: list[Any]
    kwargs: dict[str, Any]
    type: Type | None
    line: int
    source: dict[str, Any] | None


class Graph(TypedDict):
    index: int
    kind: str
    name: str
    file: str
    line: int
    fingerprint: str
    inputs: list[Input]
    ops: list[str]
    calls: list[Call]
    outputs: list[Any]
    hints: dict[str, int]
    problem: str | None
    notes: list[str]


def read_graphs(paths: Sequence[str], whole: bool, warn: Callable[[str], None]) -> Iterator[Graph]:
    """The distinct graphs of some logs, numbered from 0. Unless `whole`, they have no calls."""
    seen: set[str] = set()
    for path in paths:
        try:
            reader = _native.LogReader(path, whole)
            for graph in map(json.loads, reader):
                if graph["fingerprint"] not in seen:
                    graph["index"] = len(seen)
                    seen.add(graph["fingerprint"])
                    yield graph
        except _native.LogError as error:
            raise BadInput(str(error)) from None
        for warning in reader.warnings:
            warn(warning)


def _power(base: float, exponent: float) -> Any:
    return base ** min(exponent, 64)


_OPERATORS: dict[str, Callable[..., Any]] = {
    "add": lambda *terms: sum(terms),
    "mul": lambda *factors: math.prod(factors),
    "max": lambda *sizes: max(sizes),
    "min": lambda *sizes: min(sizes),
    "pow": _power,
    **{name: getattr(operator, name) for name in ("sub", "floordiv", "truediv", "mod", "neg")},
    **{name: getattr(math, name) for name in ("ceil", "floor", "trunc")},
}


def evaluate(size: Size, symbols: Mapping[str, int]) -> Any:
    """Raises `KeyError` for a symbol that has no value."""
    if not isinstance(size, dict):
        return size
    if "symbol" in size:
        return symbols[size["symbol"]]
    try:
        value = _OPERATORS[size["op"]](*(evaluate(arg, symbols) for arg in size["args"]))
        if abs(value) < 2**63:
            return value
    except (ArithmeticError, TypeError, ValueError):
        pass
    raise CantRun(f"the size {spell(size)} has no value that a tensor could have")


def tagged(value: Any, *tags: str) -> Iterator[tuple[str, str]]:
    """Each text that has one of these tags, with that tag, anywhere in a part of a graph."""
    if isinstance(value, dict) and (found := [t for t in tags if isinstance(value.get(t), str)]):
        yield found[0], value[found[0]]
    elif isinstance(value, dict | list):
        for item in value.values() if isinstance(value, dict) else value:
            yield from tagged(item, *tags)


def symbols_in(value: Any) -> Iterator[str]:
    """The symbols in a size, a type or an argument."""
    return (name for _, name in tagged(value, "symbol"))


def references(value: Any) -> Iterator[str]:
    """The names that some arguments read."""
    return (name for _, name in tagged(value, "ref"))


def spell(size: Size) -> Any:
    """A number as it is, and a symbolic size as text."""
    if isinstance(size, dict):
        return size.get("symbol") or size.get("text") or size["op"]
    return size


def spell_shape(shape: Sequence[Size]) -> str:
    return f"[{', '.join('?' if size is None else str(spell(size)) for size in shape)}]"
