"""From a finished recording to the programs of its forward and backward passes.

The layers of a model record the same graph, so they share one compilation.
"""

import weakref
from dataclasses import dataclass
from typing import Any

import torch
from torch import fx

from qfuse import _native
from qfuse._definitions.registry import definition_of
from qfuse._jit import split
from qfuse._jit.gradient import Gradient
from qfuse._jit.recorder import Expectation
from qfuse._jit.saving import Saving
from qfuse._jit.tape import Tape
from qfuse._program import Program, survey

_LARGEST_SHARED_CONSTANT = 256


@dataclass
class Passes:
    forward: Program
    gradient: Gradient | None


@dataclass
class Backward:
    """The part of a tape that is a backward pass."""

    # By the position of their results.
    tangents: dict[int, fx.Node]
    # Each with the position of its input.
    grads: list[tuple[int, fx.Node]]
    # The nodes by which it reads inputs, each with the node that the forward pass keeps for it.
    inputs: dict[fx.Node, fx.Node]
    is_linear: bool


_COMPILED: weakref.WeakValueDictionary[Any, Passes] = weakref.WeakValueDictionary()


@dataclass
class Joint:
    tape: Tape
    forward: set[fx.Node]
    results: list[fx.Node]
    backward: Backward | None

    def passes(self, fast: bool) -> Passes:
        key = self._signature(), fast, torch.get_default_dtype(), _native.host_target()
        if (passes := _COMPILED.get(key)) is None:
            passes = _COMPILED[key] = self._compile(fast)
        return passes

    def _signature(self) -> Any:
        """All that compiling depends on. Numbers are spelled, since -0.0 equals 0.0."""
        nodes = [
            (
                _identity(n.target),
                repr((n.args, n.kwargs, n.meta["val"])),
                n.meta.get("source_line"),
            )
            for n in self.tape.graph.nodes
        ]
        constants = [
            repr(x.tolist()) if x.numel() <= _LARGEST_SHARED_CONSTANT else object()
            for x in self.tape.constants.values()
        ]
        return *nodes, *constants, repr((len(self.forward), self.results, self.backward))

    def _compile(self, fast: bool) -> Passes:
        tape, graph, gradient = self.tape, self.tape.graph, None
        inputs = [storage.entry for storage in tape.inputs if storage.entry]
        kept: list[fx.Node] = []
        effects = [node for node in graph.nodes if split.has_effect(node)]
        if backward := self.backward:
            grads = [node for _, node in backward.grads]
            later = [node for node in effects if node not in self.forward]
            effects = [node for node in effects if node in self.forward]
            saving = Saving(self.forward, survey(graph, fast), backward.inputs, {*self.results})
            saved, kept = saving.choose(graph, [*grads, *later])
            for node in later:
                node.meta["has_effect"] = True
            second = split.extract(graph, [*saved, *backward.tangents.values()], grads, later)
            layouts = {n: node.meta["val"] for n, node in backward.tangents.items()}
            owners = [owner for owner, _ in backward.grads]
            gradient = Gradient(
                second, tape.constants, fast, len(self.results), layouts, owners, backward.is_linear
            )
        effects += split.unread_ops_that_may_raise(
            graph, self.forward, self.results + kept + effects
        )
        first = split.extract(graph, inputs, self.results + kept, effects)
        return Passes(Program(first, tape.constants, fast), gradient)


def _identity(target: Any) -> Any:
    if isinstance(target, Expectation):
        return target.spelling
    return target, definition_of(target)
