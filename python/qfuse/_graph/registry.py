"""Which ops have definitions, and `define`, which adds one."""

import functools
import inspect
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field
from typing import Any, TypeVar, overload

import torch

from qfuse._torch.ops import OpOverload, OpOverloadPacket, overload_of, overloads_of, schema_of

Function = Callable[..., Any]
Samples = Callable[..., Iterable[tuple[Any, ...]]]
_Function = TypeVar("_Function", bound=Function)


@dataclass(frozen=True, eq=False)
class Definition:
    """The functions that an op may be, the likeliest first."""

    candidates: Sequence[Function]
    # Gives hard arguments that are like a call's. Only a built-in definition has it.
    samples: Samples | None = None
    # The parameters whose values the samples choose, so that one check serves them all.
    varied: frozenset[str] = field(default_factory=frozenset)


# By the name of an op, such as `aten.add`, or of an overload, such as `aten.add.Tensor`.
_DEFINITIONS: dict[str, Definition] = {}


def register(
    name: str, candidates: Sequence[Function], samples: Samples | None = None, varied: str = ""
) -> None:
    """The op needn't exist yet, so no library is imported for it."""
    for narrower in [other for other in _DEFINITIONS if other.startswith(f"{name}.")]:
        del _DEFINITIONS[narrower]
    _DEFINITIONS[name] = Definition(candidates, samples, frozenset(varied.split()))


def definition_of(op: Any) -> Definition | None:
    if not isinstance(op, OpOverload):
        return None
    overload, packet = _names_of(op)
    return _DEFINITIONS.get(overload) or _DEFINITIONS.get(packet)


@functools.lru_cache(maxsize=4096)
def _names_of(op: OpOverload) -> tuple[str, str]:
    name = f"{op.namespace}.{op.__name__}"
    return name, name.rpartition(".")[0]


def is_defined(op: Any) -> bool:
    return definition_of(op) is not None and is_functional(op)


def bound(
    op: OpOverload, args: Sequence[Any], kwargs: dict[str, Any]
) -> tuple[tuple[Any, ...], dict[str, Any]]:
    """A call's arguments with the defaults filled in. Only keyword-only ones keep their names."""
    rest = schema_of(op).arguments[len(args) :]
    given = {parameter.name: kwargs.get(parameter.name, _default(parameter)) for parameter in rest}
    keywords = {
        parameter.name: given.pop(parameter.name) for parameter in rest if parameter.kwarg_only
    }
    return (*args, *given.values()), keywords


def _default(parameter: Any) -> Any:
    """A schema holds a dtype as its number."""
    value = parameter.default_value
    if value is not None and "ScalarType" in str(parameter.real_type):
        return torch.ops.aten.empty([0], dtype=value, device="meta").dtype
    return value


@overload
def define(op: Any, fn: _Function) -> _Function: ...
@overload
def define(op: Any) -> Callable[[_Function], _Function]: ...
def define(op: Any, fn: Function | None = None) -> Function:
    """Has qfuse compile `fn`, which is plain PyTorch, in place of the opaque op `op`.

    `op` is an op from `torch.ops`, one of its overloads, a `torch.library.custom_op`, or a name
    such as `"mylib::quantize"`. `fn` takes the op's arguments, and may return `NotImplemented` for
    some. It is compared with the op before it is used, and the op runs in PyTorch if they disagree.
    Returns `fn`. Without `fn`, this is a decorator.
    """
    name, overloads = _resolve(op)

    def attach(fn: _Function) -> _Function:
        if not callable(fn):
            raise TypeError(f"a definition is a function, not {type(fn).__name__}")
        if not any(_accepts(fn, one) for one in overloads):
            raise TypeError(f"the definition can't take the arguments of {schema_of(overloads[0])}")
        register(name, [fn])
        return fn

    return attach if fn is None else attach(fn)


def _resolve(op: Any) -> tuple[str, list[OpOverload]]:
    """The name to register, and the overloads under it that can be defined."""
    op = _named(op) if isinstance(op, str) else overload_of(op)
    if isinstance(op, OpOverload):
        name, overloads = f"{op.namespace}.{op.__name__}", [op]
    elif isinstance(op, OpOverloadPacket):
        name, overloads = str(op), overloads_of(op)
    else:
        raise TypeError(
            "define takes an op from torch.ops, a torch.library.custom_op or a name such as "
            f"'mylib::quantize', not {type(op).__name__}"
        )
    if not any(map(is_functional, overloads)):
        raise ValueError(f"{name} can't be defined: it writes to an argument, or returns a view")
    return name, [*filter(is_functional, overloads)]


def _named(name: str) -> Any:
    namespace, separator, rest = name.partition("::")
    if not (namespace and separator and rest):
        raise ValueError(f"an op's name is like 'mylib::quantize', not {name!r}")
    found: Any = torch.ops
    for part in (namespace, *rest.split(".", 1)):
        found = getattr(found, part, None)
    if not isinstance(found, OpOverload | OpOverloadPacket):
        raise ValueError(f"there is no op {name}: import the library that registers it first")
    return found


def is_functional(op: OpOverload) -> bool:
    return all(
        part.alias_info is None for part in (*schema_of(op).arguments, *schema_of(op).returns)
    )


def _accepts(fn: Function, op: OpOverload) -> bool:
    args, kwargs = bound(op, (), {})
    try:
        inspect.signature(fn).bind(*args, **kwargs)
    except TypeError:
        return False
    except ValueError:  # A function written in C may have no signature.
        return True
    return True
