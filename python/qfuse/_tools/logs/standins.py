"""What runs in place of calls that only work where the log was made."""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor

from qfuse._definitions import quark
from qfuse._torch.ops import overload_of


class StandIn(NamedTuple):
    # It is traced into the graph, and may return `None` to leave the call out.
    body: Callable[..., Any]
    note: str | None = None


def quark_from_definition(*args: Any) -> Tensor:
    result = quark.scaled_fake_quantize(*args)
    if result is NotImplemented:
        raise ValueError(f"qfuse's definition of Quark's op doesn't cover {args[0]}, {args[9]}")
    return result  # type: ignore[no-any-return]


@functools.cache
def quark_op() -> Any:
    """An op like Quark's, and as opaque to a back end. Quark can still be imported beside it."""
    schema = (
        "(str quant_dtype, Tensor inputs, Tensor scale, Tensor zero_point, int axis, "
        "int group_size, float quant_min, float quant_max, int round_mode, str qscheme, "
        "str mx_element_dtype) -> Tensor"
    )
    op = torch.library.custom_op(
        quark.STAND_IN, quark_from_definition, mutates_args=(), schema=schema
    )
    op.register_fake(quark_from_definition)
    return overload_of(op)


def _reinterpret(x: Tensor, size: Any, stride: Any, offset: int = 0) -> Tensor:
    return x.as_strided(size, stride, x.storage_offset() + offset if offset else None)


_LOCAL = "collectives run in one process: a reduction copies, and a gather repeats this rank's part"
_COLLECTIVES: dict[str, Callable[..., Any]] = {
    "all_reduce": lambda x, *_: x.clone(),
    "all_reduce_": lambda x, *_: x,
    "broadcast": lambda x, *_: x.clone(),
    "all_gather_into_tensor": lambda x, ranks, *_: torch.cat([x] * min(ranks, 2**16)),
    "reduce_scatter_tensor": lambda x, _op, ranks, *_: x.chunk(ranks)[0].clone(),
    "wait_tensor": lambda x, *_: x,
}
_IGNORED = (
    "torch._C._log_api_usage_once",
    "torch._C._set_grad_enabled",
    "torch.autograd.function.FunctionCtx",
    "torch.ops.aten._assert_tensor_metadata",
    "torch.ops.aten._assert_scalar",
    "torch.ops.aten.sym_constrain_range_for_size",
    "torch._check",
)
_STAND_INS = {
    "torch.ops.quark.scaled_fake_quantize": StandIn(
        lambda *args, **kwargs: quark_op()(*args, **kwargs),
        "quark.scaled_fake_quantize runs from qfuse's definition of it, without Quark",
    ),
    "torch.ops.inductor._reinterpret_tensor": StandIn(_reinterpret),
    # Eager runs these prims in Python, which no program that was logged did.
    "torch.ops.prims.convert_element_type": StandIn(lambda x, dtype: x.to(dtype)),
    "torch.ops.prims.device_put": StandIn(lambda x, device, *_, **__: x.to(device)),
    **{
        f"torch.ops._c10d_functional.{name}": StandIn(body, _LOCAL)
        for name, body in _COLLECTIVES.items()
    },
    **dict.fromkeys(_IGNORED, StandIn(lambda *_, **__: None)),
}


def stand_in(target: str) -> StandIn | None:
    return _STAND_INS.get(target.removesuffix(".default"))
