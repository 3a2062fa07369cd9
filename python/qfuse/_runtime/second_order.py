"""Makes a second derivative raise where a compiled backward pass would pass for a constant."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor


def refuse_through(
    node: Any, inputs: Sequence[Tensor], message: str, on_graph: Callable[[], None] | None = None
) -> None:
    """`node` is autograd's for a call on these inputs. `on_graph` hears of a `create_graph`.

    What its gradients then get in place of a graph leads to all the inputs. Otherwise
    `autograd.grad` would skip it, as being on no path to them.
    """
    anchor = _Anchor.apply(*inputs)

    def hook(grads: Sequence[Tensor | None], tangents: Sequence[Tensor | None]) -> Any:
        if not torch.is_grad_enabled():
            return None
        if on_graph:
            on_graph()
        return tuple(
            grad if grad is None else _Refusal.apply(message, grad.detach(), anchor, *tangents)
            for grad in grads
        )

    node.register_hook(hook)


class _Anchor(torch.autograd.Function):
    @staticmethod
    def forward(_ctx: Any, *_inputs: Tensor) -> Tensor:
        return torch.empty(0, dtype=torch.float32, device="cpu")


class _Refusal(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, message: str, grad: Tensor, *_sources: Tensor | None) -> Tensor:
        ctx.message = message
        return grad.detach()

    @staticmethod
    def backward(ctx: Any, *_grads: Tensor) -> None:
        raise RuntimeError(ctx.message)
