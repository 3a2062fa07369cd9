"""Builds the FX graph for a logged graph whose inputs are settled, with a dry run of each call.

No text from the log reaches FX's generated code but identifiers that are made here, and literals.
"""

import keyword
import operator
import re
from collections import Counter
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor, fx
from torch.fx.node import map_aggregate, map_arg

from qfuse._base.errors import CantRun, describe, printable
from qfuse._tools.logs import requirements, targets, torchscript
from qfuse._tools.logs.devices import Placement, is_device_name
from qfuse._tools.logs.dry_run import DryRun, NeedsGpu, TooLarge
from qfuse._tools.logs.inputs import TensorSpec
from qfuse._tools.logs.logged import Call, Graph, evaluate, references, tagged
from qfuse._tools.logs.standins import stand_in
from qfuse._torch.modes import enter_autocast, exit_autocast
from qfuse._torch.ops import OpOverloadPacket

_LONGEST_LIST = 2**16
_FACTORIES = frozenset(
    "tensor scalar_tensor zeros ones full empty empty_strided arange linspace eye rand randn "
    "randint randperm".split()
)


class Need(NamedTuple):
    """An operand, by its name in the graph, should have another `shape`, `dtype` or `value`."""

    name: str
    field: str
    present: Any
    wanted: Any


class Stuck(CantRun):
    """A call fails on these inputs. Others might do."""

    def __init__(self, message: str, position: int, operands: list[Any], cause: Exception) -> None:
        super().__init__(message)
        self.position, self.too_large = position, isinstance(cause, TooLarge)
        self.is_about_types = not isinstance(cause, TooLarge | NeedsGpu)
        # The shapes of the call's tensors, and its lists of sizes.
        self.shapes: list[tuple[int, ...]] = [*_shapes_in(operands)]
        self.needs: list[Need] = []


def _shapes_in(values: Sequence[Any]) -> Iterator[tuple[int, ...]]:
    if numbers := tuple(value for value in values if type(value) is int):
        yield numbers
    for value in values:
        if isinstance(value, Tensor):
            yield tuple(value.shape)
        elif isinstance(value, list | tuple):
            yield from _shapes_in(value)


def operands_of(call: Call) -> list[Any]:
    return [*call["args"], *call["kwargs"].values()]


def check_calls(graph: Graph) -> None:
    """Refuses a graph that calls anything outside the allow-list, before any of it is dry-run."""
    for call in graph["calls"]:
        try:
            _target(call, graph)
            for key in call["kwargs"]:
                if not (key.isascii() and key.isidentifier()) or keyword.iskeyword(key):
                    raise CantRun(f"{key!r} is refused: it is no parameter's name")
        except CantRun as error:
            raise CantRun(f"line {call['line']}: {error}") from None


def _target(call: Call, graph: Graph) -> Any:
    target = call["target"]
    name = target.rpartition(".")[2]
    if call["method"]:
        targets.check_method(target)
        return target
    if target == "getattr":
        match call["args"]:
            case [_, {"str": attribute}]:
                if attribute in targets.ATTRIBUTES:
                    return getattr
                raise targets.refusal(f"the attribute {attribute}")
    if graph["kind"] == "torchscript" and name in torchscript.CONVERSIONS:
        return "item"
    if graph["kind"] == "torchscript" and name in ("__getitem__", "floordiv"):
        return torchscript.ON_NUMBERS[name]
    if "higher_order" in target and (inner := _wrapped_op(call)):
        targets.resolve(inner)
    return stand_in(target) or targets.resolve(target)


def _wrapped_op(call: Call) -> str | None:
    """The op that `auto_functionalized` or the like runs, which is the better one to name."""
    names = (name for _, name in tagged(call["args"], "constant"))
    return next((name for name in names if name.startswith("torch.ops.")), None)


class _Tracer(fx.proxy.GraphAppendingTracer):
    """Adds calls to the graph and dry-runs them. Arithmetic on known numbers is done at once."""

    def __init__(self) -> None:
        super().__init__(fx.Graph())
        self.values: dict[fx.Node, Any] = {}
        self.name, self.stack_trace = "value", ""

    def value_of(self, arg: Any) -> Any:
        return map_arg(arg, self.values.__getitem__)

    def create_node(self, kind: str, target: Any, args: Any, kwargs: Any, *_naming: Any) -> fx.Node:
        values, options = self.value_of(args), self.value_of(kwargs)
        if kind == "call_method":
            if not values or not isinstance(values[0], Tensor):
                raise CantRun(f"{target} is refused: it is called on something that is no tensor")
            value = getattr(values[0], target)(*values[1:], **options)
        else:
            _check_operands(target, values)
            value = target(*values, **options)
        node = self.graph.create_node(kind, target, tuple(args), dict(kwargs), self.name)
        node.stack_trace, self.values[node] = self.stack_trace, value
        return node

    def call(self, target: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
        if _is_arithmetic(target) and not _nodes_in(args):
            _check_operands(target, args)
            return target(*args)
        kind = "call_method" if isinstance(target, str) else "call_function"
        return self.create_node(kind, target, args, kwargs)


def _nodes_in(args: Any) -> list[fx.Node]:
    nodes: list[fx.Node] = []
    map_arg(args, nodes.append)
    return nodes


def _is_arithmetic(target: Any) -> bool:
    return getattr(target, "__module__", None) in ("_operator", "math")


def _check_operands(target: Any, values: Sequence[Any]) -> None:
    """Python's operators also repeat lists, format strings and grow integers without bound."""
    if not _is_arithmetic(target):
        return
    lists = [value for value in values if isinstance(value, list | tuple | str)]
    indexes = target in (operator.getitem, operator.setitem) and isinstance(values[0], Tensor)
    if indexes or (not lists and any(isinstance(value, Tensor) for value in values)):
        return
    if target is operator.getitem or (target is operator.add and len(lists) == 2):
        fine = sum(map(len, lists)) <= _LONGEST_LIST and bool(lists)
    else:
        grows = target in (operator.pow, operator.ipow, operator.lshift, operator.ilshift)
        fine = all(isinstance(v, float) or (isinstance(v, int) and abs(v) <= 2**64) for v in values)
        fine = fine and not (grows and isinstance(values[-1], int) and values[-1] > 1024)
    if not fine:
        raise CantRun(
            f"{target.__name__} is refused: its operands are no tensors, sizes or numbers"
        )


def _identifier(name: str) -> str:
    """FX makes it unique, and keeps it from hiding a keyword, a builtin or a module."""
    plain = re.sub(r"[^0-9A-Za-z_]", "_", name)[-80:].lstrip("_")
    return plain if plain[:1].isalpha() and plain != "self" else f"v{plain}"


class Builder:
    def __init__(
        self,
        graph: Graph,
        place: Placement,
        symbols: Mapping[str, int],
        hold_to_types: bool,
        guessed: Collection[tuple[str, str]],
    ) -> None:
        """`guessed` has the field and the input's name for all that the log leaves out."""
        self.logged, self.place, self.symbols = graph, place, symbols
        self.hold_to_types, self.guessed = hold_to_types, guessed
        # An input whose shape is guessed is in most doubt, and then what is computed from one.
        self.doubt = {name: 2 for field, name in guessed if field == "shape"}
        self.tracer, self.dry_run = _Tracer(), DryRun(place.device)
        self.names: dict[str, Any] = {}
        # How many names hold each node. The caller holds the inputs.
        self.holders: Counter[fx.Node] = Counter()
        self.notes: dict[str, None] = {}
        self.autocasts: list[fx.Node] = []

    def build(self, inputs: Mapping[str, Any]) -> fx.Graph:
        """Each input is a `TensorSpec`, which gets its bounds, or a number, which is built in."""
        graph, calls = self.tracer.graph, self.logged["calls"]
        last_read = {name: n for n, c in enumerate(calls) for name in references(operands_of(c))}
        last_read |= dict.fromkeys(references(self.logged["outputs"]), len(calls))
        spent: dict[int, list[str]] = {}
        for position, call in enumerate(calls):
            spent.setdefault(last_read.get(call["name"], position), []).append(call["name"])
        # Leaving this restores autocast, if the graph stops inside a region of its own.
        with self.dry_run.running(), torch.autocast(self.place.device.type, enabled=False):
            self._declare(inputs)
            for position, call in enumerate(calls):
                self._add(position, call)
                for name in spent.get(position, ()):
                    self._forget(name)
            for node in reversed(self.autocasts):
                self.tracer.call(exit_autocast, [node], {})
        self.dry_run.roles.settle()
        graph.output(tuple(_nodes_in([*map(self._argument, self.logged["outputs"])])))
        return graph

    def _forget(self, name: str) -> None:
        """Frees fake tensors as eager would, so that the count of live bytes is eager's."""
        for node in _nodes_in(self.names.pop(name)):
            self.holders[node] -= 1
            if not self.holders[node] and node not in self.autocasts:
                del self.tracer.values[node]

    def _declare(self, inputs: Mapping[str, Any]) -> None:
        for name, spec in inputs.items():
            self.names[name] = spec
            if isinstance(spec, TensorSpec):
                node = self.names[name] = self.tracer.graph.placeholder(_identifier(name))
                node.target, self.holders[node] = node.name, 1
                try:
                    self.tracer.values[node] = self.dry_run.input(spec)
                except (RuntimeError, TypeError, TooLarge) as error:
                    message = f"the input {name}: {describe(error)}"
                    raise Stuck(message, -1, [], error) from None

    def _argument(self, value: Any) -> Any:
        if not isinstance(value, dict):
            return value
        ((tag, content),) = value.items()
        readers: dict[str, Callable[[Any], Any]] = {
            "ref": self.names.__getitem__,
            "float": float,
            "str": lambda text: self.place(text) if is_device_name(text) else text,
            "list": lambda items: [*map(self._argument, items)],
            "tuple": lambda items: tuple(map(self._argument, items)),
            "slice": lambda items: slice(*map(self._argument, items)),
            "ellipsis": lambda _: ...,
            "constant": targets.constant,
            "device": lambda name: torch.device(self.place(name)),
            "size": lambda size: evaluate(size, self.symbols),
        }
        return readers[tag](content)

    def _add(self, position: int, call: Call) -> None:
        self.tracer.name, self.tracer.stack_trace = _identifier(call["name"]), self._trace(call)
        args: list[Any] = []
        needs: list[Need] = []
        try:
            args = [*map(self._argument, call["args"])]
            kwargs = {key: self._argument(arg) for key, arg in call["kwargs"].items()}
            needs = self._needs(call, args, kwargs) if self.guessed else []
            result = self.names[call["name"]] = self._call(call, args, kwargs)
            # A run without memory doesn't check all that a real one does.
            for need in (need for need in needs if (need.field, need.name) in self.guessed):
                raise CantRun(f"it takes {need.name} with the {need.field} {need.wanted}")
            self.holders.update(_nodes_in(result))
            self._check_type(call, result)
        except Exception as error:  # PyTorch raises every kind on arguments that it rejects.
            message = f"line {call['line']}: {call['target']}: {describe(error)}"
            operands = [*self.tracer.value_of(args), self._logged_shape(call) or ()]
            stuck = Stuck(message, position, operands, error)
            stuck.needs = needs
            raise stuck from None

    def _needs(self, call: Call, args: list[Any], kwargs: dict[str, Any]) -> list[Need]:
        """How its operands differ from what its op requires."""
        if any(name in self.doubt for name in references(operands_of(call))):
            self.doubt[call["name"]] = 1
        target = _target(call, self.logged)
        is_op = call["target"].startswith("torch.ops.")
        op = call["target"].split(".")[3 if is_op else -1]
        logged = requirements.parameters(target, op, call["args"], call["kwargs"])
        names = {key: x["ref"] for key, x in logged.items() if isinstance(x, dict) and "ref" in x}
        values = requirements.parameters(target, op, *self.tracer.value_of((args, kwargs)))
        seen = requirements.Call(op, values, self._logged_shape(call))
        doubt = {key: self.doubt.get(name, 0) for key, name in names.items()}
        needs: list[tuple[Any, ...]] = [
            *(
                (k, "shape", tuple(values[k].shape), x)
                for k, x in requirements.shapes(seen, doubt).items()
            ),
            *((k, "dtype", values[k].dtype, x) for k, x in requirements.dtypes(seen).items()),
            *(
                (k, "value", None, x)
                for k, x in requirements.lists(seen).items()
                if isinstance(values[k], Tensor)
            ),
        ]
        return [
            Need(names[key], *rest) for key, *rest in needs if key in names and rest[1] != rest[2]
        ]

    def _call(self, call: Call, args: list[Any], kwargs: dict[str, Any]) -> Any:
        target, tracer = _target(call, self.logged), self.tracer
        if isinstance(target, tuple):
            body, note = target
            self.notes |= {note: None} if note else {}
            args, kwargs = map_arg((args, kwargs), tracer.proxy)  # type: ignore[arg-type]
            return map_aggregate(body(*args, **kwargs), lambda x: getattr(x, "node", x))
        if self.logged["kind"] == "torchscript" and call["target"].startswith("torch.ops."):
            values = tracer.value_of(args)
            on_numbers = not any(isinstance(value, Tensor) for value in values)
            if target == "item" and on_numbers:
                return args[0]
            if on_numbers and (arithmetic := torchscript.ON_NUMBERS.get(target.__name__)):
                target = arithmetic
            elif isinstance(target, OpOverloadPacket):
                target, args, kwargs = torchscript.match(target, args, values)
        if target == "cuda":
            target, args, kwargs = "to", [args[0], self.place("cuda")], {}
        kwargs.pop("pin_memory", None)
        if self._makes_on_default_device(call, kwargs):
            kwargs["device"] = self.place.device
        result = tracer.call(target, args, kwargs)
        if target is enter_autocast:
            self.autocasts.append(result)
        elif target is exit_autocast:
            self.autocasts.remove(args[0])
        elif "empty" in call["target"]:
            self.notes["tensors that the graph leaves uninitialised are filled with zeros"] = None
            return tracer.call("zero_", [result], {})
        return result

    def _makes_on_default_device(self, call: Call, kwargs: dict[str, Any]) -> bool:
        """Whether a factory must follow a graph that has moved from the CPU to a GPU."""
        name = call["target"].removeprefix("torch.").removeprefix("ops.aten.").partition(".")[0]
        has_moved = self.place.device.type != "cpu" and not self.place.beside_gpu
        return has_moved and name in _FACTORIES and kwargs.get("device") is None

    def _trace(self, call: Call) -> str:
        in_log = {"file": self.logged["file"], "line": call["line"], "code": call["target"]}
        source = call["source"] or in_log
        file, code = (printable(str(source[key])) for key in ("file", "code"))
        return f'  File "{file}", line {source["line"]}, in forward\n    {code}\n'

    def _logged_shape(self, call: Call) -> tuple[int, ...] | None:
        shape = call["type"]["shape"] if call["type"] else None
        if shape is None or not all(isinstance(size, int) for size in shape):
            return None
        return tuple(shape)

    def _check_type(self, call: Call, result: Any) -> None:
        value = self.tracer.value_of(result)
        shape = self._logged_shape(call) if self.hold_to_types else None
        if isinstance(value, Tensor) and shape not in (None, tuple(value.shape)):
            raise CantRun(f"it gives the shape {tuple(value.shape)}, but the log has {shape}")
