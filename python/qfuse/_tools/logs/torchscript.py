"""Matches a TorchScript call, whose arguments are all positional, with its ATen overload."""

import operator
from collections.abc import Callable, Sequence
from typing import Any

import torch

from qfuse._base.errors import CantRun
from qfuse._tools.logs import targets
from qfuse._torch.ops import overloads_of, schema_of

# In the order of c10's enumerations, which TorchScript writes as numbers.
_ENUMERATIONS = {
    "ScalarType": (
        "uint8 int8 int16 int32 int64 float16 float32 float64 complex32 complex64 complex128 "
        "bool qint8 quint8 qint32 bfloat16 quint4x2 quint2x4 bits1x8 bits2x4 bits4x2 bits8 "
        "bits16 float8_e5m2 float8_e4m3fn float8_e5m2fnuz float8_e4m3fnuz uint16 uint32 uint64"
    ).split(),
    "Layout": ["strided"],
    "MemoryFormat": ["contiguous_format", "preserve_format", "channels_last", "channels_last_3d"],
}
_ACCEPTED: dict[str, tuple[type, ...]] = {
    "Tensor": (torch.Tensor,),
    "number": (bool, int, float),
    "int": (int,),
    "SymInt": (int,),
    "float": (float, int),
    "bool": (bool, int),
    "str": (str,),
    "Device": (torch.device, str),
    **dict.fromkeys(_ENUMERATIONS, (int,)),
}
# TorchScript spells arithmetic on numbers and sizes with ATen's names too.
ON_NUMBERS: dict[str, Callable[..., Any]] = {
    **{op: getattr(operator, op) for op in "add sub mul neg floordiv lt le eq ne gt ge".split()},
    "div": operator.truediv,
    "remainder": operator.mod,
    "__getitem__": operator.getitem,
}
CONVERSIONS = frozenset(["Int", "Float", "ScalarImplicit", "IntImplicit", "FloatImplicit"])
_STRUCTURE = (
    "Constant ConstantChunk ListConstruct ListUnpack TupleConstruct TupleUnpack TupleIndex "
    "NumToTensor If dtype device"
)


def check_allowed(block: Any) -> None:
    """Refuses a graph that PyTorch has parsed, if it holds more than tensor ops and their glue."""
    for node in block.nodes():
        space, _, name = node.kind().partition("::")
        is_glue = name in CONVERSIONS or name in ON_NUMBERS or name in ("tensor", "len")
        if space == "prim" and name in _STRUCTURE.split():
            for inner in node.blocks():
                check_allowed(inner)
        elif space != "aten" or not (is_glue or targets.is_allowed(f"aten.{name}")):
            raise targets.refusal(f"{space}.{name}")


def _fits(kind: Any, value: Any) -> bool:
    if isinstance(kind, torch.OptionalType):
        return value is None or _fits(kind.getElementType(), value)
    if isinstance(kind, torch.ListType):
        return isinstance(value, list | tuple) and all(
            _fits(kind.getElementType(), v) for v in value
        )
    return isinstance(value, _ACCEPTED.get(str(kind), ()))


def _converted(kind: Any, arg: Any) -> Any:
    name = str(kind.getElementType() if isinstance(kind, torch.OptionalType) else kind)
    if name in _ENUMERATIONS and isinstance(arg, int):
        if not 0 <= arg < len(_ENUMERATIONS[name]):
            raise CantRun(f"{arg} is no {name} that replay knows")
        return getattr(torch, _ENUMERATIONS[name][arg])
    return bool(arg) if name == "bool" and isinstance(arg, int) else arg


def match(
    packet: Any, args: Sequence[Any], values: Sequence[Any]
) -> tuple[Any, list[Any], dict[str, Any]]:
    """The overload for arguments with these values, and the arguments as Python passes them."""
    for overload in overloads_of(packet):
        parameters = schema_of(overload).arguments
        if len(parameters) == len(args) and all(
            _fits(parameter.real_type, value)
            for parameter, value in zip(parameters, values, strict=True)
        ):
            bound = [(p, _converted(p.real_type, a)) for p, a in zip(parameters, args, strict=True)]
            positional = [arg for p, arg in bound if not p.kwarg_only]
            return overload, positional, {p.name: arg for p, arg in bound if p.kwarg_only}
    raise CantRun(f"no overload of {packet} takes these {len(args)} arguments")
