"""A library's function with one of its globals replaced, for one caller alone."""

import dis
import types
from collections.abc import Iterator
from typing import Any


class Override:
    """The same code with globals of its own, which follow the function's but for one name."""

    def __init__(self, function: Any, name: str) -> None:
        self._theirs, self._own, self._name = function.__globals__, {**function.__globals__}, name
        self._shared = {each.argval for each in _uses_of_globals(function.__code__)} - {name}
        self._twin = types.FunctionType(
            function.__code__, self._own, None, function.__defaults__, function.__closure__
        )
        self._twin.__kwdefaults__ = function.__kwdefaults__

    def with_value(self, value: Any) -> types.FunctionType:
        self._own[self._name] = value
        for name in self._shared:
            if name in self._theirs:
                self._own[name] = self._theirs[name]
            else:
                self._own.pop(name, None)
        return self._twin


def can_override(function: Any, name: str) -> bool:
    if not isinstance(function, types.FunctionType) or name not in function.__globals__:
        return False
    uses = [*_uses_of_globals(function.__code__)]
    # A copy of the globals serves only code that reads them.
    only_reads = all(each.opname == "LOAD_GLOBAL" and each.argval != "globals" for each in uses)
    return only_reads and any(each.argval == name for each in uses)


def _uses_of_globals(code: types.CodeType) -> Iterator[dis.Instruction]:
    yield from (each for each in dis.get_instructions(code) if each.opname.endswith("_GLOBAL"))
    for inner in code.co_consts:
        if isinstance(inner, types.CodeType):
            yield from _uses_of_globals(inner)
