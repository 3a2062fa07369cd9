"""What an op requires of its operands' shapes and dtypes, as far as its parameters tell.

A rule gives each operand a form, such as `(batch, channels, height, width)`. The sizes in it are
taken from the operands that are known best, and the rest must follow. Rules go by the names of
parameters, so one serves an op under all its spellings, its backward op and its relatives.
"""

import inspect
import math
import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from qfuse._torch.ops import named_arguments, overloads_of

Shape = tuple[int, ...]
# The name of the form of the op's result.
RESULT = "return"
_USUAL_SIDE = {1: 1024, 2: 64, 3: 16}


@dataclass(frozen=True)
class _Size:
    """`times` a size that operands share, which is `usual` if none of them has it."""

    name: str
    usual: int
    times: int = 1


_Form = Sequence[_Size | int]
_Forms = dict[str, _Form]


@dataclass
class Call:
    name: str
    # The values, by the names of their parameters.
    args: dict[str, Any]
    logged_shape: Shape | None

    @property
    def first(self) -> str:
        return next((name for name in ("input", "self", "x") if name in self.args), "")

    def rank(self, least: int) -> int:
        """That of the first operand."""
        return max(getattr(self.args.get(self.first), "ndim", 0), least)

    def spatial(self) -> int | None:
        """The dimensions that it slides along."""
        if named := re.search(r"([123])d", self.name):
            return int(named[1])
        lists = (self.args.get(name) for name in ("stride", "padding", "dilation"))
        return max((len(each) for each in lists if isinstance(each, list | tuple)), default=None)

    def along(self, name: str, dim: int, default: int) -> int:
        value = self.args.get(name, default)
        value = value[dim % len(value)] if isinstance(value, list | tuple) and value else value
        return value if isinstance(value, int) else default


def parameters(target: Any, name: str, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
    """A call's arguments by name. `name` is its op's, which has passed the allow-list."""
    if inspect.isfunction(target):
        return dict(zip(inspect.signature(target).parameters, args, strict=False)) | kwargs
    packet = target if overloads_of(target) else getattr(torch.ops.aten, name, None)
    op = target if hasattr(target, "overloadpacket") else next(iter(overloads_of(packet)), None)
    return named_arguments(op, args, kwargs) if op else {}


def _free(rank: int, usual: int) -> list[_Size]:
    return [_Size(f"dimension {dim}", usual) for dim in range(rank)]


def _convolution(call: Call) -> _Forms | None:
    if "conv" not in call.name or "weight" not in call.args or not (rank := call.spatial()):
        return None
    groups = max(call.along("groups", 0, 1), 1)
    usual = max(16 // groups, 1)
    ins, outs = (_Size(name, usual, groups) for name in ("in", "out"))
    is_transposed = call.args.get("transposed") or "transpose" in call.name
    channels = [ins, _Size("out", usual)] if is_transposed else [outs, _Size("in", usual)]
    kernel, sides, results, batch = [], [], [], _Size("batch", 8)
    for dim in range(rank):
        padding, apart = call.along("padding", dim, 0), max(call.along("dilation", dim, 1), 1)
        taps, side = 2 * padding // apart + 1 if padding else 3, _USUAL_SIDE.get(rank, 8)
        if call.logged_shape and len(call.logged_shape) == rank + 2 and not is_transposed:
            steps = (call.logged_shape[dim + 2] - 1) * call.along("stride", dim, 1)
            side = max(steps + apart * (taps - 1) + 1 - 2 * padding, 1)
        kernel.append(_Size(f"kernel {dim}", taps))
        sides.append(_Size(f"side {dim}", side))
        reach, stride = apart * (taps - 1) + 1 - 2 * padding, max(call.along("stride", dim, 1), 1)
        after = (side - 1) * stride + reach if is_transposed else (side - reach) // stride + 1
        results.append(_Size(f"result {dim}", after + call.along("output_padding", dim, 0)))
    result = [batch, outs, *results]
    forms: _Forms = {call.first: [batch, ins, *sides], "weight": channels + kernel, "bias": [outs]}
    return forms | {"grad_output" if "backward" in call.name else RESULT: result}


def _window(call: Call) -> _Forms | None:
    """Pools, pads and resizes."""
    rank = call.spatial() if re.search(r"(pool|pad|upsample).*[123]d", call.name) else None
    if not rank or (call.rank(0) in (rank + 1, rank + 2) and "upsample" not in call.name):
        return None
    return {call.first: [_Size("batch", 8), _Size("in", 16), *_free(rank, _USUAL_SIDE[rank])]}


def _quantized(call: Call) -> _Forms | None:
    sizes: list[_Size | int] = [*_free(call.rank(2), 1024)]
    if "per_channel_group" in call.name:
        size = max(call.along("group_size", 0, 128), 1)
        each: _Form = [sizes[0], _Size("groups", 8)]
        sizes = [sizes[0], _Size("groups", 8, size)]
    elif "per_channel" in call.name and isinstance(axis := call.args.get("axis"), int):
        sizes = [*_free(call.rank(min(max(axis + 1, -axis), 8)), 64)]
        each = [sizes[axis % len(sizes)]]
    elif "per_token" in call.name:
        each = [*sizes[:-1], 1]
    elif "per_tensor" in call.name:
        return {name: [] for name in ("scale", "zero_point") if "fake" not in call.name}
    else:
        return None
    return {call.first: sizes} | dict.fromkeys(
        ("scale", "scales", "zero_point", "zero_points"), each
    )


def _normalized(call: Call) -> _Forms | None:
    if isinstance(row := call.args.get("normalized_shape"), list | tuple):
        outer = _free(call.rank(len(row) + 1) - len(row), 1024)
        return {call.first: [*outer, *row], "weight": row, "bias": row}
    if not re.search("batch_norm|instance_norm|group_norm|prelu", call.name):
        return None
    channels = call.args.get("C") or _Size("in", 16, max(call.along("num_groups", 0, 1), 1))
    sizes: list[_Size | int] = [*_free(call.rank(3 if "instance" in call.name else 2), 32)]
    each = dict.fromkeys(("weight", "bias", "running_mean", "running_var"), (channels,))
    return {call.first: [sizes[0], channels, *sizes[2:]], **each}


def _product(call: Call) -> _Forms | None:
    rows, depth, columns = _free(3, 1024)
    if call.name == "linear":
        outer = [_Size(f"outer {dim}", 1024) for dim in range(call.rank(2) - 1)]
        forms: _Forms = {"weight": [columns, depth], "bias": [columns], RESULT: [*outer, columns]}
        return {call.first: [*outer, depth]} | forms
    if call.name in ("mm", "_int_mm", "bmm"):
        batch = [_Size("batch", 8)] * (call.name == "bmm")
        left, right = [*batch, rows, depth], [*batch, depth, columns]
        return {call.first: left, "mat2": right, RESULT: [*batch, rows, columns]}
    if "scaled_dot_product" in call.name:
        heads = [_Size(name, usual) for name, usual in zip("bhte", (2, 8, 128, 64), strict=True)]
        return dict.fromkeys(("query", "key", "value"), heads) if "flash" in call.name else None
    return None


_RULES: list[Callable[[Call], _Forms | None]] = [
    _convolution,
    _window,
    _quantized,
    _normalized,
    _product,
]


def shapes(call: Call, doubt: Mapping[str, int]) -> dict[str, Shape]:
    """The shape that each operand should have. Those in least `doubt` decide the sizes."""
    forms = next(filter(None, (rule(call) for rule in _RULES)), {})
    given = {name: tuple(x.shape) for name, x in call.args.items() if isinstance(x, Tensor)}
    known = given | ({RESULT: call.logged_shape} if call.logged_shape else {})
    sizes: dict[str, int] = {}
    for name in sorted(filter(known.__contains__, forms), key=lambda name: doubt.get(name, 0)):
        if len(forms[name]) == len(known[name]):
            for size, count in zip(forms[name], known[name], strict=True):
                if isinstance(size, _Size):
                    sizes.setdefault(size.name, max(count // size.times, 1))

    def settled(form: _Form) -> Iterator[int]:
        return (n if isinstance(n, int) else sizes.get(n.name, n.usual) * n.times for n in form)

    return {name: tuple(settled(forms[name])) for name in forms if name in given}


def dtypes(call: Call) -> dict[str, torch.dtype]:
    """The dtype that each operand should have, where the op says."""
    if "quantize_per" not in call.name:
        return {}
    whole = torch.int32 if "fake" in call.name else torch.int64
    wanted = {} if "learnable" in call.name else dict.fromkeys(("zero_point", "zero_points"), whole)
    if call.name.startswith("dequantize") and isinstance(call.args.get("dtype"), torch.dtype):
        wanted[call.first] = call.args["dtype"]
    return {
        name: dtype for name, dtype in wanted.items() if isinstance(call.args.get(name), Tensor)
    }


def lists(call: Call) -> dict[str, Shape]:
    """The value of each parameter that is the result's shape."""
    shape = call.logged_shape
    if shape is None and isinstance(first := call.args.get(call.first), Tensor):
        shape = (
            (math.prod(first.shape),) if call.name in ("view", "reshape") else tuple(first.shape)
        )
    return {} if shape is None else {name: shape for name in ("size", "shape") if name in call.args}
