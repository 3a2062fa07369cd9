"""Names the cause of a difference, by taking a suspected shortcut and getting the same bits."""

import itertools
import operator
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor, fx
from torch.fx.node import map_aggregate, map_arg

from qfuse._graph.nodes import op_name, source_line, tensors_of, viewed
from qfuse._graph.typed import Values
from qfuse._tools.verify.cut import Cut, computes
from qfuse._tools.verify.elements import most_steps
from qfuse._torch.compare import differs

_NARROW = (torch.bfloat16, torch.float16)
_SUMS = frozenset(
    "sum nansum mean var std var_mean std_mean linalg_vector_norm norm cumsum prod dot mv mm bmm "
    "addmm baddbmm convolution _softmax _log_softmax logsumexp native_layer_norm "
    "native_group_norm native_batch_norm _fused_rms_norm avg_pool2d".split()
)
_LIBRARY = frozenset(
    "sqrt rsqrt exp exp2 expm1 log log2 log10 log1p pow sin cos tan tanh erf sigmoid silu gelu "
    "softplus mish".split()
)


def _short(node: fx.Node) -> str:
    return op_name(node).removeprefix("aten.")


def _at(node: fx.Node) -> str:
    line = source_line(node)
    return _short(node) + (f" (line {line.line})" if line else "")


def _is_narrow(node: fx.Node) -> bool:
    return any(tensor.dtype in _NARROW for tensor in tensors_of(node))


def _widened(arg: Any) -> Any:
    if isinstance(arg, torch.dtype):
        return torch.float32 if arg in _NARROW else arg
    return arg.float() if isinstance(arg, Tensor) and arg.dtype in _NARROW else arg


@dataclass
class _Shortcuts:
    """A way to run a graph that differs from eager's."""

    # These are computed in f32, from constants in f32, and aren't rounded.
    unrounded: list[fx.Node] = field(default_factory=list)
    division: str | None = None
    fma: bool = False

    def __call__(self, node: fx.Node, values: Values) -> None:
        op, name = node.target, _short(node)
        assert callable(op)
        args, kwargs = map_arg((node.args, node.kwargs), values.__getitem__)
        is_changed = any(
            values[n].dtype != tensors_of(n)[0].dtype
            for n in node.all_input_nodes
            if isinstance(values[n], Tensor)
        )
        is_special = (name == "div" and self.division) or (name in ("add", "sub") and self.fma)
        if (
            viewed(node)
            or op is operator.getitem
            or not (is_changed or is_special or node in self.unrounded)
        ):
            values[node] = op(*args, **kwargs)
            return
        args, kwargs = map_aggregate((args, kwargs), _widened)
        result = op(*args, **kwargs)
        if isinstance(result, Tensor) and result.is_floating_point():
            if name == "div" and self.division and not kwargs:
                result = self._divide(*args).to(result.dtype)
            elif name in ("add", "sub") and self.fma:
                result = self._fused(node, values).to(result.dtype)
            result = result if node in self.unrounded else result.to(tensors_of(node)[0].dtype)
        values[node] = result

    def _divide(self, a: Any, b: Any) -> Tensor:
        if self.division == "true":
            return a / torch.as_tensor(b).to(a.device, a.dtype).reshape([1] * a.dim())  # type: ignore[no-any-return]
        return a * (1 / b)  # type: ignore[no-any-return]

    def _fused(self, node: fx.Node, values: Values) -> Tensor:
        """An f64 holds the product of two f32 exactly."""

        def exact(arg: Any) -> Any:
            return (
                values[arg].double()
                if isinstance(arg, fx.Node)
                else torch.tensor(arg).float().item()
            )

        terms = [*map(exact, node.args)]
        for position, arg in enumerate(node.args):
            if isinstance(arg, fx.Node) and _short(arg) == "mul":
                terms[position] = exact(arg.args[0]) * exact(arg.args[1])
                break
        return node.target(*terms, **node.kwargs)  # type: ignore[no-any-return, operator]

    def __str__(self) -> str:
        parts = []
        if self.unrounded:
            *earlier, last = self.unrounded
            ops = [node for node in self.unrounded if node.next.op != "output"]
            dtype = str(tensors_of((earlier or [last])[0])[0].dtype).removeprefix("torch.")
            what = f"the result of {' and '.join(map(_at, ops))}" if ops else "the op's constant"
            parts.append(
                f"a dropped 16-bit rounding: eager rounds {what} to {dtype}, "
                "and the back end keeps it in float32"
            )
        if self.division == "reciprocal":
            parts.append("division by reciprocal: the back end computes x * (1 / c) for x / c")
        if self.division == "true":
            parts.append(
                "division by reciprocal: eager computes x * (1 / c), and the back end divides"
            )
        if self.fma:
            parts.append("an FMA: the back end fuses a multiply and an add, which rounds once")
        return "; and ".join(parts)


def _candidates(cut: Cut) -> list[_Shortcuts]:
    """The simplest first."""
    names = {_short(node) for node in cut.calls}
    narrow = [node for node in cut.calls if computes(node) and _is_narrow(node)]
    roundings = [[], *([node] for node in narrow[:8]), *([narrow] * (len(narrow) > 1))]
    divisions = [None, *(["reciprocal", "true"] * ("div" in names))]
    fmas = [False, *[True] * ("mul" in names and bool({"add", "sub"} & names))]
    found = [_Shortcuts(*choice) for choice in itertools.product(roundings, divisions, fmas)][1:]
    return sorted(found, key=lambda s: bool(s.unrounded) + bool(s.division) + s.fma)


def explain(cut: Cut, actual: Tensor, mask: Tensor) -> str | None:
    """`mask` is where the back end's result differs from eager's."""
    misses: list[tuple[int, int, str]] = []
    for shortcuts in _candidates(cut):
        try:
            emulated = cut.eager(shortcuts).to(actual.dtype)
        except (RuntimeError, TypeError, ZeroDivisionError):
            continue
        # A value that isn't rounded has more bytes, which a view can bring out.
        if emulated.shape == actual.shape:
            misses.append((int(differs(emulated, actual).sum()), len(misses), str(shortcuts)))
    # A few elements may have a further cause.
    if misses and min(misses)[0] * 10 < int(mask.sum()):
        return min(misses)[2]
    return _by_symptom(cut, actual, mask)


def _by_symptom(cut: Cut, actual: Tensor, mask: Tensor) -> str | None:
    expected = cut.eager()
    is_integer = not (expected.is_floating_point() or expected.dtype == torch.bool)
    if cut.ops[-1:] == ["aten._to_copy"] and is_integer:
        source = cut.values()[cut.calls[-1].all_input_nodes[0]].double()
        ends = torch.iinfo(expected.dtype)
        if source.shape == mask.shape and ((source < ends.min) | (source > ends.max))[mask].all():
            return "a cast that overflows: eager wraps the value, and the back end doesn't"
    if not expected.is_floating_point() or expected.dtype == torch.float4_e2m1fn_x2:
        return None
    a, e, info = actual.double()[mask], expected.double()[mask], torch.finfo(expected.dtype)
    if (a == e).all():
        return "the sign of a zero: the values are equal, but the back end doesn't keep -0"
    if (a.isnan() != e.isnan()).all():
        return "NaN handling: one side has NaN where the other has a number"
    if ((a == 0) & (e.abs() < info.tiny)).all():
        return "the back end flushes subnormal numbers to zero"
    name = cut.ops[-1].removeprefix("aten.") if cut.ops else ""
    size = expected.double().nan_to_num(0, 0, 0).abs().max()
    if name in _SUMS and ((a - e).abs() <= 256 * info.eps * size).all():
        return (
            f"summation order: {name} adds in an order of its own, and the gaps are rounding-sized"
        )
    if len(cut.ops) == 1 and 0 < most_steps(actual, expected, mask) <= 16:
        if name in _LIBRARY:
            return f"another implementation of {name}, whose last bits differ"
        if name in ("div", "reciprocal"):
            return "approximate division, by a reciprocal that isn't correctly rounded"
    return None
