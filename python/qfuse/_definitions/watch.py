"""Sees the ops that a function runs on real tensors, in this thread alone."""

import contextlib
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from qfuse._graph.registry import Function
from qfuse._torch.modes import TorchDispatchMode
from qfuse._torch.ops import (
    OpOverload,
    device_kernel,
    has_kernel_for,
    is_dispatched,
    named_arguments,
)
from qfuse._torch.trees import tensors_in, tree_map_only


class WithoutDraws(TorchDispatchMode):
    """Raises in place of each random draw, also inside a library's op.

    A draw can't be undone afterwards: other threads share the generator, and would draw repeats.
    """

    supports_higher_order_operators = True
    # The function may catch the error.
    has_stopped = False

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        """Otherwise the first op would import Dynamo, in order to turn it off."""
        return False

    def __torch_dispatch__(
        self, op: Any, _types: Any, args: Sequence[Any] = (), kwargs: Any = None
    ) -> Any:
        kwargs = kwargs or {}
        if not isinstance(op, OpOverload):
            return op(*args, **kwargs)
        # A composite such as `dropout` has the tag whether or not this call draws.
        is_own = op.namespace in ("aten", "prim")
        is_composite = is_own and _is_composite(op)
        if torch.Tag.nondeterministic_seeded in op.tags and not is_composite:
            self.has_stopped = True
            raise RuntimeError(f"{op} draws random numbers")
        if (is_composite or not is_own) and (kernel := _kernel(op, (args, kwargs))):
            with self:
                return kernel(*args, **kwargs)
        return op(*args, **kwargs)


def _is_composite(op: Any) -> bool:
    return is_dispatched(op.name()) and has_kernel_for(op.name(), "CompositeImplicitAutograd")


def _kernel(op: Any, call: Any) -> Function | None:
    tensors = tensors_in(call)
    if any(x.layout != torch.strided or x.is_quantized or x.is_nested for x in tensors):
        return None
    return device_kernel(op, next((x.device.type for x in tensors if not x.is_cpu), "cpu"))


def draws(fn: Function, call: tuple[Any, Any]) -> bool:
    """Whether the call would draw. Its result isn't kept, since a mode may change an op's bits."""
    args, kwargs = call
    mode = WithoutDraws()
    with contextlib.suppress(Exception), mode:
        fn(*args, **kwargs)
    return mode.has_stopped


def without_draws(fn: Function) -> Function:
    def run(*args: Any, **kwargs: Any) -> Any:
        with WithoutDraws():
            return fn(*args, **kwargs)

    return run


class Steps(WithoutDraws):
    """Spells out each op, apart from the first size of each result, which goes in `rows`."""

    def __init__(self) -> None:
        super().__init__()
        self.texts: list[str] = []
        self.rows: list[int] = []
        # Each tensor's number, by its `id`. A new tensor takes over that of one which has died.
        self._numbers: dict[int, int] = {}

    def __torch_dispatch__(
        self, op: Any, _types: Any, args: Sequence[Any] = (), kwargs: Any = None
    ) -> Any:
        given = named_arguments(op, args, kwargs or {})
        # The result's shape stands for this.
        given.pop("size", None)
        is_literal = op is torch.ops.aten.lift_fresh.default
        self.reads(op, args[0].tolist() if is_literal else given)
        result = super().__torch_dispatch__(op, _types, args, kwargs)
        self.makes(result)
        return result

    def reads(self, op: Any, values: Any) -> None:
        numbered = tree_map_only(Tensor, lambda x: f"%{self._numbers.get(id(x))}", values)
        self.texts.append(f"{op} {numbered!r}")

    def makes(self, values: Any) -> None:
        for x in tensors_in(values):
            self._numbers[id(x)] = len(self.texts)
            self.texts.append(f"{x.dtype} {x.shape[1:]}")
            self.rows.append(x.shape[0] if x.ndim else -1)


def steps_of(fn: Function, call: tuple[Any, Any]) -> Steps:
    (args, kwargs), steps = call, Steps()
    steps.makes(call)
    with steps:
        results = fn(*args, **kwargs)
    steps.reads("return", results)
    return steps
