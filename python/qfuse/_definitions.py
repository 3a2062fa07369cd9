"""Definitions: short plain-PyTorch functions that are compiled in place of opaque quantization ops.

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
from torch.fx.node import map_arg
from torch.utils._pytree import tree_leaves

from qfuse._dialect import really_running
from qfuse._fake_quantize import OVERFLOWS, aten_per_channel, aten_per_tensor, quark_integer
from qfuse._nodes import is_tensor, tensors_of
from qfuse._tracer import Call, Symbol, Tape


@dataclass(frozen=True)
class _Defined:
    candidates: Sequence[Callable[..., Any]]
    # The op's arguments, from a hard tensor and a scale and a zero point for each of its rows.
    samples: Callable[[Tensor, Tensor, Tensor], list[tuple[Any, ...]]]


_DTYPES = (torch.float32, torch.bfloat16, torch.float16)
_DEFINED = {
    "aten.fake_quantize_per_channel_affine_cachemask": _Defined(
        [
            functools.partial(aten_per_channel, overflow=overflow, product=product)
            for overflow in OVERFLOWS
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


def is_defined(op: str) -> bool:
    return op in _DEFINED


def expand(node: Node, position: Callable[[Node], int], first: int) -> list[Call]:
    """The calls that stand for a defined op, numbered from `first`. The last gives its result."""
    tape = Tape(first)
    sources, result = node.all_input_nodes, NotImplemented
    if all(map(is_tensor, sources)) and (x := tensors_of(sources[0])[0]).dtype in _DTYPES:
        symbols: dict[Node, Any] = {n: Symbol(tape, position(n), *tensors_of(n)) for n in sources}
        args, kwargs = map_arg((node.args, node.kwargs), symbols.__getitem__)
        if (definition := _trusted(node.target, x.device, x.dtype)) is not None:
            result = definition(*args, **kwargs)
    if result is NotImplemented:
        raise ValueError(
            "qfuse has no definition that covers these arguments and agrees with the installed op"
        )
    tape.record("operator.pos", result)
    return tape.calls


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
    return x.to(dtype), scale, torch.tensor([0, 3, -7, 1, 2], dtype=torch.int32, device=device)


def _a_third_past(tie: float) -> float:
    """The least f32 above a third of a number between 1 and 1.5."""
    return (math.floor(tie / 3 * 2**25) + 1) / 2**25


def _same(actual: Any, expected: Any) -> bool:
    def spelled(result: Any) -> list[Any]:
        return [
            (t.dtype, repr(t.tolist())) if isinstance(t, Tensor) else t for t in tree_leaves(result)
        ]

    return spelled(actual) == spelled(expected)
