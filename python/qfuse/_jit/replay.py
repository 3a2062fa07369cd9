"""A recorded call, as a function of its inputs."""

import contextlib
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor

from qfuse import _native
from qfuse._base.report import SourceLine
from qfuse._graph.recorder import Mismatch
from qfuse._jit.changes import Access
from qfuse._jit.gradient import BackwardGuards, Interrupted
from qfuse._jit.passes import Passes
from qfuse._jit.results import Maker
from qfuse._runtime.overlap import overlaps
from qfuse._torch.modes import set_eval_frame, without_autocast


@dataclass
class Replay:
    """Positions are in a list of the inputs, then the program's results, then what `makers`
    make."""

    passes: Passes
    # The program's inputs, and those that it writes.
    operands: list[int]
    written: list[int]
    makers: list[Maker]
    result: int
    # Each write to Python's state: how it is made, and its holder, key and value.
    writes: list[tuple[Access, int, int, int]]
    # Each tensor whose `.data` is set, and its new data.
    rebinds: list[tuple[int, int]]
    # What keeps autograd and autocast from acting on ops that have been through them already.
    shield: Callable[[], contextlib.AbstractContextManager[Any]] | None
    backward_guards: BackwardGuards | None
    # Those that it draws from.
    generators: list[torch.Generator]
    # Whether a run that fails leaves nothing behind, once the generators are put back.
    can_retry: bool
    # Where the last replay found that a value had changed.
    mismatch: SourceLine | None = field(default=None, init=False)

    def __call__(self, inputs: list[Any]) -> Any:
        """Gives `NotImplemented`, with nothing changed, if the recording doesn't hold for these."""
        gradient = self.passes.gradient
        if (gradient and self.backward_guards.is_refused) or self.overlaps(inputs):  # type: ignore[union-attr]
            return NotImplemented
        drawn = [(generator, generator.get_state()) for generator in self.generators]
        # Around a graph break, Dynamo would go on to compile this code.
        callback = set_eval_frame(None)
        try:
            return self.finish(inputs + self.run(inputs))
        except Interrupted as interrupted:
            self.finish(inputs + interrupted.values)
            raise interrupted.error from None
        except Exception as error:
            if _native.is_late(error) or not (self.can_retry or isinstance(error, Mismatch)):
                raise
            # The function may catch the error, or write something before it comes to it.
            self.mismatch = error.line if isinstance(error, Mismatch) else None
            for generator, state in drawn:
                generator.set_state(state)
            return NotImplemented
        finally:
            set_eval_frame(callback)

    def run(self, inputs: list[Any]) -> list[Tensor]:
        operands = [inputs[position] for position in self.operands]
        forward, gradient = self.passes.forward, self.passes.gradient
        if gradient and self.backward_guards:
            return gradient.apply(forward, operands, self.backward_guards, inputs)
        if not self.shield:
            return forward(operands)  # type: ignore[no-any-return]
        with self.shield(), without_autocast():
            return forward(operands)  # type: ignore[no-any-return]

    def finish(self, values: list[Any]) -> Any:
        for position, new in self.rebinds:
            values[position].data = values[new]
        for make in self.makers:
            values.append(make(values))
        for access, holder, key, value in self.writes:
            access.write(values[holder], values[key], values[value])
        return values[self.result]

    def overlaps(self, inputs: list[Any]) -> bool:
        return bool(self.written) and overlaps(inputs, self.written, self.operands)
