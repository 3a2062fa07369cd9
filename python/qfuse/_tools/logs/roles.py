"""Works out what each input is for, from the ops that it reaches, and so the values it may hold."""

import math
import re
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor
from torch.utils.weak import WeakTensorKeyDictionary

from qfuse._tools.logs.inputs import TensorSpec
from qfuse._torch.ops import named_arguments, schema_of
from qfuse._torch.trees import tensors_in

# Beside the views, these hand on the values of their first argument.
_CARRIERS = frozenset(
    (
        "_to_copy clone _unsafe_view repeat repeat_interleave index index_select gather cat "
        "stack constant_pad_nd"
    ).split()
)
_ROUNDINGS = frozenset(["round", "floor", "ceil", "trunc"])
_NEED_POSITIVE = frozenset(("reciprocal sqrt rsqrt log log2 log10 log1p").split())
_ON_BITS = re.compile(r"bitwise_.*|__i?[lr]shift__|__(and|or|xor)__")
_SCALE = re.compile(r"scale|running_var|rstd|exp_avg_sq", re.IGNORECASE)
_ZERO_POINT = re.compile(r"zero|(^|_)zp(_|$)", re.IGNORECASE)
_POSITIVE = (0.05, 1.05)


@dataclass(eq=False)
class _Use:
    spec: TensorSpec
    positive: bool = False
    bits: bool = False
    # It holds whole numbers, within each of these.
    ranges: list[tuple[int, int]] = field(default_factory=list)

    def bounds(self) -> tuple[float, float] | None:
        dtype, name = self.spec.dtype, self.spec.name
        if dtype == torch.bool:
            return 0, 1
        if dtype == torch.float4_e2m1fn_x2:
            return 0, 255
        is_float = dtype.is_floating_point or dtype.is_complex
        whole = (-(2**24), 2**24) if is_float else (torch.iinfo(dtype).min, torch.iinfo(dtype).max)
        if self.ranges:
            lows, highs = zip(whole, *self.ranges, strict=True)
            return max(lows), max(*lows, min(highs))
        if _ZERO_POINT.search(name):
            return 0, 7
        if is_float:
            unsigned = dtype == torch.float8_e8m0fnu or not self.spec.shape
            return _POSITIVE if self.positive or unsigned or _SCALE.search(name) else None
        if self.positive:
            return 1, 8
        return (whole[0], min(whole[1], 2**62)) if self.bits or dtype.itemsize == 1 else (0, 7)


def usual_bounds(spec: TensorSpec) -> tuple[float, float] | None:
    """For a tensor whose use isn't known."""
    return _Use(spec).bounds()


@dataclass(frozen=True)
class _Origin:
    """The inputs whose values a tensor holds, is the sum of, or is computed from."""

    holds: frozenset[_Use] = frozenset()
    summed: frozenset[_Use] = frozenset()
    integers: frozenset[_Use] = frozenset()


class Roles:
    def __init__(self) -> None:
        self.uses: list[_Use] = []
        self.origins = WeakTensorKeyDictionary()

    def watch(self, tensor: Tensor, spec: TensorSpec) -> None:
        self.uses.append(_Use(spec))
        use = frozenset(self.uses[-1:])
        self.origins[tensor] = _Origin(use, integers=frozenset() if _is_float(tensor) else use)

    def settle(self) -> None:
        """Gives each input's description its bounds."""
        for use in self.uses:
            use.spec.bounds = use.bounds()

    def _of(self, value: Any) -> _Origin:
        found = [self.origins.get(x) for x in tensors_in(value)]
        parts = [vars(origin).values() for origin in found if origin is not None]
        return _Origin(*(frozenset().union(*sets) for sets in zip(*parts, strict=True)))

    def see(self, op: Any, args: Sequence[Any], kwargs: dict[str, Any], result: Any) -> None:
        name = op.overloadpacket.__name__
        name = name if name.endswith("__") else name.removesuffix("_")
        named = named_arguments(op, args, kwargs)
        self._note_indices(name, named)
        self._note_parameters(name, named, result)
        first, every = self._of(args[:1]), self._of(args)
        reinterprets = name == "view" and "dtype" in named
        for tensor in tensors_in(result):
            integers = frozenset() if _is_float(tensor) else every.integers
            if (op.is_view and not reinterprets) or name in _CARRIERS:
                self.origins[tensor] = first
            elif name == "add":
                small = (self._of(x).holds for x in args[:2] if _is_broadcast(x, tensor))
                summed = every.summed.union(*small)
                self.origins[tensor] = _Origin(summed=summed, integers=integers)
            elif name in _ROUNDINGS or name.startswith("clamp"):
                self.origins[tensor] = _Origin(summed=first.summed, integers=integers)
            elif not schema_of(op).is_mutable:
                self.origins[tensor] = _Origin(integers=integers)

    def _note_indices(self, name: str, named: dict[str, Any]) -> None:
        for index, size in _indices(name, named):
            if _is_float(index):
                # Not every release checks this on tensors without memory.
                raise TypeError("indices must be integers")
            origin = self._of(index)
            for use in origin.integers | origin.holds:
                # Through arithmetic, only 0 is likely to stay in range.
                use.ranges.append((0, size - 1 if use in origin.holds else 0))

    def _note_parameters(self, name: str, named: dict[str, Any], result: Any) -> None:
        for key, arg in named.items():
            divides = key == "other" and name in ("div", "floor_divide", "remainder", "fmod")
            scales = name == "mul" and _is_float(arg) and _is_broadcast(arg, result)
            rooted = key == "self" and (name in _NEED_POSITIVE or _is_root(named))
            if divides or scales or rooted or _SCALE.search(key):
                for use in self._of(arg).holds:
                    use.positive = True
            if _ON_BITS.fullmatch(name):
                for use in self._of(arg).holds:
                    use.bits = True
                    use.ranges += [(0, 7)] if key == "other" and "shift" in name else []
            if _ZERO_POINT.search(key) and "quant_min" in named:
                _limit(self._of(arg).holds, named["quant_min"], named.get("quant_max"))
        if name.startswith("clamp"):
            _limit(self._of(named["self"]).summed, named.get("min"), named.get("max"))
        if name == "view" and named.get("dtype") == torch.float8_e8m0fnu:
            _limit(self._of(named["self"]).holds, 120, 130)


def _is_float(value: Any) -> bool:
    return isinstance(value, Tensor) and (value.is_floating_point() or value.is_complex())


def _is_root(named: dict[str, Any]) -> bool:
    exponent = named.get("exponent", 1)
    return not isinstance(exponent, int | float) or exponent % 1 != 0


def _is_broadcast(operand: Any, result: Any) -> bool:
    are_tensors = isinstance(operand, Tensor) and isinstance(result, Tensor)
    return are_tensors and operand.numel() < result.numel()


def _limit(uses: frozenset[_Use], low: Any, high: Any) -> None:
    """A clamp to fractions, or to a single side of zero, isn't a range of codes."""
    bounds = [-math.inf if low is None else low, math.inf if high is None else high]
    if all(isinstance(b, int | float) and (math.isinf(b) or b % 1 == 0) for b in bounds):
        for use in uses:
            use.ranges.append((int(max(bounds[0], -128)), int(min(bounds[1], 255))))


def _indices(name: str, named: dict[str, Any]) -> list[tuple[Any, int]]:
    """The arguments that are indices, each with the size of what it indexes."""
    this = named.get("self", named.get("input"))
    if "embedding" in name:
        rows = named["weight"].shape[0] if "weight" in named else named.get("num_weights", 1)
        return [(named.get("indices"), rows), (named.get("offsets"), 1)]
    if name.startswith("nll_loss") and isinstance(this, Tensor):
        return [(named.get("target"), this.shape[min(1, this.dim() - 1)])]
    if not isinstance(this, Tensor) or this.dim() == 0:
        return []
    if isinstance(named.get("indices"), list | tuple):
        return [*zip(named["indices"], this.shape, strict=False)]
    if isinstance(named.get("index"), Tensor):
        return [(named["index"], this.shape[named["dim"]] if "dim" in named else this.numel())]
    return [(named["indices"], 1)] if "indices" in named else []
