"""What a command works on: graphs from a log, or a user's function."""

import argparse
import os
import sys
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

from qfuse._base.errors import BadInput, printable
from qfuse._tools.logs.logged import Graph, read_graphs
from qfuse._tools.logs.overrides import Overrides


@dataclass(frozen=True)
class TensorArgument:
    shape: tuple[int, ...]
    dtype: str


@dataclass(frozen=True)
class UserFunction:
    path: str
    name: str
    arguments: Sequence[Any]
    device: str | None
    # The text of the file, if it came from standard input.
    source: str | None = None

    def identity(self) -> dict[str, Any]:
        return {"index": 0, "kind": "function", "name": self.name}

    def title(self) -> str:
        return printable(f"{self.path}:{self.name}")


@dataclass(frozen=True)
class LoggedGraph:
    graph: Graph
    overrides: Overrides

    def identity(self) -> dict[str, Any]:
        return {key: self.graph[key] for key in ("index", "kind", "name")}

    def title(self) -> str:
        return title_of(self.graph)


Subject = UserFunction | LoggedGraph


def title_of(graph: Graph) -> str:
    name = graph["name"] if len(graph["name"]) <= 80 else graph["name"][:77] + "..."
    where = f"{os.path.basename(graph['file'])}:{graph['line']}"
    return printable(f"graph {graph['index']}: {graph['kind']} {name} ({where})")


def warn(message: str) -> None:
    print(f"qfuse: {printable(message)}", file=sys.stderr)


def chosen_graphs(paths: Sequence[str], chosen: list[int] | None, whole: bool) -> Iterator[Graph]:
    count, skipped = 0, list[str]()
    for count, graph in enumerate(read_graphs(paths, whole, skipped.append), 1):  # noqa: B007
        if chosen is None or graph["index"] in chosen:
            yield graph
    if count == 0 and skipped:
        raise BadInput(f"no graph could be read: {'; '.join(skipped)}")
    for message in skipped:
        warn(message)
    if count == 0:
        raise BadInput(
            f"there is no graph in {', '.join(paths)}. "
            "Run the program with TORCH_LOGS=aot_graphs, and keep its standard error"
        )
    if missing := [index for index in chosen or () if not 0 <= index < count]:
        raise BadInput(f"there is no graph {missing[0]}: the indices are 0 to {count - 1}")


def logged_graphs(paths: Sequence[str], options: argparse.Namespace) -> list[LoggedGraph]:
    graphs = [*chosen_graphs(paths, options.graph, whole=True)]
    overrides = Overrides(options.device, dict(options.shape), dict(options.dtype))
    overrides.check(graphs)
    return [LoggedGraph(graph, overrides) for graph in graphs]


def user_function(options: argparse.Namespace) -> UserFunction:
    path, _, name = options.target.rpartition(":")
    if not path or not all(part.isidentifier() for part in name.split(".")):
        raise BadInput(f"{options.target!r} isn't of the form FILE.py:FUNCTION")
    if path != "-" and not os.path.isfile(path):
        raise BadInput(f"there is no file {path}")
    source = sys.stdin.read() if path == "-" else None
    return UserFunction(path, name, options.input, options.device, source)


def either_kind(options: argparse.Namespace) -> Sequence[Subject]:
    """A target is a function only if it says so. A Python file alone is read as a log."""
    path = options.target.rpartition(":")[0]
    if not os.path.exists(options.target) and (path.endswith(".py") or path == "-"):
        if options.graph or options.shape or options.dtype:
            raise BadInput("--graph, --shape and --dtype are for logs. A function takes --input")
        return [user_function(options)]
    if options.input:
        raise BadInput("--input is for FILE.py:FUNCTION. A log takes --shape and --dtype")
    return logged_graphs([options.target], options)


def any_failed(failures: Sequence[bool], options: argparse.Namespace) -> bool:
    """Of a whole log, some graphs may be beyond replay. That is a failure only if all are."""
    return any(failures) if getattr(options, "graph", None) else all(failures)
