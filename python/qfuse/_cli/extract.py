"""`qfuse extract`: lists graphs as they are read, and writes them as Python files."""

import argparse
import itertools
import json
import re
import textwrap
from collections import Counter
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

from qfuse._base.errors import BadInput, CantRun, printable
from qfuse._base.files import write_whole
from qfuse._cli.subjects import LoggedGraph, any_failed, chosen_graphs, logged_graphs, title_of
from qfuse._cli.worker import Worker
from qfuse._tools.logs.logged import Graph, Input, spell, spell_shape

# A listing for people stops at this many of a graph's inputs, and of its kinds of op.
_SHOWN = 12

# A graph, and what became of writing it: its `path` or an `error`.
_Entry = tuple[Graph, dict[str, str | None]]


def run(options: argparse.Namespace) -> int:
    show = _print_json if options.json else _print_text
    if options.output is None:
        if options.shape or options.dtype or options.device:
            raise BadInput("--shape, --dtype and --device apply to the files that -o writes")
        show((graph, {}) for graph in chosen_graphs(options.logs, options.graph, whole=False))
        return 0
    subjects = logged_graphs(options.logs, options)
    folder = Path(options.output)
    folder.mkdir(parents=True, exist_ok=True)
    with Worker() as worker:
        entries = [(subject.graph, _write(subject, folder, worker)) for subject in subjects]
    show(entries)
    return int(any_failed([written["error"] is not None for _, written in entries], options))


def _write(subject: LoggedGraph, folder: Path, worker: Worker) -> dict[str, str | None]:
    try:
        text = worker.run("write_script", subject)
    except CantRun as error:
        return {"path": None, "error": str(error)}
    stem = re.sub(r"\W", "_", f"graph_{subject.graph['index']}_{subject.graph['kind']}")
    # A file that is there already, and says something else, is kept.
    for suffix in itertools.chain([""], map("_{}".format, itertools.count(2))):
        path = folder / f"{stem}{suffix}.py"
        if not path.is_symlink() and not path.exists():
            write_whole(path, text)
        if path.is_file() and path.read_bytes() == text.encode():
            break
    return {"path": str(path), "error": None}


def _input_json(item: Input) -> dict[str, Any]:
    type_ = item["type"]
    if type_["kind"] in ("int", "float", "bool"):
        return {"name": item["name"], "dtype": type_["kind"], "shape": None}
    shape = None if type_["shape"] is None else [*map(spell, type_["shape"])]
    return {"name": item["name"], "dtype": type_["dtype"], "shape": shape}


def _print_json(entries: Iterable[_Entry]) -> None:
    opening = "["
    try:
        for graph, written in entries:
            fields: dict[str, Any] = {**graph, "inputs": [*map(_input_json, graph["inputs"])]}
            keys = ("index", "kind", "name", "file", "line", "inputs", "ops", "problem")
            print(
                opening, json.dumps({key: fields[key] for key in keys} | written), sep="\n", end=""
            )
            opening = ","
    finally:
        # What was listed before an error is still JSON.
        print("[]" if opening == "[" else "\n]")


def _input_text(item: Input) -> str:
    type_ = item["type"]
    if type_["kind"] in ("int", "float", "bool"):
        value = spell(type_["value"])
        return f"{item['name']}:{type_['kind']}" + ("" if value is None else f"={value}")
    shape = "[shape not logged]" if type_["shape"] is None else spell_shape(type_["shape"])
    return f"{item['name']}:{type_['dtype'] or ''}{shape}".replace(", ", ",")


def _some(label: str, items: list[str], total: int) -> Iterator[str]:
    more = [f"and {len(items) - _SHOWN} more"] if len(items) > _SHOWN else []
    text = printable(", ".join([item[:200] for item in items[:_SHOWN]] + more))
    head = f"  {total} {label}{'' if total == 1 else 's'}{': ' if total else ''}"
    yield from textwrap.wrap(head + text, 100, subsequent_indent="    ", break_long_words=False)


def _print_text(entries: Iterable[_Entry]) -> None:
    for graph, written in entries:
        kinds = Counter(
            re.sub(r"^aten\.(\w+).*|^(?:torch|operator)\.", r"\1", op) for op in graph["ops"]
        )
        ops = [op if count == 1 else f"{op}*{count}" for op, count in kinds.items()]
        lines = [title_of(graph)]
        lines += _some("input", [*map(_input_text, graph["inputs"])], len(graph["inputs"]))
        lines += _some("op", ops, len(graph["ops"]))
        if reason := written.get("error") or graph["problem"]:
            lines.append(f"  can't run: {printable(reason)}")
        lines += [f"  written to {written['path']}"] if written.get("path") else []
        print(*lines, sep="\n", flush=True)
