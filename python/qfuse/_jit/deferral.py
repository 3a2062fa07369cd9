"""Records a call at a new size without running its large ops, which the replay will do far sooner.

Such an op is *deferred*: it gives empty tensors of the right layouts. That lasts only while the
call takes a *route*, a sequence of functions and ops, on which an earlier call was run in full and
matched its replay. Before anything could read an empty tensor, the deferred ops are run after all.
"""

import collections
import contextlib
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from qfuse._definitions import Operand
from qfuse._graph import mutation
from qfuse._graph.limits import Obstacle
from qfuse._graph.nodes import PLAIN
from qfuse._graph.recorder import Recorder, has_data_dependent_shape, untraced
from qfuse._graph.typed import one_call
from qfuse._runtime.host import Host
from qfuse._torch.modes import below_autograd, without_autocast, without_dispatch_modes
from qfuse._torch.ops import schema_of
from qfuse._torch.trees import tensors_among

aten = torch.ops.aten
# Eager runs an op on fewer elements sooner than the compiler says what it would give.
_LARGE = 1 << 17
_CPU = torch.device("cpu")
_MOST_STEPS = 1 << 16
# Ops that must run at their own time.
_UNTIMELY = {
    torch.Tag.nondeterministic_seeded,
    torch.Tag.data_dependent_output,
    torch.Tag.inplace_view,
}


class Restart(BaseException):
    """A deferred op has raised, too late for the program to catch that where it would have."""


class DeferringRecorder(Recorder):
    """Only a CPU's ops are deferred. A GPU runs them while Python records the next."""

    def __init__(self, admit: Callable[[Tensor], bool], checked: set[int]) -> None:
        """`checked` has a hash of each beginning of each route that has been checked."""
        super().__init__(admit)
        self._checked, self._route = checked, [0]
        self._may_defer = True
        # Each op with its arguments and its empty results, and the storages that they will write.
        self._deferred: collections.deque[tuple[Any, Any, Any, list[Tensor]]] = collections.deque()
        self._stale: set[Any] = set()
        self._host = Host(fast=False)

    @property
    def is_behind(self) -> bool:
        return bool(self._deferred)

    def approve_route(self) -> None:
        if len(self._checked) > _MOST_STEPS:
            self._checked.clear()
        self._checked.update(self._route)

    def step(self, what: Any) -> None:
        self._route.append(hash((self._route[-1], what)))
        if self._route[-1] not in self._checked:
            self.catch_up()

    def catch_up(self) -> None:
        self._may_defer = False
        if self._deferred:
            untraced(self._run_deferred)

    def _run_deferred(self) -> None:
        self._stale.clear()
        with without_dispatch_modes(), without_autocast(), below_autograd():
            while self._deferred:
                op, args, kwargs, empties = self._deferred.popleft()
                try:
                    results = tensors_among([op(*args, **kwargs)])
                except Exception:
                    self._deferred.clear()
                    raise Restart from None
                for empty, result in zip(empties, results, strict=False):
                    empty.copy_(result)

    def refuse(self, obstacle: Obstacle) -> None:
        self.catch_up()
        super().refuse(obstacle)

    def see_function(self, function: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> None:
        given = tensors_among([*args, *kwargs.values()])
        if function.__name__ == "__set__" or self._reads_stale(given):
            self.catch_up()
        super().see_function(function, args, kwargs)

    def execute(self, op: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
        given = tensors_among([*args, *kwargs.values()])
        self.step((op, *(tensor.dtype for tensor in given)))
        if self._may_defer and not (op.is_view or op is aten._unsafe_view.default):
            writes = bool(mutation.written_by(op))
            must_wait = self._reads_stale(given) or (writes and self.is_behind)
            if must_wait or any(tensor.numel() >= _LARGE for tensor in given):
                # The compiler gives its reason to decline an op as this error.
                with contextlib.suppress(ValueError):
                    return self._defer(op, args, kwargs, given)
            if must_wait:
                self.catch_up()
        return super().execute(op, args, kwargs)

    def _reads_stale(self, tensors: list[Tensor]) -> bool:
        return self.is_behind and any(
            type(x) not in PLAIN or x.layout != torch.strided or x.untyped_storage() in self._stale
            for x in tensors
        )

    def _defer(self, op: Any, args: Any, kwargs: dict[str, Any], given: list[Tensor]) -> Any:
        if (
            op.namespace != "aten"
            or not _UNTIMELY.isdisjoint(op.tags)
            or has_data_dependent_shape(op, args)
            or torch.device(kwargs.get("device") or _CPU) != _CPU
            or not all(type(x) in PLAIN and x.is_cpu for x in given)
        ):
            raise ValueError
        if mutation.written_by(op):
            self._check_write(op, args, kwargs, given)
            result, empties, stale = args[0], [], [args[0]]
        elif _is_map(op, args, given):
            # This serves the functions that are compiled only once they have been tabulated.
            dtype = op(args[0].new_ones(1), *args[1:], **kwargs).dtype
            empties = stale = [result := args[0].new_empty(args[0].shape, dtype=dtype)]
        else:
            likes = [each.like for each in self._results(op, args, kwargs)]
            empties = stale = [
                torch.empty_strided(like.shape, like.strides or (), dtype=like.dtype, device=_CPU)
                for like in likes
            ]
            result = tuple(empties) if empties[1:] else empties[0]
        self._deferred.append((op, args, kwargs, empties))
        self._stale.update(tensor.untyped_storage() for tensor in stale)
        return result

    def _results(self, op: Any, args: Any, kwargs: dict[str, Any]) -> list[Operand]:
        graph = one_call(op, *self.tape.nodes_for((args, kwargs)))
        result = graph.last_result(_CPU, self._host)
        results = result if isinstance(result, list) else [result]
        if len(results) != len(schema_of(op).returns) or not all(
            isinstance(each, Operand) for each in results
        ):
            raise ValueError
        return results

    def _check_write(self, op: Any, args: Any, kwargs: dict[str, Any], given: list[Tensor]) -> None:
        """It must change a tensor that the call has made, in a way that eager accepts."""
        target, twin = given[0], mutation.in_place_twin(op)
        if (
            twin is None
            or mutation.written_by(op) != ("self",)
            or self.tape.value(target).storage.outer is not None
            or 0 in target.stride()
            or any(x.untyped_storage() is target.untyped_storage() for x in given[1:])
        ):
            raise ValueError
        (result,) = self._results(twin, args, kwargs)
        if result.like.shape != [*target.shape] or not torch.can_cast(
            result.like.dtype, target.dtype
        ):
            raise ValueError


def _is_map(op: Any, args: Sequence[Any], given: list[Tensor]) -> bool:
    """Whether an op gives a contiguous tensor of its one operand's shape."""
    is_unary = len(given) == len(schema_of(op).returns) == 1 and given[0] is args[0]
    if not (is_unary and torch.Tag.pointwise in op.tags and op is not aten.clone.default):
        return False
    return given[0].dim() > 0 and given[0].is_contiguous()
