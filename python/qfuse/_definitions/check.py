"""Compares a definition with the installed op, once for each kind of call."""

import contextlib
from collections.abc import Callable, Hashable, Iterator, Sequence
from typing import Any, TypeVar

import torch
from torch import Tensor

from qfuse._definitions import derived, watch
from qfuse._definitions.phantoms import Phantom
from qfuse._graph.registry import Definition, Function
from qfuse._torch.compare import differs
from qfuse._torch.dialect import really_running
from qfuse._torch.modes import without_autocast
from qfuse._torch.ops import schema_of
from qfuse._torch.trees import tensors_in, tree_leaves, tree_map_only

UNCOVERED = "its definition doesn't cover these arguments"
_KEPT = 1024
_Answer = TypeVar("_Answer")
# The candidate that agrees, or the reason why none does.
_VERDICTS: dict[Hashable, Function | str] = {}


@contextlib.contextmanager
def plainly() -> Iterator[None]:
    """Runs ops on real tensors, as they run inside an opaque op."""
    with torch.inference_mode(False), really_running(), without_autocast():
        yield


def summary(error: Exception) -> str:
    return f"{type(error).__name__}: {error}".splitlines()[0]


def remembered(
    table: dict[Hashable, _Answer | str], key: Hashable, find: Callable[[], _Answer | str]
) -> _Answer:
    """Calls `find` once for each key. A string is a reason, and is raised as a `ValueError`."""
    if (answer := table.get(key)) is None:
        answer = find()
        if len(table) >= _KEPT:
            table.clear()
        table[key] = answer
    if isinstance(answer, str):
        raise ValueError(answer)
    return answer


def trusted(
    op: Any, definition: Definition, args: Sequence[Any], kwargs: dict[str, Any]
) -> Function:
    """The first candidate that agrees with the op on calls like this one, or else a `ValueError`.

    Tensors are phantoms for a built-in definition, and `derived.Like` for a user's.
    """
    call = args, kwargs
    if derived.growth(call) == 1:
        return _agreeing(op, definition, *call)
    with plainly():
        is_alike = all(_runs_alike(fn, call) for fn in definition.candidates)
    if is_alike:
        try:
            return _agreeing(op, definition, *call)
        except ValueError as reason:
            # Any other reason may come from what the op does with fewer rows.
            if str(reason) == UNCOVERED:
                raise
    return _agreeing(op, definition, *derived.uncut(call))


def _runs_alike(fn: Function, call: tuple[Any, Any]) -> bool:
    """Whether it runs the same ops on a cut call as on the real one, which is what is compiled."""
    try:
        cut = watch.steps_of(fn, derived.with_ones(call))
        whole = watch.steps_of(fn, derived.with_ones(derived.uncut(call)))
    except Exception:  # A user's function may raise anything.
        return False
    growth = derived.growth(call)
    return cut.texts == whole.texts and all(
        many in (few, few * growth) for few, many in zip(cut.rows, whole.rows, strict=True)
    )


def _agreeing(
    op: Any, definition: Definition, args: Sequence[Any], kwargs: dict[str, Any]
) -> Function:
    named = zip(schema_of(op).arguments, args, strict=False)
    kind = [_kind(arg, parameter.name in definition.varied) for parameter, arg in named]

    def judge() -> Function | str:
        with plainly():
            return _judge(op, definition, args, kwargs)

    return remembered(_VERDICTS, (op, definition, repr((kind, kwargs))), judge)


def _kind(arg: Any, is_varied: bool) -> Any:
    if isinstance(arg, Phantom):
        return arg.dtype, arg.device, arg.ndim == 0
    return None if is_varied else arg


def _judge(
    op: Any, definition: Definition, args: Sequence[Any], kwargs: dict[str, Any]
) -> Function | str:
    if definition.samples is None:
        calls = derived.calls_like(args, kwargs)
        if any(watch.draws(op, call) for call in calls):
            return "its definition can't be checked, since the op draws random numbers"
    else:
        calls = [(sample, kwargs) for sample in definition.samples(*args)]
    cases, refusals = [], []
    for call in calls:
        try:
            cases.append((call, _run(op, call)))
        except Exception as error:  # A library may raise anything.
            refusals.append(summary(error))
    # A derived call is a guess at what the op takes, so some may be refused.
    if refusals and (definition.samples is not None or not cases):
        return f"its definition can't be checked, since the op refuses a sample ({refusals[0]})"
    if any(_shares_memory(*case) for case in cases):
        return "the op's results share memory with each other or with an argument"
    reasons = []
    for candidate in definition.candidates:
        fn = candidate if definition.samples else watch.without_draws(candidate)
        objections = (_objection(fn, *case) for case in cases)
        if (reason := next(filter(None, objections), None)) is None:
            return candidate
        reasons.append(reason)
    return UNCOVERED if UNCOVERED in reasons else reasons[0]


def _run(fn: Function, call: tuple[Any, Any]) -> Any:
    args, kwargs = call
    return fn(*args, **kwargs)


def _shares_memory(call: tuple[Any, Any], results: Any) -> bool:
    """A definition's results never do, so a later write would tell it from the op."""
    made, given = _spans(results), _spans(call)
    return any(
        max(start, other[0]) < min(end, other[1])
        for n, (start, end) in enumerate(made)
        for other in (*made[:n], *given)
    )


def _spans(tree: Any) -> list[tuple[int, int]]:
    """By address, since two storages may have the same memory."""
    storages = [x.untyped_storage() for x in tensors_in(tree) if x.layout == torch.strided]
    return [(each.data_ptr(), each.data_ptr() + each.nbytes()) for each in storages]


def _objection(candidate: Function, call: tuple[Any, Any], expected: Any) -> str | None:
    try:
        actual = _run(candidate, call)
    except Exception as error:
        return f"its definition raises {summary(error)}"
    if actual is NotImplemented:
        return UNCOVERED
    difference = _difference(actual, expected)
    return difference and f"its definition disagrees with the installed op: {difference}"


def _difference(actual: Any, expected: Any) -> str | None:
    ours, theirs = tree_leaves(actual), tree_leaves(expected)
    if len(ours) != len(theirs) or isinstance(actual, Tensor) != isinstance(expected, Tensor):
        return f"it gives {_outline(actual)} for {_outline(expected)}"
    for a, e in zip(ours, theirs, strict=True):
        if not (isinstance(a, Tensor) and isinstance(e, Tensor)):
            if type(a) is not type(e) or a != e:
                return f"it gives {_outline(a)} for {_outline(e)}"
        elif _type(a) != _type(e):
            return f"it gives {_outline(a)} for {_outline(e)}"
        elif (wrong := differs(a, e)).any():
            at = tuple(wrong.nonzero()[0].tolist())
            return f"it gives {a[at].item()!r} for {e[at].item()!r}"
    return None


def _type(x: Tensor) -> tuple[Any, ...]:
    strides = [step for size, step in zip(x.shape, x.stride(), strict=True) if size > 1]
    return x.dtype, x.device, x.shape, strides


def _outline(result: Any) -> Any:
    return tree_map_only(
        Tensor, lambda x: f"{x.dtype}{[*x.shape]} with strides {[*x.stride()]}", result
    )
