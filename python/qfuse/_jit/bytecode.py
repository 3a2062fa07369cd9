"""Reads from a code object what each instruction may reach outside its own frame.

It uses only the names of instructions and `dis.stack_effect`, so one reader serves every Python.
"""

import collections
import dis
import enum
import functools
import inspect
import itertools
import operator
import re
import types
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

# The value of an expression in a frame that is about to compute it. It may raise.
Expression = Callable[[types.FrameType], Any]

_ATTRIBUTE_LOADS = ("LOAD_ATTR", "LOAD_METHOD")
_ATTRIBUTES = (*_ATTRIBUTE_LOADS, "LOAD_SUPER_ATTR", "STORE_ATTR", "DELETE_ATTR")
_VARIABLE_LOADS = ("LOAD_FAST", "LOAD_DEREF", "LOAD_GLOBAL")
_COMPARISONS = ("IS_OP", "COMPARE_OP", "CONTAINS_OP")
# Python 3.11 takes a call's arguments off the stack one instruction early.
_CALL = "PRECALL" if "PRECALL" in dis.opmap else "CALL"
_FORMATTED_ATTRIBUTE = re.compile(r"\.(\w+)(?=[^{}]*\})")
_RETURNS = frozenset(code for name, code in dis.opmap.items() if name.startswith("RETURN_"))


class Global(NamedTuple):
    """A global, and the attributes that are taken from it at once, as in `torch.nn.functional`."""

    names: tuple[str, ...]
    # For each of the names, the index of its instruction.
    indices: tuple[int, ...]
    # Whether the last is only compared, as in `isinstance(x, np.ndarray)`.
    is_compared: bool


class Attribute(NamedTuple):
    """An attribute of any object."""

    name: str
    at: int


class Import(NamedTuple):
    module: str
    level: int
    names: tuple[str, ...]


class Names(NamedTuple):
    """Attributes that are read without an instruction for each: by `str.format` or by `match`."""

    names: tuple[str, ...]


# A class pattern reads this, and then any attribute.
MATCHED = ("__match_args__",)


Access = Global | Attribute | Import | Names


class Listing:
    def __init__(self, code: types.CodeType) -> None:
        self.instructions: list[dis.Instruction] = []
        # By the offset at which a tracer is told of the instruction.
        self.accesses: dict[int, Access] = {}
        starts: list[list[int]] = [[]]
        targets: set[int] = set()
        for each in dis.get_instructions(code):
            starts[-1].append(each.offset)
            targets.update([len(self.instructions)] * each.is_jump_target)
            if each.opname != "EXTENDED_ARG":
                self.instructions.append(each)
                starts.append([])
        self._targets, self._compared = targets, set[int]()
        for index in range(len(self.instructions)):
            if (access := self._access(index)) is not None:
                self.accesses.update(dict.fromkeys(starts[index], access))
        self.arguments = functools.cache(self._arguments)

    def _access(self, index: int) -> Access | None:
        op, operand = self.instructions[index].opname, self.instructions[index].argval
        if op in ("LOAD_GLOBAL", "STORE_GLOBAL", "DELETE_GLOBAL", "LOAD_NAME"):
            return self._global(index)
        if op in _ATTRIBUTES or op == "IMPORT_FROM":
            return Attribute(operand, index)
        if op == "IMPORT_NAME":
            level, names = (each.argval for each in self.instructions[index - 2 : index])
            return Import(operand, level, names or ())
        if op == "LOAD_CONST" and type(operand) is str and (names := formatted_names(operand)):
            return Names(names)
        return Names(MATCHED) if op == "MATCH_CLASS" else None

    def _global(self, index: int) -> Global:
        end, instructions = index + 1, self.instructions
        is_load = instructions[index].opname.startswith("LOAD")
        while is_load and instructions[end].opname in _ATTRIBUTE_LOADS and end not in self._targets:
            end += 1
        names = tuple(each.argval for each in instructions[index:end])
        if names in (("isinstance",), ("issubclass",)):
            _, starts, call = self._read_call(index)
            classes = range(starts[-1], call) if len(starts) == 2 else range(0)
            if not any("CALL" in instructions[n].opname for n in classes):
                self._compared.update(classes)
        is_compared = index in self._compared or instructions[end].opname in _COMPARISONS
        return Global(names, tuple(range(index, end)), is_compared)

    def _arguments(self, callee: int) -> Sequence[Expression]:
        """The arguments that follow the instruction which loads a callee. None, if it isn't one."""
        return self._read_call(callee)[0]

    def _read_call(self, callee: int) -> tuple[list[Expression], list[int], int]:
        """Also gives the index at which each argument starts, and that of the call."""
        stack: list[Expression] = []
        starts: list[int] = []
        merge = 0
        for index in range(callee + 1, len(self.instructions)):
            each = self.instructions[index]
            if "STORE" in each.opname or "RETURN" in each.opname or "BACKWARD" in each.opname:
                break
            if each.opcode in dis.hasjrel and each.offset >= merge:
                # A conditional expression takes the place of its condition, and isn't followed.
                copies = (
                    self.instructions[index - 1].opname == "COPY"
                    or self.instructions[index - 2].opname == "COPY"
                )
                del stack[len(stack) - copies :], starts[len(stack) :]
                if not stack:
                    break
                stack[-1] = _unknown
            if each.opcode in dis.hasjrel:
                merge = max(merge, each.argval)
            if each.offset < merge:
                continue
            if index in self._targets and not merge:
                break
            if each.opname == _CALL and each.arg == len(stack):
                return stack, starts, index
            if each.opname == "PUSH_NULL" and not stack:
                continue
            taken, pushed = _effect(each, stack)
            if taken > len(stack):
                break
            start = starts[-taken] if taken else index
            stack[len(stack) - taken :] = pushed
            starts[len(starts) - taken :] = [start] * len(pushed)
        return [], [], 0

    def is_computed(self, index: int) -> bool:
        """Whether an instruction takes an attribute of what is neither a constant nor stored."""
        return self.instructions[index - 1].opname not in ("LOAD_CONST", *_ATTRIBUTE_LOADS)

    def receiver(self, index: int) -> Expression:
        """The object whose attribute an instruction takes."""
        before = self.instructions[index - 1]
        if index in self._targets:
            return _unknown
        return _effect(before, [])[1][-1] if before.opname.startswith(_VARIABLE_LOADS) else _unknown


@functools.lru_cache(maxsize=4096)
def listing_of(code: types.CodeType) -> Listing:
    return Listing(code)


def formatted_names(text: str) -> tuple[str, ...]:
    """The attributes that a format string such as `"{0.bits}"` reads."""
    return tuple(_FORMATTED_ATTRIBUTE.findall(text))


def is_returning(frame: types.FrameType) -> bool:
    return frame.f_code.co_code[frame.f_lasti] in _RETURNS


@functools.lru_cache(maxsize=64)
def returns_its_argument(code: types.CodeType) -> bool:
    """Whether a function of one tensor gives that tensor back by every path."""
    instructions, name = [*dis.get_instructions(code)], code.co_varnames[: code.co_argcount][-1:]
    jumped_to = {each.argval for each in instructions if each.opname.startswith("JUMP_FORWARD")}
    for before, each in itertools.pairwise(instructions):
        if "STORE" in each.opname and name[0] in each.argrepr.split(", "):
            return False
        is_loaded = before.opname.startswith("LOAD_FAST") and (before.argval,) == name
        if each.opcode in _RETURNS and (not is_loaded or each.offset in jumped_to):
            return False
    return bool(name)


def _effect(each: dis.Instruction, stack: Sequence[Expression]) -> tuple[int, list[Expression]]:
    """How many values an instruction takes off the stack, and those that it puts there."""
    op, operand = each.opname, each.argval
    growth = dis.stack_effect(each.opcode, each.arg)
    if op in ("LOAD_CONST", "LOAD_SMALL_INT"):
        return 0, [lambda _frame: operand]
    if op.startswith("LOAD_FAST") or op == "LOAD_DEREF":
        return 0, [*map(_local, [operand] if isinstance(operand, str) else operand)]
    # A callee takes two places. Here it is in both.
    if op == "LOAD_GLOBAL":
        return 0, [
            lambda frame: collections.ChainMap(frame.f_globals, frame.f_builtins)[operand]
        ] * growth
    if op == "PUSH_NULL" or (op.startswith("BUILD") and growth == 1):
        return 0, [_unknown] * growth
    compute: Callable[..., Any] | None
    if op == _CALL:
        taken, compute = 2 + (each.arg or 0), _call_for_text
    else:
        taken, compute = 1 + max(0, -growth), _computation(each)
    operands = stack[-taken:]

    def result(frame: types.FrameType) -> Any:
        return compute(*(value(frame) for value in operands)) if compute else _unknown(frame)

    return taken, [result] * (taken + growth)


def _call_for_text(callee: Any, _again: Any, *args: Any) -> Any:
    if callee is not str:
        _exactly(_exactly(callee, types.BuiltinMethodType).__self__, str, dict)
    return callee(*(_exactly(arg, str, int) for arg in args))


def _computation(each: dis.Instruction) -> Callable[..., Any] | None:
    """Those of the ways to compute a name that run none of the program's own code."""
    op = each.opname
    if op == "CALL":
        return lambda result, _again: result
    if op in _ATTRIBUTE_LOADS:
        return lambda holder: _stored_attribute(holder, each.argval)
    if op == "BINARY_SUBSCR" or (op, each.argrepr) == ("BINARY_OP", "[]"):
        return lambda holder, key: _exactly(holder, tuple, list, dict)[_exactly(key, int, str)]
    if op == "BINARY_OP" and each.argrepr in ("+", "%"):
        combine = operator.add if each.argrepr == "+" else operator.mod
        return lambda text, other: combine(_exactly(text, str), _exactly(other, str, int))
    if op == "FORMAT_SIMPLE" or (op == "FORMAT_VALUE" and each.arg == 0):
        return lambda x: format(x if isinstance(x, enum.Enum) else _exactly(x, str, int))
    return (lambda *parts: "".join(parts)) if op == "BUILD_STRING" else None


def _local(name: str) -> Expression:
    return lambda frame: frame.f_locals[name]


def _unknown(_frame: types.FrameType) -> Any:
    raise LookupError


def _exactly(value: Any, *kinds: type) -> Any:
    if type(value) not in kinds:
        raise LookupError
    return value


def _stored_attribute(holder: Any, name: str) -> Any:
    if (
        type(holder) is str
        or (type(holder), name) == (dict, "get")
        or (isinstance(holder, enum.Enum) and name in ("name", "value"))
    ):
        return getattr(holder, name)
    found = inspect.getattr_static(holder, name)
    if isinstance(found, types.MemberDescriptorType) and not isinstance(holder, type):
        return found.__get__(holder)
    if hasattr(type(found), "__get__"):
        raise LookupError
    return found
