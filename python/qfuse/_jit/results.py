"""Makes again the objects that a call returned or stored, around the tensors of another call."""

import collections
import functools
import types
from collections.abc import Callable, Iterable, Sequence
from typing import Any

from torch import Tensor

from qfuse._graph.limits import Unrecordable
from qfuse._graph.nodes import PLAIN
from qfuse._graph.tape import Tape
from qfuse._jit import rules
from qfuse._torch.tensors import base_of

# It takes the list of a replay's values so far, and gives one more.
Maker = Callable[[Sequence[Any]], Any]
# An object as the values that it holds, and a function that makes its like from a list of such.
_Recipe = tuple[list[Any], Callable[[list[Any]], Any]]

_DICTS = (dict, collections.OrderedDict, collections.defaultdict)


class Rebuilder:
    """Takes objects apart, down to tensors, constants and the objects that were there before."""

    def __init__(self, roots: Iterable[Any], source_of: Callable[[Any], Any], tape: Tape) -> None:
        """`source_of` is as for a `State`."""
        self._source_of, self._tape = source_of, tape
        # By `id`: what a replay is given, what its kernels make, and what is made from those.
        self.given: dict[int, Any] = {}
        self.tensors: dict[int, Tensor] = {}
        self._made: dict[int, tuple[Any, _Recipe]] = {}
        self._unfinished: set[int] = set()
        for root in roots:
            self._add(root)

    def makers(self, positions: dict[int, int], first: int) -> list[Maker]:
        """Takes the position of each object in `given` and `tensors`, and adds the rest from
        `first`."""
        makers: list[Maker] = []
        for identity, (_, (parts, make)) in self._made.items():
            makers.append(_maker([positions[id(part)] for part in parts], make))
            positions[identity] = first + len(makers) - 1
        return makers

    def _add(self, value: Any) -> None:
        identity, source = id(value), self._source_of(value)
        if identity in self._unfinished or len(self._unfinished) > 64:
            raise Unrecordable("its result contains itself, or is nested too deeply")
        if identity in self.given or identity in self.tensors or identity in self._made:
            return
        if isinstance(source, int) and not rules.is_spelled(value):
            self.given[identity] = value
        elif type(value) in PLAIN and not self._is_trained_view(value):
            self.tensors[identity] = value
        elif source is None and isinstance(value, type) and "<locals>" in value.__qualname__:
            raise Unrecordable(f"it makes the class `{value.__name__}`, which outlives the call")
        elif source is not None or rules.is_immutable(value) or isinstance(value, rules.Part):
            self._made[identity] = value, ([], lambda _parts: value)
        else:
            recipe = self._view(value) if type(value) in PLAIN else _recipe(value)
            self._unfinished.add(identity)
            for part in recipe[0]:
                self._add(part)
            self._unfinished.remove(identity)
            self._made[identity] = value, recipe

    def _is_trained_view(self, tensor: Tensor) -> bool:
        """Whether autograd must know it for a view, since its base can be written to as well."""
        value = self._tape.known(tensor)
        if tensor.grad_fn is None or value is None or value.parent is None or value.storage.writes:
            return False
        root = self._tape.known(base) if (base := base_of(tensor)) is not None else None
        is_shared = id(base) in self.tensors and root is not None and root.parent is None
        return value.storage.outer is not None or is_shared

    def _view(self, tensor: Tensor) -> _Recipe:
        value, steps = self._tape.value(tensor), []
        base = base_of(tensor) if value.storage.outer is None else value.storage.outer
        while value.parent is not None:
            steps.append(value.view)
            value = value.parent
        return [base], lambda parts: functools.reduce(
            lambda x, step: step[0](x, *step[1]), reversed(steps), parts[0]
        )


def _maker(positions: list[int], make: Callable[[list[Any]], Any]) -> Maker:
    return lambda values: make([values[at] for at in positions])


def _recipe(value: Any) -> _Recipe:
    kind: Any = type(value)
    if kind in (tuple, list, set, frozenset) or kind.__module__ == "torch.return_types":
        return [*value], kind
    if kind is dict:
        return _entries(value), lambda parts: dict(zip(parts[::2], parts[1::2], strict=True))
    if kind is slice:
        return [value.start, value.stop, value.step], lambda parts: slice(*parts)
    if kind is types.MethodType:
        return [value.__func__, value.__self__], lambda parts: types.MethodType(*parts)
    if kind is types.FunctionType:
        raise Unrecordable(f"it makes the function `{value.__name__}`, which outlives the call")
    return _subclass(value) if isinstance(value, Tensor) else _instance(value)


def _entries(mapping: Any) -> list[Any]:
    kind: Any = collections.OrderedDict if isinstance(mapping, collections.OrderedDict) else dict
    return [part for entry in kind.items(mapping) for part in entry]


def _subclass(tensor: Any) -> _Recipe:
    problem = Unrecordable(f"it returns a {type(tensor).__name__} that can't be rebuilt")
    if not hasattr(tensor, "__tensor_flatten__") or tensor.requires_grad:
        raise problem
    names, context = tensor.__tensor_flatten__()
    unflatten, layout = type(tensor).__tensor_unflatten__, (tensor.shape, tensor.stride())
    parts = [{name: getattr(tensor, name) for name in names}, context]
    if vars(unflatten(*parts, *layout)).keys() != vars(tensor).keys():
        raise problem
    return parts, lambda parts: unflatten(*parts, *layout)


def _instance(value: Any) -> _Recipe:
    """Of a class that is written in Python, perhaps on top of a container."""
    kind: Any = type(value)
    natives = rules.native_bases(kind)
    base: Any = natives[0] if natives else object
    if base not in (object, types.SimpleNamespace, tuple, list, *_DICTS) or hasattr(
        kind, "__del__"
    ):
        reason = f"it returns or stores a new {kind.__name__}, which can't be made again"
        raise Unrecordable(reason, passing=True)
    slots = [part for part in rules.slots_of(kind) if hasattr(value, part.name)]
    is_sequence = base in (tuple, list)
    members = _entries(value) if base in _DICTS else [*base.__iter__(value)] if is_sequence else []
    factory = value.default_factory if base is collections.defaultdict else None
    attributes = dict(vars(value)) if kind.__dictoffset__ else {}

    def make(parts: list[Any]) -> Any:
        attributes, held, members, factory = parts
        made = base.__new__(kind, members) if base is tuple else base.__new__(kind)
        if attributes:
            object.__getattribute__(made, "__dict__").update(attributes)
        for slot, item in zip(slots, held, strict=True):
            slot.write(made, item)  # type: ignore[misc]
        if base is list:
            list.extend(made, members)
        for at in range(0, len(members) if base in _DICTS else 0, 2):
            base.__setitem__(made, members[at], members[at + 1])
        if factory is not None:
            made.default_factory = factory
        return made

    return [attributes, [slot.read(value) for slot in slots], members, factory], make
