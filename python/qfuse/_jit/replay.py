"""A recorded call, as a function of its tensors."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor
from torch._C._dynamo.eval_frame import set_eval_frame

from qfuse._jit.gradient import Interrupted
from qfuse._jit.passes import Passes
from qfuse._jit.recorder import Mismatch
from qfuse._jit.results import Template
from qfuse._jit.state import Place
from qfuse._report import SourceLine


@dataclass
class Replay:
    passes: Passes
    # The position of each of the program's inputs among the tensors, and of those that it writes.
    operands: list[int]
    written: list[int]
    # These take the tensors followed by the program's results.
    result: Template
    writes: list[tuple[Place, Template]]
    # The position of each tensor whose `.data` is set, and of its new data.
    rebinds: list[tuple[int, int]]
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
        except Interrupted as interrupted:
            self.finish(tensors + interrupted.values)
            raise interrupted.error from None
        finally:
            set_eval_frame(callback)

    def run(self, tensors: list[Tensor]) -> list[Tensor]:
        operands = [tensors[position] for position in self.operands]
        forward, gradient = self.passes.forward, self.passes.gradient
        if gradient:
            return gradient.apply(forward, operands)
        if not self.shielded:
            return forward(operands)  # type: ignore[no-any-return]
        with torch.no_grad(), torch._C._DisableAutocast():
            return forward(operands)  # type: ignore[no-any-return]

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
