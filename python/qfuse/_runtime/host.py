"""Answers the compiler's questions about the running PyTorch, for one program."""

import functools
import operator
import warnings
from dataclasses import dataclass, field
from typing import Any

import torch

from qfuse import _native
from qfuse._definitions import DefinedCall, Operand
from qfuse._graph.nodes import Traced, traced
from qfuse._graph.typed import op_of
from qfuse._runtime import tables, trials
from qfuse._runtime.observer import OBSERVER
from qfuse._torch import generators
from qfuse._torch.dialect import dialect_of, target_of


@dataclass
class Host:
    """`qfuse_calls::Host` says what each question means."""

    fast: bool
    _reported: set[str] = field(default_factory=set)

    traced = staticmethod(traced)
    observer = staticmethod(OBSERVER.get)
    trial = staticmethod(trials.Trial)
    can_capture_draws = staticmethod(generators.can_capture)
    log2_steps = staticmethod(tables.log2_steps)

    def op(self, name: str) -> _native.Op:
        return op_of(operator.attrgetter(name)(torch.ops))

    def dialect(self, device: torch.device) -> _native.Dialect:
        return dialect_of(device, self.fast)

    def target(self, device: torch.device) -> str:
        return target_of(device)

    def operand(self, position: int | None, *like: Any) -> Operand:
        return Operand(position, Traced(*like))

    def table(self, op: Any, args: tuple[Any, ...], *where: Any) -> tables.Table | None:
        return tables.of_every_value(_of_one_tensor(op, args, repr(args)), *where)

    def gives_powers_of_two(self, op: Any, args: tuple[Any, ...], *where: Any) -> bool:
        return tables.gives_powers_of_two(_of_one_tensor(op, args, repr(args)), *where)

    def definition(self, *call: Any) -> _native.Graph:
        return DefinedCall(*call).graph(self)

    def report(self, part: str, reason: str) -> None:
        """qfuse or the machine is at fault, so PyTorch does the work, with one warning."""
        if _native.is_strict():
            raise RuntimeError(f"qfuse can't compile {part}: {reason}")
        if reason not in self._reported:
            self._reported.add(reason)
            warnings.warn(f"qfuse runs {part} in PyTorch: {reason}", stacklevel=2)


@functools.lru_cache(maxsize=256)
def _of_one_tensor(op: Any, args: tuple[Any, ...], _spelling: str) -> tables.Function:
    """The tensor goes where `args` has an ellipsis. Numbers are spelled, since -0.0 equals 0.0."""
    return lambda x: op(*(x if arg is ... else arg for arg in args))
