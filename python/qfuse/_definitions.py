"""Definitions: short plain-PyTorch functions that are traced in place of opaque quantization ops.

A definition takes the op's arguments, and returns `NotImplemented` for those that it doesn't
cover. Releases and devices differ, most of all on NaN and overflow, so an op may have several.
The one used is the first that agrees with the installed op on a small, hard input.
"""

import functools
import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch.fx import Node
from torch.utils._pytree import tree_leaves

from qfuse._calls import op_name
from qfuse._dialect import really_running
from qfuse._fake_quantize import aten_per_channel, aten_per_tensor, quark_integer


@dataclass(frozen=True)
class _Defined:
    candidates: Sequence[Callable[..., Any]]
    # The op's arguments, from a hard tensor and a scale and a zero point for each of its rows.
    samples: Callable[[Tensor, Tensor, Tensor], list[tuple[Any, ...]]]


_DEFINED = {
    "aten.fake_quantize_per_channel_affine_cachemask": _Defined(
        [
            functools.partial(aten_per_channel, through_int64=through_int64, product=product)
            for through_int64 in (False, True)
            for product in (torch.float32, torch.float64)
        ],
        lambda x, scale, zero: [(x, scale, zero, 0, -8, 120)],
    ),
    "aten.fake_quantize_per_tensor_affine_cachemask": _Defined(
        [functools.partial(aten_per_tensor, product=p) for p in (torch.float32, torch.float64)],
        lambda x, scale, zero: [(x, step, 3, -8, 120) for step in scale.tolist()],
    ),
    "quark.scaled_fake_quantize": _Defined(
        [quark_integer],
        lambda x, scale, zero: [
            ("int8", x, scale * (scale > 0.2), zero, axis, size, -8.0, 120.0, 8, scheme, "None")
            for axis, size, scheme in ((0, 0, "per_channel"), (-1, x.shape[1], "per_group"))
        ],
    ),
}


def _register_shapes() -> None:
    """Without these, symbolic sizes break the graph at ATen's ops, as a second batch size would."""

    def shapes(x: Tensor, *_parameters: Any) -> tuple[Tensor, Tensor]:
        return torch.empty_like(x), torch.empty_like(x, dtype=torch.bool)

    for name in _DEFINED:
        qualified = name.replace(".", "::")
        if name.startswith("aten.") and not torch._C._dispatch_has_kernel_for_dispatch_key(
            qualified, "Meta"
        ):
            _LIBRARY.impl(qualified, shapes, "Meta")


_LIBRARY = torch.library.Library("aten", "IMPL")
_register_shapes()


def table() -> dict[Any, Callable[..., Any]]:
    """The decomposition table for the defined ops that are registered now."""
    found: dict[Any, Callable[..., Any]] = {}
    for name in _DEFINED:
        namespace, op = name.split(".")
        if hasattr(getattr(torch.ops, namespace), op):
            overload = getattr(getattr(torch.ops, namespace), op).default
            found[overload] = functools.partial(_trace, overload)
    return found


def origin_of(node: Node) -> str | None:
    """The defined op that a node was traced for."""
    name = str(getattr(node.meta.get("original_aten"), "overloadpacket", ""))
    return name if name in _DEFINED else None


def why_undefined(node: Node) -> str | None:
    if op_name(node) in _DEFINED:
        return (
            "qfuse has no definition that covers these arguments and agrees with the installed op"
        )
    return None


def _trace(op: Any, *args: Any, **kwargs: Any) -> Any:
    x = next(arg for arg in tree_leaves((args, kwargs)) if isinstance(arg, Tensor))
    covered = x.device.type in ("cpu", "cuda") and x.dtype in (
        torch.float32,
        torch.bfloat16,
        torch.float16,
    )
    definition = _trusted(op, x.device, x.dtype) if covered else None
    return NotImplemented if definition is None else definition(*args, **kwargs)


@functools.cache
def _trusted(op: Any, device: torch.device, dtype: torch.dtype) -> Callable[..., Any] | None:
    defined = _DEFINED[str(op.overloadpacket)]
    with really_running():
        samples = defined.samples(*_hard_input(device, dtype))
        try:
            expected = [op(*sample) for sample in samples]
        except Exception:  # A library may raise anything, and its op then speaks for itself.
            return None
        for candidate in defined.candidates:
            if all(_same(candidate(*s), e) for s, e in zip(samples, expected, strict=True)):
                return candidate
    return None


def _hard_input(device: torch.device, dtype: torch.dtype) -> tuple[Tensor, Tensor, Tensor]:
    # Three times each of the last two is just past a tie of bf16 or f16, and on it in f32.
    scales = [0.1, 0.25, 0.73, _a_third_past(1 + 2**-8), _a_third_past(1 + 5 * 2**-11)]
    special = [math.nan, math.inf, -math.inf, 1e30, -1e30, 5e18, 3e9, -0.0, -0.2, 1e-40]
    rows = [special + [scale * step / 2 for step in range(-20, 20)] for scale in scales]
    x, scale = (
        torch.tensor(values, dtype=torch.float32, device=device) for values in (rows, scales)
    )
    return x.to(dtype), scale, torch.tensor([0, 3, 7, 1, 2], dtype=torch.int32, device=device)


def _a_third_past(tie: float) -> float:
    """The least f32 above a third of a number between 1 and 1.5."""
    return (math.floor(tie / 3 * 2**25) + 1) / 2**25


def _same(actual: Any, expected: Any) -> bool:
    def spelled(result: Any) -> list[Any]:
        return [
            (t.dtype, repr(t.tolist())) if isinstance(t, Tensor) else t for t in tree_leaves(result)
        ]

    return spelled(actual) == spelled(expected)
