"""How an op that writes to its arguments, or a write through a view, is said without writing."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from qfuse._graph.nodes import Traced
from qfuse._torch.ops import named_arguments, overloads_of, schema_of, written_parameters
from qfuse._torch.tensors import version_of
from qfuse._torch.trees import tensors_in, tree_leaves, tree_map_only

aten = torch.ops.aten

# These update their statistics, though their schemas don't say so.
_BATCH_NORMS = ("aten.native_batch_norm", "aten.cudnn_batch_norm", "aten.miopen_batch_norm")
_RENAMED = {
    "normal_": "normal_functional",
    "__iand__": "bitwise_and",
    "__ior__": "bitwise_or",
    "__ixor__": "bitwise_xor",
    "__ilshift__": "__lshift__",
    "__irshift__": "__rshift__",
}
# These give an element the same bits in whichever of eager's loops it falls.
_SAME_IN_EVERY_LOOP = frozenset(
    "add sub mul div neg abs sign round floor ceil trunc reciprocal clamp clamp_min clamp_max "
    "minimum maximum where copysign nan_to_num eq ne lt le gt ge".split()
)


def write(target: Tensor, value: Tensor, versions: int) -> Tensor:
    """Puts an input's last value in its memory, and counts as many writes as eager would have."""
    target.data.copy_(value)
    torch.autograd.graph.increment_version([target] * versions)
    if versions and target.is_inference():
        require_inference_mode()
    return target


write.__name__ = "qfuse.write"


def require_inference_mode() -> None:
    """Eager, too, refuses a write to an inference tensor only when it has made it."""
    if not torch.is_inference_mode_enabled():
        raise RuntimeError(
            "Inplace update to inference tensor outside InferenceMode is not allowed."
        )


def run_counted(op: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
    """Runs an op beneath a dispatch mode, where one on lists may not count its writes."""
    if not (op.__name__.startswith("_foreach_") and written_by(op) == ("self",)):
        return op(*args, **kwargs)
    before = [(x, version_of(x)) for x in args[0] if not x.is_inference()]
    result = op(*args, **kwargs)
    torch.autograd.graph.increment_version([x for x, old in before if version_of(x) == old])
    return result


@functools.cache
def written_by(op: Any) -> tuple[str, ...]:
    """The names of the parameters that an op writes to."""
    if str(op.overloadpacket) in _BATCH_NORMS:
        return "running_mean", "running_var"
    return written_parameters(op)


def _signature(op: Any) -> list[tuple[str, str, bool]]:
    return [(p.name, str(p.type), p.kwarg_only) for p in schema_of(op).arguments if not p.is_out]


def _overload_like(op: Any, name: str) -> Any:
    packet = getattr(aten, name, None) if op.namespace == "aten" else None
    alike = (other for other in overloads_of(packet) if _signature(other) == _signature(op))
    return next((other for other in alike if not schema_of(other).is_mutable), None)


@functools.cache
def in_place_twin(op: Any) -> Any:
    """The op that returns what this one puts in its one written argument, if there is one."""
    if len(written_by(op)) != 1 or len(schema_of(op).returns) != 1:
        return None
    name = op.overloadpacket.__name__
    if op is aten.zero_.default:
        return aten.zeros_like.default
    # The dtype of `out` decides the arithmetic of reductions and factories.
    if written_by(op) == ("out",) and torch.Tag.pointwise not in op.tags:
        return None
    return _overload_like(op, _RENAMED.get(name, name.removesuffix("_")))


def out_changes_bits(op: Any, given: Sequence[Any], out: Tensor) -> bool:
    """Whether the layout of `out` may move elements between a CPU's vector and scalar loops, or
    change the order in which they are drawn."""
    if torch.Tag.nondeterministic_seeded in op.tags:
        return not out.is_contiguous()
    if written_by(op) != ("out",) or op.overloadpacket.__name__ in _SAME_IN_EVERY_LOOP:
        return False
    tensors = [x for x in (out, *tensors_in(given)) if x.ndim]
    layouts = {(x.shape, x.stride()) for x in tensors}
    is_plain = len(layouts) == 1 or all(x.is_contiguous() for x in tensors)
    return out.is_cpu and out.is_floating_point() and not is_plain


def _copy(x: Tensor) -> Tensor:
    """It keeps any gaps, on which an op's loops and orders depend."""
    is_plain = x.layout != torch.strided or 0 in x.stride()
    return x.clone() if is_plain else x.new_empty_strided(x.shape, x.stride()).copy_(x)


@functools.cache
def returning_writes(op: Any) -> Callable[..., Any]:
    """A function with the op's parameters. It gives the op's results, then what it would write."""
    if twin := _overload_like(op, op.overloadpacket.__name__ + "_functional"):
        return twin  # type: ignore[no-any-return]

    def on_copies(*args: Any, **kwargs: Any) -> list[Any]:
        named = named_arguments(op, args, kwargs)
        copies = {key: tree_map_only(Tensor, _copy, named.get(key)) for key in written_by(op)}
        result = op(**named | copies)
        return [*results_of(op, result), *(x for x in tree_leaves(copies) if x is not None)]

    # Under the op's own name, it would be lowered as the overload that has no `out`.
    has_out = any(parameter.is_out for parameter in schema_of(op).arguments)
    on_copies.__name__ = str(op.overloadpacket) + ".out" * has_out
    on_copies.tags = {*op.tags} & {torch.Tag.nondeterministic_seeded}  # type: ignore[attr-defined]
    return on_copies


def results_of(op: Any, result: Any) -> list[Any]:
    if not schema_of(op).returns:
        return []
    return [*result] if isinstance(result, tuple | list) else [result]


_RESHAPES = frozenset("view _unsafe_view squeeze unsqueeze alias detach".split())


def inverse(
    op: Any, args: tuple[Any, ...], like: Traced, is_first: bool, whole: Any, part: Any
) -> Any:
    """The call that gives `whole` once its view `op(whole, *args)` holds `part`, or `None`.

    `like` describes `whole`, and `is_first` says that it is no view itself.
    """
    shape, dtype = like.shape, like.dtype
    name = op.overloadpacket.__name__
    if op is aten.view.dtype:
        return op, (part, dtype)
    if name in _RESHAPES:
        return aten.view.default, (part, shape)
    if name in ("t", "transpose"):
        return op, (part, *args)
    if name == "permute":
        order = [dim % len(shape) for dim in args[0]]
        return op, (part, [order.index(dim) for dim in range(len(shape))])
    if name in ("slice", "select", "diagonal") or (name == "as_strided" and is_first):
        return getattr(aten, f"{name}_scatter").default, (whole, part, *args)
    return None
