"""What the user says about a graph's inputs. Nothing here imports torch."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from typing import TypeVar

from qfuse._base.errors import BadInput
from qfuse._tools.logs.logged import Graph, symbols_in

_Given = TypeVar("_Given")


def _plain(name: str) -> str:
    """Dynamo writes the variable `x` as `L_x_` and as `l_x_`."""
    return name.lower().removeprefix("l_").strip("_")


def _names(graph: Graph) -> list[str]:
    inputs = graph["inputs"]
    return [*dict.fromkeys([*(item["name"] for item in inputs), *symbols_in(inputs)])]


def _matched(given: Mapping[str, _Given], names: list[str]) -> dict[str, _Given]:
    loose = {_plain(name): value for name, value in given.items() if name not in names}
    found = {name: loose[_plain(name)] for name in names if _plain(name) in loose}
    return found | {name: given[name] for name in names if name in given}


@dataclass(frozen=True)
class Overrides:
    device: str | None = None
    # By the name of an input. The value of a symbol or of an integer input is a shape of rank 1.
    shapes: Mapping[str, tuple[int, ...]] = field(default_factory=dict)
    dtypes: Mapping[str, str] = field(default_factory=dict)
    numbers: Mapping[str, float] = field(default_factory=dict)

    def check(self, graphs: Iterable[Graph]) -> None:
        """Every name must mean something in at least one graph."""
        names = [*dict.fromkeys(name for graph in graphs for name in _names(graph))]
        for name in (*self.shapes, *self.dtypes):
            if not _matched({name: None}, names):
                known = ", ".join(names[:20]) + ", ..." * (len(names) > 20)
                raise BadInput(f"there is no input {name!r}: the names are {known}")

    def for_graph(
        self, graph: Graph
    ) -> tuple[dict[str, tuple[int, ...]], dict[str, str], dict[str, int]]:
        """The shapes and dtypes of inputs, and the values that they give to symbols."""
        names = _names(graph)
        shapes, symbols = _matched(self.shapes, names), {}
        for name in {*symbols_in(graph["inputs"])} & shapes.keys():
            if len(shapes[name]) != 1:
                raise BadInput(f"{name} is a size, so it takes one number")
            symbols[name] = shapes[name][0]
        for item in graph["inputs"]:
            type_ = item["type"]
            logged = [type_["value"]] if type_["kind"] == "int" else type_["shape"] or []
            if item["name"] in shapes and len(logged) == len(shapes[item["name"]]):
                for size, value in zip(logged, shapes[item["name"]], strict=True):
                    if isinstance(size, dict) and "symbol" in size:
                        symbols[size["symbol"]] = value
        return shapes, _matched(self.dtypes, names), symbols
