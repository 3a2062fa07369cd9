"""A recorded call, as a function of its tensors."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor
from torch._C._dynamo.eval_frame import set_eval_frame
from torch.autograd.function import once_differentiable

from qfuse._jit.recorder import Mismatch
from qfuse._jit.results import Template
from qfuse._jit.state import Place
from qfuse._nodes import Traced
from qfuse._program import Program
from qfuse._report import SourceLine


@dataclass
class Gradient:
    """After the results, the forward program gives what the backward takes before its tangents."""

    backward: Program
    results: int
    # The results that have a gradient, each with the layout that its tangent was recorded in.
    tangents: dict[int, Traced]


@dataclass
class Replay:
    forward: Program
    # The position of each of the program's inputs among the tensors, and of those that it writes.
    operands: list[int]
    written: list[int]
    # These take the tensors followed by the program's results.
    result: Template
    writes: list[tuple[Place, Template]]
    # The position of each tensor whose `.data` is set, and of its new data.
    rebinds: list[tuple[int, int]]
    gradient: Gradient | None
    # Whether autograd or autocast would otherwise act on ops that have been through them already.
    shielded: bool
    # Where the last replay found that a value had changed.
    mismatch: SourceLine | None = field(default=None, init=False)

    def __call__(self, tensors: list[Tensor]) -> Any:
        """Gives `NotImplemented`, with nothing changed, if the recording doesn't hold for these."""
        if self.written and self.overlaps(tensors):
            return NotImplemented
        # Around a graph break, Dynamo would go on to compile this code.
        callback = set_eval_frame(None)
        try:
            return self.finish(tensors + self.run(tensors))
        except Mismatch as mismatch:
            self.mismatch = mismatch.line
            return NotImplemented
        finally:
            set_eval_frame(callback)

    def run(self, tensors: list[Tensor]) -> list[Tensor]:
        operands = [tensors[position] for position in self.operands]
        if self.gradient:
            return [*_Differentiable.apply(self, *operands)]
        if not self.shielded:
            return self.forward(operands)  # type: ignore[no-any-return]
        with torch.no_grad(), torch._C._DisableAutocast():
            return self.forward(operands)  # type: ignore[no-any-return]

    def finish(self, values: list[Tensor]) -> Any:
        for position, new in self.rebinds:
            values[position].data = values[new]
        for place, value in self.writes:
            place.write(value(values))
        return self.result(values)

    def overlaps(self, tensors: Sequence[Tensor]) -> bool:
        """Whether a tensor that is written shares its storage with another that is used."""
        storage = {n: tensors[n].untyped_storage()._cdata for n in self.operands}
        return any([*storage.values()].count(storage[n]) > 1 for n in self.written)


class _Differentiable(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, replay: Replay, *operands: Tensor) -> tuple[Tensor, ...]:
        gradient = ctx.gradient = replay.gradient
        assert gradient is not None
        with torch._C._DisableAutocast():
            values = replay.forward([*operands])
        ctx.save_for_backward(*values[gradient.results :])
        # Autograd forbids writing to a view that a function like this one returns.
        results = [_unviewed(result, operands) for result in values[: gradient.results]]
        ctx.mark_non_differentiable(
            *(r for n, r in enumerate(results) if n not in gradient.tangents)
        )
        ctx.set_materialize_grads(False)
        return tuple(results)

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, *given: Tensor | None) -> tuple[Tensor | None, ...]:
        tangents = [_laid_out(given[n], like) for n, like in ctx.gradient.tangents.items()]
        with torch._C._DisableAutocast():
            return None, *ctx.gradient.backward([*ctx.saved_tensors, *tangents])


def _unviewed(result: Tensor, operands: Sequence[Tensor]) -> Tensor:
    if result._base is None:
        return result
    is_of_operand = any(result._base is x or result._base is x._base for x in operands)
    return result if is_of_operand else result.detach()


def _laid_out(tangent: Tensor | None, like: Traced) -> Tensor:
    """The recorded views hold only for the strides that they were recorded with."""
    if tangent is not None and [*tangent.stride()] == like.strides:
        return tangent
    made = torch.empty_strided(like.shape, like.strides or [], dtype=like.dtype, device=like.device)
    return made.zero_() if tangent is None else made.copy_(tangent)
