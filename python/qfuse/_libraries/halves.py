"""An `autograd.Function` whose forward and backward passes each go through `jit` by themselves.

`jit` records a backward pass ahead of time, and so can't follow one that asks for its gradient's
layout, as float8 products do. Here it is recorded when it runs.
"""

import functools
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor


class Context:
    """It stands for `ctx`, in a function that only saves tensors and sets attributes."""

    saved_tensors: tuple[Tensor, ...] = ()

    def save_for_backward(self, *tensors: Tensor) -> None:
        self.saved_tensors = tensors


def _forward(function: Any, *args: Any) -> Any:
    context = Context()
    return function.forward(context, *args), context


def by_halves(function: Any, jit: Callable[[Callable[..., Any]], Callable[..., Any]]) -> Any:
    function = vars(function).get("unsplit", function)
    if not all(map(_is_covered, (function.forward, function.backward))):
        raise TypeError(f"{function.__name__} uses more of its `ctx` than qfuse stands in for")
    first, second = jit(functools.partial(_forward, function)), jit(function.backward)

    def forward(ctx: Any, *args: Any) -> Any:
        result, context = first(*args)
        ctx.save_for_backward(*vars(context).pop("saved_tensors", ()))
        ctx.attributes = vars(context)
        return result

    def backward(ctx: Any, *grads: Tensor) -> Any:
        context = Context()
        vars(context).update(ctx.attributes, saved_tensors=ctx.saved_tensors)
        # A second derivative is left to eager.
        return (function.backward if torch.is_grad_enabled() else second)(context, *grads)

    methods = {"forward": staticmethod(forward), "backward": staticmethod(backward)}
    return type(function.__name__, (torch.autograd.Function,), {**methods, "unsplit": function})


def _is_covered(half: Callable[..., Any]) -> bool:
    others = {*dir(torch.autograd.function.BackwardCFunction)} - {*dir(Context), "apply", "name"}
    return others.isdisjoint(half.__code__.co_names)
