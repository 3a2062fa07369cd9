"""From a finished recording to the programs of its forward and backward passes.

The layers of a model record the same graph, so they share one compilation.
"""

import weakref
from dataclasses import dataclass
from typing import Any

import torch
from torch import fx

from qfuse import _native
from qfuse._graph.nodes import ancestors
from qfuse._graph.recorder import Expectation
from qfuse._graph.registry import definition_of
from qfuse._graph.tape import Tape
from qfuse._jit import split
from qfuse._jit.gradient import Gradient, Stage
from qfuse._jit.saving import Saving
from qfuse._runtime.program import Program, unfusable

_LARGEST_SHARED_CONSTANT = 256


@dataclass
class Passes:
    forward: Program
    gradient: Gradient | None


@dataclass
class RecordedStage:
    """The part of a tape that is a `Stage`, whose fields these are too."""

    # Each output's tangent, and its position among the results.
    outputs: list[tuple[fx.Node, int | None]]
    # Each with its receiver.
    grads: list[tuple[int, fx.Node]]
    effects: list[fx.Node]
    is_linear: bool
    takes_zeros: bool


@dataclass
class Backward:
    stages: list[RecordedStage]
    # The nodes by which it reads inputs, each with the node that the forward pass keeps for it.
    inputs: dict[fx.Node, fx.Node]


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
        effects = [node for node in graph.nodes if node in self.forward and split.has_effect(node)]
        if backward := self.backward:
            for node in self.forward:
                node.meta["is_recomputed"] = True
            unfused = unfusable(graph, tape.constants, fast)
            # A draw that was made again would give other numbers.
            unfused |= {node for node in self.forward if split.draws(node)}
            saving = Saving(self.forward, unfused, backward.inputs, {*self.results})
            roots = [[*(node for _, node in s.grads), *s.effects] for s in backward.stages]
            keeps = saving.choose(graph, [node for each in roots for node in each])
            gradient = Gradient([], len(self.results))
            for stage, ends in zip(backward.stages, roots, strict=True):
                needed = ancestors(ends, keeps.__contains__)
                own, start = [node for node in keeps if node in needed], len(self.results + kept)
                kept += [keeps[node] for node in own]
                gradient.stages.append(
                    self._stage(stage, own, slice(start, start + len(own)), fast)
                )
        effects += split.unread_ops_that_may_raise(
            graph, self.forward, self.results + kept + effects
        )
        first = split.extract(graph, inputs, self.results + kept, effects)
        return Passes(Program(first, tape.constants, fast), gradient)

    def _stage(self, stage: RecordedStage, saved: list[fx.Node], kept: slice, fast: bool) -> Stage:
        for node in stage.effects:
            node.meta["has_effect"] = True
        inputs, grads = [*saved, *(node for node, _ in stage.outputs)], [n for _, n in stage.grads]
        return Stage(
            split.extract(self.tape.graph, inputs, grads, stage.effects),
            self.tape.constants,
            fast,
            kept,
            [(node.meta["val"], position) for node, position in stage.outputs],
            [receiver for receiver, _ in stage.grads],
            stage.is_linear,
            stage.takes_zeros,
        )


def _identity(target: Any) -> Any:
    if isinstance(target, Expectation):
        return target.spelling
    return target, definition_of(target)
