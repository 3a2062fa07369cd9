"""Settles what a log leaves out, and gives the graph as a module with inputs for it."""

import math
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import torch
from torch import fx

from qfuse._base.errors import CantRun
from qfuse._tools.logs import targets
from qfuse._tools.logs.build import Builder, Stuck, check_calls, operands_of
from qfuse._tools.logs.devices import Placement
from qfuse._tools.logs.inputs import TensorSpec, row_major
from qfuse._tools.logs.logged import Graph, Type, evaluate, references, symbols_in
from qfuse._tools.logs.overrides import Overrides
from qfuse._tools.logs.search import Choice, Guess, Search, Unknown, usual_shape

_USUAL_NUMBER = {"int": 1, "float": 0.5, "bool": True}
# Symbols without hints are as large as keeps each tensor within this many elements.
_USUAL_ELEMENTS = 2**22


@dataclass
class Rebuilt:
    module: fx.GraphModule
    inputs: list[TensorSpec]
    device: torch.device
    assumed: list[str]
    # What to add to the message, should the graph fail on these inputs.
    advice: str


def prepare(graph: Graph, overrides: Overrides) -> Rebuilt:
    """Raises `CantRun` with the reason, if the graph can't be rebuilt."""
    if graph["problem"]:
        raise CantRun(graph["problem"])
    check_calls(graph)
    return _Preparation(graph, overrides).run()


class _Preparation:
    def __init__(self, graph: Graph, overrides: Overrides) -> None:
        self.graph, self.place = graph, Placement(graph, overrides.device)
        read = set(references([*map(operands_of, graph["calls"]), graph["outputs"]]))
        self.types = {i["name"]: i["type"] for i in graph["inputs"] if i["name"] in read}
        self.shapes, self.dtypes, given = overrides.for_graph(graph)
        self.numbers = overrides.numbers
        self.hints = {name: size for name, size in graph["hints"].items() if name not in given}
        self.symbols = self.hints | given
        operands = [*map(operands_of, graph["calls"])]
        self.used = dict.fromkeys(symbols_in([*self.types.values(), operands]))

    def run(self) -> Rebuilt:
        search, first = Search(self.graph, self._dry_run), self._first_guess()
        try:
            guess, (graph, inputs, notes) = search.solve(first)
        except Stuck as stuck:
            raise CantRun(str(stuck) + _advice(first) * stuck.is_about_types) from None
        assumed = [*self.graph["notes"], *self.place.notes, *self._choices(search, guess), *notes]
        specs = [spec for spec in inputs.values() if isinstance(spec, TensorSpec)]
        return Rebuilt(fx.GraphModule({}, graph), specs, self.place.device, assumed, _advice(first))

    def _first_guess(self) -> Guess:
        guess: dict[Unknown, Choice] = {}
        for name, type_ in self.types.items():
            given = name in self.shapes or name in self.dtypes or name in self.numbers
            if type_["kind"] in ("int", "unknown") and type_["value"] is None and not given:
                guess[Unknown("value", name)] = 1 if type_["kind"] == "int" else None
            if type_["kind"] in ("tensor", "unknown") and name not in self.numbers:
                shape = type_["shape"]
                if name not in self.shapes and (shape is None or None in shape):
                    guess[Unknown("shape", name)] = usual_shape(2 if shape is None else len(shape))
                if name not in self.dtypes and type_["dtype"] is None:
                    guess[Unknown("dtype", name)] = torch.float32
        free = [name for name in self.used if name not in self.symbols]
        size = 1024
        while free and size > 2 and self._largest(dict.fromkeys(free, size)) > _USUAL_ELEMENTS:
            size //= 2
        return guess | {Unknown("symbol", name): size for name in free}

    def _largest(self, free: dict[str, int]) -> int:
        symbols = self.symbols | free
        types = [
            *self.types.values(),
            *filter(None, (call["type"] for call in self.graph["calls"])),
        ]
        named = ((t["shape"], {*symbols_in(t["shape"])}) for t in types)
        shapes = (shape for shape, names in named if names & {*free} and names <= {*symbols})
        try:
            counts = [math.prod(evaluate(n, symbols) or 1 for n in s or ()) for s in shapes]
        except CantRun:
            return 0
        return max(counts, default=0)

    def _dry_run(self, guess: Guess) -> tuple[fx.Graph, dict[str, Any], list[str]]:
        chosen: dict[str, Any] = {k.name: size for k, size in guess.items() if k.field == "symbol"}
        symbols = self.symbols | chosen
        try:
            inputs = {name: self._input(name, t, guess, symbols) for name, t in self.types.items()}
        except CantRun as error:
            raise Stuck(str(error), -1, [], error) from None
        guesses_shapes = any(key.field == "shape" for key in guess) and not self.shapes
        guessed = {(key.field, key.name) for key in guess}
        builder = Builder(self.graph, self.place, symbols, guesses_shapes, guessed)
        return builder.build(inputs), inputs, [*builder.notes]

    def _input(self, name: str, type_: Type, guess: Guess, symbols: Mapping[str, int]) -> Any:
        number = self.numbers.get(name, guess.get(Unknown("value", name)))
        if number is not None:
            return [*number] if isinstance(number, tuple) else number
        if type_["kind"] in _USUAL_NUMBER:
            value = evaluate(type_["value"], symbols)
            if value is None:
                return self.shapes.get(name, [_USUAL_NUMBER[type_["kind"]]])[0]
            return {"int": int, "float": float, "bool": bool}[type_["kind"]](value)
        guessed: Any = guess.get(Unknown("shape", name))
        shape, strides = self.shapes.get(name) or guessed, None
        if name not in self.shapes and type_["shape"] is not None:
            logged = [evaluate(size, symbols) for size in type_["shape"]]
            filled = (
                guessed if guessed and len(guessed) == len(logged) else usual_shape(len(logged))
            )
            shape = [int(filled[dim] if size is None else size) for dim, size in enumerate(logged)]
            if not guessed and len(type_["strides"] or ()) == len(shape):
                strides = [evaluate(stride, symbols) for stride in type_["strides"] or ()]
        shape = [*(shape or ())]
        strides = row_major(shape) if strides is None or None in strides else [*map(int, strides)]
        if min([*shape, *strides], default=0) < 0:
            raise CantRun(f"the input {name} has a negative size or stride")
        dtype = guess.get(Unknown("dtype", name)) or _dtype(self.dtypes.get(name) or type_["dtype"])
        assert isinstance(dtype, torch.dtype)
        # This is how Dynamo passes a Python float, whatever the device.
        is_float = not shape and dtype == torch.float64 and type_["device"] == "cpu"
        return TensorSpec(
            name, shape, strides, dtype, "cpu" if is_float else self.place(type_["device"])
        )

    def _choices(self, search: Search[Any], guess: Guess) -> list[str]:
        notes = []
        if hinted := [f"{name}={self.hints[name]}" for name in self.used if name in self.hints]:
            notes.append(f"symbolic sizes take their hints: {', '.join(hinted)}")
        if free := [f"{key.name}={size}" for key, size in guess.items() if key.field == "symbol"]:
            notes.append(
                f"the log has no hints for sizes: chose {', '.join(free)} (--shape sets them)"
            )
        given = "with the other choices, " * (sum(key.field == "shape" for key in guess) > 1)
        for name, type_ in self.types.items():
            shape, dtype, value = (guess.get(Unknown(f, name)) for f in ("shape", "dtype", "value"))
            if type_["kind"] in ("float", "bool") and type_["value"] is None:
                value = None if name in self.numbers else _USUAL_NUMBER[type_["kind"]]  # type: ignore[assignment]
            if value is not None:
                shown = [*value] if isinstance(value, tuple) else value
                notes.append(f"{name}: the log has no value: chose {shown}")
                continue
            if isinstance(shape, tuple):
                facts = search.forced(guess, Unknown("shape", name))
                forced = f"{given}the ops force {' and '.join(facts)}; " if facts else ""
                chosen = self._input(name, type_, guess, self.symbols).shape if not free else shape
                notes.append(f"{name}: the log has no shape: {forced}chose {list(chosen)}")
            if dtype is not None:
                notes.append(f"{name}: the log has no dtype: chose {str(dtype)[len('torch.') :]}")
        return notes


def _dtype(name: str | None) -> torch.dtype:
    dtype = targets.constant(f"torch.{name}")
    if not isinstance(dtype, torch.dtype):
        raise CantRun(f"{name} is no dtype")
    return dtype


def _advice(guess: Guess) -> str:
    if not guess:
        return ""
    names = ", ".join([*dict.fromkeys(key.name for key in guess)][:6])
    return (
        f". The log leaves out the types of {names}, and none that were tried fit. "
        "Give them with --shape and --dtype, or log with TORCH_LOGS=aot_graphs"
    )
