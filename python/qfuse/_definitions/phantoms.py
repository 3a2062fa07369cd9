"""Records a function on tensors that have a type and no elements, so that no op really runs.

The compiler says what each op would give. PyTorch's fake tensors would take milliseconds an op for
that, and import Dynamo.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, fx

from qfuse._graph.nodes import Traced, name_of
from qfuse._graph.recorder import Recorder, shape
from qfuse._graph.typed import one_call
from qfuse._torch.modes import with_torch_function, without_torch_function
from qfuse._torch.ops import OpOverload, schema_of, written_parameters
from qfuse._torch.tensors import NO_TORCH_FUNCTION, without_elements
from qfuse._torch.trees import tree_map_only

aten = torch.ops.aten
# The most elements of a `torch.tensor(...)`, which are written out as numbers.
_LONGEST_LITERAL = 64


@dataclass(frozen=True)
class Operand:
    """A tensor as the compiler describes it, with its position among a call's sources."""

    position: int | None
    like: Traced


class Phantom(Tensor):
    # The recorder whose function it is given to, if there is one.
    recorder: "PhantomRecorder | None"

    def __new__(cls, like: Traced, recorder: "PhantomRecorder | None" = None) -> "Phantom":
        made: Phantom = without_elements(
            cls, like.shape, like.strides, dtype=like.dtype, device=like.device
        )
        made.recorder = recorder
        return made

    def __init__(self, *_: Any) -> None:
        pass

    __torch_function__ = NO_TORCH_FUNCTION

    @classmethod
    def __torch_dispatch__(cls, op: Any, *_: Any, **__: Any) -> Any:  # type: ignore[override]
        raise ValueError(f"it calls {op} where that can't be recorded")


class PhantomRecorder(Recorder):
    """It raises `ValueError` for whatever can't be part of a kernel."""

    def __init__(self, host: Any, device: torch.device) -> None:
        super().__init__(self._refuse_outsider)
        self.host, self.device, self.own_class = host, device, Phantom
        self.tape.line = lambda: None

    @staticmethod
    def _refuse_outsider(_tensor: Tensor) -> bool:
        raise ValueError("it reads a tensor that isn't one of its arguments")

    def graph_of(self, fn: Callable[..., Any], call: Any, operands: Sequence[Operand]) -> fx.Graph:
        """`call` is the arguments and the keywords. The graph has an input for each position."""
        likes = {operand.position: operand.like for operand in operands}
        phantoms = {position: Phantom(like, self) for position, like in likes.items()}
        for position in range(max(filter(None, likes), default=0) + 1):
            if position in phantoms:
                self.tape.input(phantoms[position])
            else:
                self.tape.graph.placeholder(f"number{position}")
        args, kwargs = tree_map_only(Operand, lambda operand: phantoms[operand.position], call)
        with with_torch_function(), self.recording():
            results = fn(*args, **kwargs)
        if self.obstacle is not None:
            raise ValueError(self.obstacle.reason)
        self.tape.graph.output(self.tape.nodes_for(results))
        return self.tape.graph

    def run(self, op: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
        if op is aten.lift_fresh.default:
            return self._spelled(args[0])
        if isinstance(op, OpOverload) and written_parameters(op):
            written = kwargs.get("out", args[0])
            if torch.Tag.inplace_view in op.tags or self.tape.value(written).storage.entry:
                raise ValueError(f"{name_of(op)} changes an argument or a layout")
        return super().run(op, args, kwargs)

    def own_op(self, op: Callable[..., Tensor], *args: Tensor) -> Tensor:
        """Records one of qfuse's own ops, which the dispatcher doesn't know."""
        with without_torch_function():
            result: Tensor = self.execute(op, args, {})
            self.tape.own(result, self.tape.emit(op, self.tape.nodes_for(args)))
        return result

    def execute(self, op: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
        if isinstance(op, OpOverload) and written_parameters(op):
            return kwargs.get("out", args[0])
        device = torch.device(kwargs.get("device") or self.device)
        if device.type != self.device.type or device.index not in (None, self.device.index):
            raise ValueError("it makes a tensor on another device")
        if op is aten._local_scalar_dense.default:
            raise ValueError("Python reads a tensor's value")
        graph = one_call(op, *self.tape.nodes_for((args, kwargs)))
        try:
            result = graph.last_result(self.device, self.host)
        except ValueError as reason:
            raise Declined(f"{name_of(op)}: {reason}") from None
        made = tree_map_only(Operand, lambda operand: Phantom(operand.like, self), result)
        return tuple(made) if isinstance(made, list) and len(schema_of(op).returns) > 1 else made

    def expect(self, node: fx.Node, value: Any) -> fx.Node:
        if node.target is not shape:
            raise ValueError("Python reads a tensor's value")
        return node

    def _spelled(self, constant: Tensor) -> Any:
        if not 0 < constant.numel() <= _LONGEST_LITERAL:
            raise ValueError(f"it makes a tensor of over {_LONGEST_LITERAL} numbers, or none")
        options = {"dtype": constant.dtype, "device": constant.device}
        numbers = constant.flatten().tolist()
        parts = [self.run(aten.full.default, ([1], number), options) for number in numbers]
        joined = self.run(aten.cat.default, (parts,), {}) if parts[1:] else parts[0]
        return self.run(aten.view.default, (joined, [*constant.shape]), {})


class Declined(ValueError):
    """The function is traced as it should be, but calls an op that can't be lowered."""
