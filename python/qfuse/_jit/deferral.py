"""Records a call at a new size without running its large ops, which the replay will do far sooner.

Such an op is *deferred*: it gives empty tensors of the right layouts. That lasts only while the
call takes a *route*, a sequence of functions and ops, on which an earlier call was run in full and
its replay accepted. Before anything could read an empty tensor, the deferred ops are run after all.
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


class DeferredOpFailed(BaseException):
    """A deferred op has raised, too late for the program to catch that where it would have."""


class _Declined(Exception):
    """An op can't be deferred."""


class DeferringRecorder(Recorder):
    """Only a CPU's ops are deferred. A GPU runs them while Python records the next."""

    def __init__(self, admit: Callable[[Tensor], bool], checked: set[int]) -> None:
        """`checked` has a hash of each beginning of each route that has been checked."""
        super().__init__(admit)
        self._checked, self._route = checked, [0]
        self._may_defer, self._has_failed = True, False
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
        if self._has_failed or self._route[-1] not in self._checked:
            self.catch_up()

    def catch_up(self) -> None:
        self._may_defer = False
        if self._deferred:
            untraced(self._run_deferred)
        # The program may have caught this the first time.
        if self._has_failed:
            raise DeferredOpFailed

    def _run_deferred(self) -> None:
        with without_dispatch_modes(), without_autocast(), below_autograd():
            while self._deferred:
                op, args, kwargs, empties = self._deferred[0]
                try:
                    results = tensors_among([op(*args, **kwargs)])
                except Exception:
                    self._deferred.clear()
                    self._has_failed = True
                    break
                for empty, result in zip(empties, results, strict=False):
                    empty.copy_(result)
                self._deferred.popleft()
        self._stale.clear()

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
        is_view = op.is_view or op is aten._unsafe_view.default
        self.step(op if is_view else _apart_from_sizes(op, args, kwargs, given))
        if self._may_defer and not is_view:
            writes = bool(mutation.written_by(op))
            must_wait = self._reads_stale(given) or (writes and self.is_behind)
            if must_wait or any(tensor.numel() >= _LARGE for tensor in given):
                with contextlib.suppress(_Declined):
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
            raise _Declined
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
        try:
            result = graph.last_result(_CPU, self._host)
        except ValueError:
            raise _Declined from None
        results = result if isinstance(result, list) else [result]
        if len(results) != len(schema_of(op).returns) or not all(
            isinstance(each, Operand) for each in results
        ):
            raise _Declined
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
            raise _Declined
        (result,) = self._results(twin, args, kwargs)
        if result.like.shape != [*target.shape] or not torch.can_cast(
            result.like.dtype, target.dtype
        ):
            raise _Declined


def _is_map(op: Any, args: Sequence[Any], given: list[Tensor]) -> bool:
    """Whether an op gives a contiguous tensor of its one operand's shape."""
    is_unary = len(given) == len(schema_of(op).returns) == 1 and given[0] is args[0]
    if not (is_unary and torch.Tag.pointwise in op.tags and op is not aten.clone.default):
        return False
    # Eager may keep other strides along dimensions of size 1.
    shape = given[0].shape
    usual = tuple(shape[dim + 1 :].numel() for dim in range(len(shape)))
    return len(shape) > 0 and given[0].stride() == usual


def _apart_from_sizes(op: Any, args: Any, kwargs: dict[str, Any], given: list[Tensor]) -> Any:
    """A call, in enough detail that eager accepts two alike if their sizes fit together."""
    names = (parameter.name for parameter in schema_of(op).arguments)
    plain = [
        repr(arg)
        for name, arg in (*zip(names, args, strict=False), *kwargs.items())
        if name != "size" and not tensors_among([arg])
    ]
    kinds = [(x.dtype, *(min(size, 2) for size in x.shape)) for x in given if not x.is_nested]
    return op, *plain, *kinds
