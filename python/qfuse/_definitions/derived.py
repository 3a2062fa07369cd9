"""Hard calls of an op that qfuse knows nothing about, derived from the call that was traced.

The largest tensors are taken for data. The others are taken for scales and zero points, and hold
values that few ops would refuse.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from fractions import Fraction
from typing import Any

import torch
from torch import Tensor

from qfuse._graph.nodes import Traced
from qfuse._torch.trees import tensors_in, tree_leaves, tree_map_only

_ROWS = 128
# How many values are drawn before they repeat. It is prime, so that rows differ.
_PERIOD = 4093
_KINDS = ("ties", "random", "extremes", "nan")


@dataclass(frozen=True)
class Like:
    """A tensor without its elements."""

    dtype: torch.dtype
    device: torch.device
    shape: tuple[int, ...]
    strides: tuple[int, ...]
    # What it was cut from. Its spelling leaves that out, so one check serves all that cut alike.
    whole: "Like | None" = field(default=None, repr=False)

    @classmethod
    def of(cls, traced: Traced) -> "Like":
        return cls(traced.dtype, traced.device, tuple(traced.shape), tuple(traced.strides or ()))

    def numel(self) -> int:
        return math.prod(self.shape)

    def cut(self) -> "Like":
        """A dense tensor with fewer rows, whose dimensions lie in the same order."""
        shape = (_ROWS, *self.shape[1:])
        order = sorted(range(len(shape)), key=lambda dim: -self.strides[dim])
        inner = (order[order.index(dim) + 1 :] for dim in range(len(shape)))
        strides = tuple(math.prod(shape[dim] for dim in dims) for dims in inner)
        return replace(self, shape=shape, strides=strides, whole=self)

    def holding(self, values: Tensor) -> Tensor:
        last = sum((size - 1) * step for size, step in zip(self.shape, self.strides, strict=True))
        span = last + 1 if self.numel() else 0
        values = values[:span].to(self.dtype).to(self.device)
        return values.repeat(-(-span // max(len(values), 1))).as_strided(self.shape, self.strides)


def cut_down(call: Any) -> Any:
    """The call with fewer rows, if nothing in it but the first size of each tensor counts them.

    Any bolder cut might make a native op read out of bounds.
    """
    leaves = tree_leaves(call)
    shapes = [x.shape for x in leaves if isinstance(x, Like) and x.numel() != 1]
    others = [n for shape in shapes for n in shape[1:]] + [n for n in leaves if type(n) is int]
    if len(firsts := {shape[0] for shape in shapes}) != 1:
        return call
    if (rows := firsts.pop()) <= _ROWS or rows in others:
        return call
    return tree_map_only(Like, lambda x: x if x.numel() == 1 else x.cut(), call)


def uncut(call: Any) -> Any:
    return tree_map_only(Like, lambda x: x.whole or x, call)


def growth(call: Any) -> Fraction:
    """How many times more rows the call had before it was cut."""
    wholes = (x.whole for x in tree_leaves(call) if isinstance(x, Like) and x.whole)
    return next((Fraction(x.shape[0], _ROWS) for x in wholes), Fraction(1))


def with_ones(call: Any) -> Any:
    return tree_map_only(Like, lambda x: x.holding(torch.ones(_PERIOD, device="cpu")), call)


def calls_like(args: Sequence[Any], kwargs: dict[str, Any]) -> list[tuple[Any, Any]]:
    tensors = [x for x in tree_leaves((args, kwargs)) if isinstance(x, Like)]
    largest = max((x.numel() for x in tensors), default=0)
    # A vector that matches no size of the data may be a table, which the data's bytes index.
    known = {1, largest, *(n for x in tensors if x.numel() == largest for n in x.shape)}
    tables = [x.numel() for x in tensors if len(x.shape) == 1 and x.numel() not in known]
    codes = min([256, *tables])
    generator = torch.Generator().manual_seed(0)

    def call(kind: str) -> Any:
        def fill(x: Like) -> Tensor:
            draws = torch.rand(_PERIOD, generator=generator, dtype=torch.float64, device="cpu")
            if x.numel() < largest:
                return x.holding(_parameters(x.dtype, kind, draws))
            if x.dtype.is_floating_point:
                return x.holding(_data(x.dtype, kind, draws))
            # Wide integers may be indices into anything.
            is_byte = x.dtype in (torch.int8, torch.uint8)
            return x.holding((draws * (codes if is_byte else 2)).long())

        return tree_map_only(Like, fill, (args, kwargs))

    return [*map(call, _KINDS), _on_scaled_ties(call("random"), largest)]


def _on_scaled_ties(call: Any, largest: int) -> Any:
    """The call with its data at half steps of a scale, where a product and a quotient part."""
    floats = [x for x in tensors_in(call) if x.is_floating_point()]
    scale = next((x.double().cpu() for x in floats if 0 < x.numel() < largest), None)

    def tied(x: Tensor) -> Tensor:
        if x.numel() < largest or not x.is_floating_point():
            return x
        halves = torch.arange(x.numel(), dtype=torch.float64, device="cpu") * 7 % 61 - 30.5
        steps = halves.view(x.shape)
        # An expanded dimension has one element to write.
        own = tuple(slice(None if step else 1) for step in x.stride())
        x[own].copy_((steps if scale is None else steps * _spread(scale, x.shape))[own])
        return x

    return tree_map_only(Tensor, tied, call)


def _spread(scale: Tensor, shape: torch.Size) -> Tensor:
    """A scale for each element: by broadcasting if that fits, and else in groups of neighbours."""
    try:
        return scale.expand(shape)
    except RuntimeError:
        groups = scale.flatten().repeat_interleave(-(-shape.numel() // scale.numel()))
        return groups[: shape.numel()].view(shape)


def _parameters(dtype: torch.dtype, kind: str, draws: Tensor) -> Tensor:
    if not dtype.is_floating_point:
        return torch.ones_like(draws) if kind == "ties" else draws.round()
    return torch.full_like(draws, 0.25) if kind == "ties" else draws + 0.05


def _data(dtype: torch.dtype, kind: str, draws: Tensor) -> Tensor:
    if kind == "ties":
        return (draws * 128 - 64).round() / 8
    values = (draws * 2 - 1) ** 5 * 300
    info = torch.finfo(dtype)
    planted = {
        "random": [],
        "extremes": [0.0, -0.0, info.tiny, -info.tiny / 4, 448.0, -464.0, info.max, info.min],
        "nan": [math.nan, math.inf, -math.inf],
    }
    for start, value in enumerate(planted[kind]):
        values[start::331] = value
    return values
