"""Operators: their classes, their schemas and their kernels in the dispatcher."""

import functools
from collections.abc import Callable, Sequence
from operator import attrgetter
from typing import Any

import torch
import torch.fx
from torch._C import DispatchKey as DispatchKey
from torch._ops import HigherOrderOperator as HigherOrderOperator
from torch._ops import OpOverload as OpOverload
from torch._ops import OpOverloadPacket as OpOverloadPacket

schema_of: Callable[[Any], torch.FunctionSchema] = attrgetter("_schema")
packet_name: Callable[[Any], str] = attrgetter("_qualified_op_name")
overload_name: Callable[[Any], str] = attrgetter("_overloadname")
# The plain functions that FX never drops from a graph.
IMPURE_FUNCTIONS = torch.fx.node._side_effectful_functions

all_op_names = torch._C._dispatch_get_all_op_names
is_dispatched = torch._C._dispatch_has_kernel
has_kernel_for = torch._C._dispatch_has_kernel_for_dispatch_key
has_computed_kernel_for = torch._C._dispatch_has_computed_kernel_for_dispatch_key
dispatch_key_of = torch._C._dispatch_key_for_device

# The native functions behind `torch.*`, and those behind its submodules by their names in logs.
NATIVE_FUNCTIONS = torch._C._VariableFunctions
NATIVE_MODULES = {
    f"torch._C.{name}": getattr(torch._C, name) for name in ("_nn", "_linalg", "_special", "_fft")
}


def overload_of(target: Any) -> Any:
    """The op behind what `torch.library.custom_op` returns. Anything else is given back."""
    return getattr(target, "_opoverload", target)


def composite_kernel(op: Any) -> Callable[..., Any]:
    """The kernel that takes an op apart into other ops."""
    return functools.partial(op._op_dk, DispatchKey.CompositeImplicitAutograd)


def device_kernel(op: Any, device: str) -> Callable[..., Any] | None:
    """The kernel that serves dense tensors on a type of device, below any dispatch mode."""
    key = dispatch_key_of(device)
    if is_dispatched(op.name()) and has_computed_kernel_for(op.name(), key):
        return functools.partial(op.redispatch, torch.DispatchKeySet(getattr(DispatchKey, key)))
    return None


def written_parameters(op: Any) -> tuple[str, ...]:
    """The names of the parameters that an op's schema marks as written."""
    return tuple(p.name for p in op._schema.arguments if p.alias_info and p.alias_info.is_write)


def named_arguments(op: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> dict[str, Any]:
    """The arguments that a call gives, by the names of their parameters."""
    return dict(zip((p.name for p in op._schema.arguments), args, strict=False)) | kwargs


def overloads_of(packet: Any) -> list[Any]:
    """Those of an op such as `aten.add`. Anything else has none."""
    is_packet = isinstance(packet, OpOverloadPacket)
    return [getattr(packet, name) for name in packet.overloads()] if is_packet else []
