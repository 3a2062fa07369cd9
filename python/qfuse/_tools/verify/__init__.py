"""`verify`: compares a back end with eager, and finds the op where their bits part."""

import os
from collections.abc import Callable
from typing import Any

import torch

from qfuse._base.errors import describe
from qfuse._base.files import write_whole
from qfuse._base.quiet import filtered_warnings
from qfuse._base.verification import Comparison, Verification
from qfuse._tools.measure.backends import check_backends, compiled_with, uncompiled
from qfuse._tools.verify import hard, steadiness
from qfuse._tools.verify.elements import most_steps
from qfuse._tools.verify.locate import locate
from qfuse._tools.verify.run import Call, Run
from qfuse._torch import dynamo
from qfuse._torch.compare import count_differing, count_elements, differs, is_alike, parts_of
from qfuse._torch.copies import copied
from qfuse._torch.trees import tensors_in


def verify(
    fn: Callable[..., Any],
    /,
    *args: Any,
    backend: str | Callable[..., Any] = "inductor",
    repro: str | os.PathLike[str] | None = None,
    **kwargs: Any,
) -> Verification:
    """Compares `fn` under a back end with eager, on these arguments and on hard ones like them.

    `backend` is any of `torch.compile`'s, `inductor-strict` or `qfuse-fast`. If the results differ,
    the report names the first op that diverges, and `repro` is written with a script that shows it.
    Only forward results and writes to tensors are compared. Those tensors are left as they were.
    """
    if not callable(fn):
        raise TypeError(f"verify takes a function or a module first, not {type(fn).__name__}")
    if isinstance(backend, str):
        check_backends(backend)
    fn, given = uncompiled(fn), (args, kwargs)
    compiled, comparisons, divergence = compiled_with(fn, backend), [], None
    located = False
    # A function's own warnings would come again for every set of inputs.
    with torch.no_grad(), dynamo.unlimited(), filtered_warnings("once"):
        for kind, call in [("given", given), *hard.variants(given)]:
            try:
                run = Run(fn, copied(call))
            except Exception as error:
                if kind == "given":
                    raise
                comparisons.append(Comparison(inputs=kind, skipped=describe(error)))
                continue
            comparison, wrong = _compare(run, compiled, call, kind)
            if kind == "given" and not comparison.error and not _has_graph(run, fn, call):
                comparison = Comparison(inputs=kind, error="Dynamo gave it nothing to compile")
            comparisons.append(comparison)
            if comparison.differing and not located:
                divergence, located = locate(run, wrong, backend, kind), True
            if comparison.error and kind == "given":
                break
    if repro is not None and divergence is not None:
        write_whole(repro, divergence.script)
    name = backend if isinstance(backend, str) else getattr(backend, "__name__", "the back end")
    return Verification(backend=name, comparisons=comparisons, divergence=divergence)


def _has_graph(run: Run, fn: Callable[..., Any], call: Call) -> bool:
    """Whether Dynamo captures anything. It skips some of PyTorch's own modules altogether."""
    graphs = []

    def count(graph: Any, _inputs: Any) -> Any:
        graphs.append(graph)
        return graph

    run.again(compiled_with(uncompiled(fn), count), call)
    return bool(graphs)


def _compare(
    run: Run, compiled: Callable[..., Any], call: Call, kind: str
) -> tuple[Comparison, list[int]]:
    """Also gives the position of each result that differs, among the tensors."""
    expected = run.again(run.fn, call)
    try:
        actual = run.again(compiled, call)
    except Exception as error:
        return Comparison(inputs=kind, error=describe(error)), []
    differing, elements = count_differing(actual, expected), count_elements(expected)
    ours, theirs = tensors_in(parts_of(actual)), tensors_in(parts_of(expected))
    if not differing or len(ours) != len(theirs):
        return Comparison(inputs=kind, elements=elements, differing=differing), []
    excused, unsteady, steps, wrong = steadiness.unsteady_results(run), 0, [], []
    for position, (a, e) in enumerate(zip(ours, theirs, strict=True)):
        if is_alike(a, e):
            mask = differs(a, e)
            if position in excused and excused[position].shape == mask.shape:
                unsteady += int((mask & excused[position]).sum())
                mask &= ~excused[position]
            steps.append(most_steps(a, e, mask))
            wrong += [position] * bool(mask.any())
    return Comparison(
        inputs=kind,
        elements=elements,
        differing=differing - unsteady,
        most_steps=max(steps, default=0) or None,
        unsteady=unsteady,
    ), wrong
