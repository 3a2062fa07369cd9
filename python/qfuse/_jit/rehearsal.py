"""Records a function for its ops alone, on operands whose values mean nothing."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import fx

from qfuse._graph.recorder import Recorder, shape
from qfuse._graph.tape import Tape


class _Rehearsal(Recorder):
    def run(self, op: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
        if op.overloadpacket is not torch.ops.aten._assert_async:
            return super().run(op, args, kwargs)
        self.ops += 1
        self.tape.emit(op, self.tape.nodes_for(args))
        return None

    def expect(self, node: fx.Node, value: Any) -> None:
        if node.target is not shape:
            raise ValueError("Python reads a tensor's value")


def rehearse(fn: Callable[..., Any], operands: Sequence[Any]) -> Tape:
    """The placeholders are the operands, then any tensors from outside. Raises `ValueError`."""
    recorder = _Rehearsal(lambda _: True)
    tape = recorder.tape
    for position, operand in enumerate(operands):
        if isinstance(operand, torch.Tensor):
            tape.input(operand)
        else:
            tape.graph.placeholder(f"number{position}")
    with recorder.recording():
        results = fn(*operands)
    if recorder.obstacle is not None:
        raise ValueError(recorder.obstacle.reason)
    tape.graph.output(tape.nodes_for(results))
    return tape
