"""From a finished recording to the programs of its forward and backward passes.

The layers of a model record the same graph, so they share one compilation.
"""

import weakref
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, fx

from qfuse import _native
from qfuse._definitions.registry import definition_of
from qfuse._jit import backward, split
from qfuse._jit.gradient import Gradient
from qfuse._jit.limits import Unrecordable
from qfuse._jit.recorder import Expectation, Recorder
from qfuse._jit.tape import Tape
from qfuse._program import Program, survey

_LARGEST_SHARED_CONSTANT = 256


@dataclass
class Passes:
    forward: Program
    gradient: Gradient | None


_COMPILED: weakref.WeakValueDictionary[Any, Passes] = weakref.WeakValueDictionary()


def compile_passes(
    recorder: Recorder, outputs: list[Tensor], first_node: int, fast: bool, watching: Any
) -> Passes:
    """`first_node` is autograd's sequence number at the call's start."""
    tape = recorder.tape
    tape.nodes_for(outputs)
    if any(x.requires_grad and x.is_leaf and not x._is_view() for x in outputs):
        raise Unrecordable("it makes a new tensor that needs a gradient", passing=True)
    forward = set(tape.graph.nodes)
    differentiable = {n: x for n, x in enumerate(outputs) if x.grad_fn is not None}
    tangents = {n: _tangent(tape, x) for n, x in differentiable.items()}
    with watching:
        given = [tangent for tangent, _ in tangents.values()]
        grads = _record_backward(recorder, [*differentiable.values()], given, first_node, fast)
    later = [node for node in tape.graph.nodes if node not in forward and split.has_effect(node)]
    tape.write_back()
    joint = _Joint(
        tape, forward, tape.nodes_for(outputs), {n: t[1] for n, t in tangents.items()}, grads, later
    )
    key = joint.signature(), fast, torch.get_default_dtype(), _native.host_target()
    if (passes := _COMPILED.get(key)) is None:
        passes = _COMPILED[key] = joint.compile(fast)
    return passes


def _tangent(tape: Tape, output: Tensor) -> tuple[Tensor, fx.Node]:
    tangent = torch.zeros_like(output)
    return tangent, tape.own(tangent, tape.graph.placeholder("tangent")).storage.node


def _record_backward(
    recorder: Recorder, outputs: list[Tensor], tangents: list[Tensor], first_node: int, fast: bool
) -> list[tuple[int, fx.Node]]:
    """Each gradient's node, with the position of its input."""
    if not outputs:
        return []
    tape = recorder.tape
    last, writes = len(tape.graph.nodes), sum(storage.writes for storage in tape.inputs)
    rewinds, recorder.rewinds = recorder.rewinds, {}
    try:
        with torch.no_grad(), torch._C._DisableAutocast(), recorder.recording():
            found = backward.propagate(outputs, tangents, first_node, add_up=fast)
    except Exception as error:  # The caller may never ask for this backward pass.
        raise Unrecordable(f"its backward pass can't be recorded ({error})") from None
    finally:
        for generator, state in recorder.rewinds.values():
            generator.set_state(state)
        recorder.rewinds = rewinds
    if obstacle := recorder.obstacle:
        raise Unrecordable(f"in its backward pass {obstacle.reason}", obstacle.line)
    if sum(storage.writes for storage in tape.inputs) != writes:
        raise Unrecordable("its backward pass writes to an input")
    for node in [*tape.graph.nodes][last:]:
        if isinstance(node.target, Expectation):
            raise Unrecordable("its backward pass reads a tensor's value", node.target.line)
    outers = enumerate(storage.outer for storage in tape.inputs)
    owners = {backward.edge_of(x): n for n, x in outers if x is not None and x.requires_grad}
    if any(edge not in owners for edge, _ in found):
        raise Unrecordable("a gradient goes to a tensor that none of its ops reads")
    return [(owners[edge], tape.nodes_for(grad)) for edge, grad in found]


@dataclass
class _Joint:
    tape: Tape
    forward: set[fx.Node]
    results: list[fx.Node]
    # By the position of their results.
    tangents: dict[int, fx.Node]
    grads: list[tuple[int, fx.Node]]
    # The backward pass's own effects.
    later: list[fx.Node]

    def signature(self) -> Any:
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
        kinds = [type(storage.outer) for storage in self.tape.inputs]
        ends = repr((len(self.forward), self.results, self.tangents, self.grads))
        return *nodes, *constants, *kinds, ends

    def compile(self, fast: bool) -> Passes:
        tape, graph, gradient = self.tape, self.tape.graph, None
        inputs = {storage.entry: storage for storage in tape.inputs if storage.entry}
        effects = [
            node for node in graph.nodes if split.has_effect(node) and node not in self.later
        ]
        kept: list[fx.Node] = []
        if self.tangents:
            saving = split.Saving(
                self.forward | {*inputs},
                survey(graph, fast),
                {node for node, s in inputs.items() if isinstance(s.outer, torch.nn.Parameter)},
                {node for node, s in inputs.items() if s.backup},
            )
            grads = [node for _, node in self.grads]
            saved, kept = saving.choose(graph, [*grads, *self.later])
            for node in self.later:
                node.meta["has_effect"] = True
            second = split.extract(graph, [*saved, *self.tangents.values()], grads, self.later)
            layouts = {n: node.meta["val"] for n, node in self.tangents.items()}
            owners = [owner for owner, _ in self.grads]
            gradient = Gradient(second, tape.constants, fast, len(self.results), layouts, owners)
        first = split.extract(graph, [*inputs], self.results + kept, effects)
        return Passes(Program(first, tape.constants, fast), gradient)


def _identity(target: Any) -> Any:
    if isinstance(target, Expectation):
        return target.spelling
    return target, definition_of(target)
