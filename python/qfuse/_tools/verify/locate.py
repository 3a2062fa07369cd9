"""Finds the first op that diverges, and the least graph that shows it.

Returning every intermediate value names suspects in one compilation, but may change what the back
end fuses. So an op is blamed only once a graph that returns it alone differs too.
"""

import functools
import math
import operator
from typing import Any

from torch import Tensor, fx

from qfuse._base.verification import Divergence
from qfuse._graph.nodes import is_tensor, op_name, source_line
from qfuse._graph.typed import Values
from qfuse._tools.verify import causes, repro
from qfuse._tools.verify.cut import Cut, is_given, within
from qfuse._tools.verify.elements import spell
from qfuse._tools.verify.run import Run
from qfuse._tools.verify.steadiness import FILLS, run_otherwise
from qfuse._torch.compare import differs, is_alike

# Each costs a compilation.
_SUSPECTS, _PROBES = 3, 40
_DEPTHS = (1, 2, 3, 5, 8, math.inf)


def locate(run: Run, wrong: list[int], backend: Any, inputs: str) -> Divergence | None:
    """`wrong` are the positions of the results that differ."""
    results = [run.results[n] for n in wrong if n < len(run.results)]
    results = [node for node in results if not is_given(node)]
    if not results:
        return None
    search = _Search(run.values(results), backend)
    found = search.among_suspects(results) or search.by_descent(results)
    if found is None:
        return None
    node, cut, actual, mask = found
    node = node.all_input_nodes[0] if node.target is operator.getitem else node
    expected, index = cut.eager(), mask.nonzero()[0].tolist()
    return Divergence(
        op=op_name(node),
        source_line=source_line(node),
        inputs=inputs,
        index=index,
        expected=spell(expected[tuple(index)]),
        actual=spell(actual[tuple(index)]),
        cause=causes.explain(cut, actual, mask),
        ops=cut.ops,
        script=repro.script(cut, index, backend),
    )


_Found = tuple[fx.Node, Cut, Tensor, Tensor]


def _steady_differences(cut: Cut, actual: Tensor) -> Tensor | None:
    expected = cut.eager()
    if not is_alike(actual, expected):
        return None
    mask = differs(actual, expected)
    if mask.any():
        for fill in FILLS:
            mask &= ~differs(cut.eager(functools.partial(run_otherwise, fill=fill)), expected)
    return mask if mask.any() else None


class _Search:
    def __init__(self, values: Values, backend: Any) -> None:
        self.values, self.backend, self.budget = values, backend, _PROBES
        self.tried: dict[frozenset[fx.Node], _Found | None] = {}

    def probe(self, node: fx.Node, depth: float) -> _Found | None:
        """Whether the node differs when it is the only result of the ops just before it."""
        members = frozenset(within(node, depth))
        if members not in self.tried and self.budget > 0:
            self.budget -= 1
            cut = Cut.of(set(members), [node], self.values)
            results = cut.compiled(self.backend)
            mask = _steady_differences(cut, results[0]) if results else None
            self.tried[members] = (
                None if mask is None or not results else (node, cut, results[0], mask)
            )
        return self.tried.get(members)

    def least(self, node: fx.Node) -> _Found | None:
        return next(filter(None, (self.probe(node, depth) for depth in _DEPTHS)), None)

    def among_suspects(self, results: list[fx.Node]) -> _Found | None:
        members = set().union(*(within(result, math.inf) for result in results))
        nodes = [node for node in self.values if node in members and is_tensor(node)]
        exposed = Cut.of(members, nodes, self.values).compiled(self.backend) or []
        suspects = (
            node
            for node, actual in zip(nodes, exposed, strict=False)
            if _steady_differences(Cut.of(within(node, math.inf), [node], self.values), actual)
            is not None
        )
        for _, node in zip(range(_SUSPECTS), suspects, strict=False):
            if found := self.least(node):
                return self._descend(found)
        return None

    def by_descent(self, results: list[fx.Node]) -> _Found | None:
        found = next(filter(None, (self.probe(node, math.inf) for node in results)), None)
        return found and self._descend(found)

    def _descend(self, found: _Found) -> _Found:
        """Goes back while an operand differs too."""
        while len(found[1].calls) > 1:
            sources = [s for s in _tensor_sources(found[0]) if not is_given(s)]
            earlier = next(filter(None, (self.probe(s, math.inf) for s in sources)), None)
            if earlier is None:
                break
            found = earlier
        return self.least(found[0]) or found


def _tensor_sources(node: fx.Node) -> list[fx.Node]:
    return [t for s in node.all_input_nodes for t in ([s] if is_tensor(s) else _tensor_sources(s))]
