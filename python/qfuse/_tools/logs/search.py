"""Finds shapes, dtypes and sizes that a graph accepts, where its log leaves them out.

From a first guess, it dry-runs the graph. Where a call fails, the unknowns behind it are given what
its op requires. If that isn't known or enough, they are changed one at a time, to sizes that the
failure mentions. A change is kept if the dry run gets further.
"""

import math
import re
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from typing import Generic, TypeVar

import torch

from qfuse._tools.logs.build import Stuck, operands_of
from qfuse._tools.logs.logged import Graph, references, symbols_in

# For each rank, the size of every dimension: enough elements to time, and equal so that they match.
_USUAL_SIZE = {0: 1, 1: 1024, 2: 1024, 3: 128, 4: 64, 5: 16, 6: 8}
_DTYPES = (torch.float32, torch.int64, torch.bool, torch.int32, torch.uint8, torch.bfloat16)
_MORE_DTYPES = (torch.float16, torch.int8, torch.float8_e4m3fn, torch.float64)
# The search stops after dry runs of this many calls, which takes some seconds.
_MOST_CALLS = 20_000

_Built = TypeVar("_Built")


def usual_shape(rank: int) -> tuple[int, ...]:
    return (_USUAL_SIZE.get(rank, 2),) * rank


@dataclass(frozen=True)
class Unknown:
    """One thing to choose: an input's `shape`, `dtype` or whole-number `value`, or a `symbol`."""

    field: str
    name: str


Choice = tuple[int, ...] | torch.dtype | int | None
Guess = Mapping[Unknown, Choice]


@dataclass
class _Trial:
    guess: Guess
    stuck: Stuck


class Search(Generic[_Built]):
    def __init__(self, graph: Graph, dry_run: Callable[[Guess], _Built]) -> None:
        self.graph, self.dry_run = graph, dry_run
        self.budget = _MOST_CALLS

    def attempt(self, guess: Guess) -> _Built | Stuck:
        try:
            built = self.dry_run(guess)
        except Stuck as stuck:
            self.budget -= max(stuck.position, 0) + len(guess) + 4
            return stuck.with_traceback(None)
        self.budget -= len(self.graph["calls"])
        return built

    def solve(self, guess: Guess) -> tuple[Guess, _Built]:
        """Raises the failure that came latest, if no guess gets through."""
        outcome = self.attempt(guess)
        while isinstance(outcome, Stuck):
            start = _Trial(guess, outcome)
            guess, outcome = self._reason(start) or self._improve(start)
        return guess, outcome

    def _reason(self, start: _Trial) -> tuple[Guess, _Built | Stuck] | None:
        """Meets each failing call's needs in turn. One change may upset an earlier call first."""
        guess, outcome, seen = start.guess, start.stuck, [start.guess]
        while (guess := self._meeting_needs(guess, outcome)) not in seen and self.budget > 0:
            seen.append(guess)
            result = self.attempt(guess)
            if not isinstance(result, Stuck) or result.position > start.stuck.position:
                return guess, result
            outcome = result
        return None

    def _improve(self, start: _Trial) -> tuple[Guess, _Built | Stuck]:
        """Tries every single change, and then a second on those that altered the failure."""
        frontier, failures = [start], {str(start.stuck)}
        for trial in frontier:
            best: _Trial | None = None
            for guess in self._changes(trial) if self.budget > 0 else ():
                outcome = self.attempt(guess)
                if not isinstance(outcome, Stuck):
                    return guess, outcome
                if outcome.position > (best or start).stuck.position:
                    best = _Trial(guess, outcome)
                elif outcome.position == start.stuck.position and str(outcome) not in failures:
                    failures.add(str(outcome))
                    frontier += [_Trial(guess, outcome)] * (len(frontier) < 24)
                if self.budget <= 0:
                    break
            if best is not None:
                return best.guess, best.stuck
        raise start.stuck

    def _changes(self, trial: _Trial) -> Iterator[Guess]:
        guess, stuck = trial.guess, trial.stuck
        if not stuck.is_about_types:
            smaller = {key: _shrunk(choice) for key, choice in guess.items()}
            yield from [smaller] * (stuck.too_large and smaller != guess)
            return
        mentioned = map(int, re.findall(r"(?<![\w.])\d{1,9}\b", str(stuck).split(": ", 2)[-1]))
        sizes = {*mentioned, *(size for shape in stuck.shapes for size in shape)}
        ordered = sorted((size for size in sizes if size > 1), reverse=True)[:8]
        call = self.graph["calls"][stuck.position] if stuck.position >= 0 else None
        roots = [call["name"]] if call else [item["name"] for item in self.graph["inputs"]]
        groups = [[key] for key in self._upstream(roots, guess)]
        # The inputs behind one operand may have to change together, as the parts of a `cat` do.
        for operand in references(operands_of(call)) if call else ():
            shapes = [key for key in self._upstream([operand], guess) if key.field == "shape"]
            groups += [shapes] * (len(shapes) > 1)
        for key, *others in groups:
            for choice in dict.fromkeys(_choices(key, guess[key], stuck, ordered)):
                if choice != guess[key]:
                    yield {**guess, **dict.fromkeys([key, *others], choice)}

    def _meeting_needs(self, guess: Guess, stuck: Stuck) -> Guess:
        """An operand is taken to have its shape or dtype from the unknowns that have the same."""
        met = dict(guess)
        for need in stuck.needs:
            keys = [key for key in self._upstream([need.name], guess) if key.field == need.field]
            alike = [key for key in keys if guess[key] == need.present]
            if not alike and need.field == "shape" and len(need.present) == len(need.wanted):
                # It is computed, so a size of it changes wherever that was chosen.
                pairs = zip(need.present, need.wanted, strict=True)
                sizes = {old: new for old, new in pairs if old != new}
                met |= {key: _replaced(guess[key], sizes) for key in keys}
            else:
                met |= dict.fromkeys(alike or keys[:1], need.wanted)
        return met

    def _upstream(self, names: list[str], guess: Guess) -> list[Unknown]:
        """The unknowns that some values depend on, the nearest first."""
        reads = {call["name"]: operands_of(call) for call in self.graph["calls"]}
        types = {item["name"]: item["type"] for item in self.graph["inputs"]}
        seen = set(names)
        for name in names:
            operands = reads.get(name, [])
            for source in (*references(operands), *symbols_in([operands, types.get(name)])):
                names += [] if source in seen else [source]
                seen.add(source)
        order = {name: n for n, name in enumerate(names)}
        return sorted((key for key in guess if key.name in order), key=lambda key: order[key.name])

    def forced(self, guess: Guess, key: Unknown) -> list[str]:
        """What the ops force of a shape that was found, with the other choices as they are."""
        shape = guess[key]
        assert isinstance(shape, tuple)

        def fails(other: tuple[int, ...]) -> bool:
            outcome = self.attempt({**guess, key: other}) if self.budget > 0 else None
            return isinstance(outcome, Stuck) and not outcome.too_large

        ranks = [(2, *shape), *([shape[1:]] if shape else [])]
        facts = [f"rank {len(shape)}"] if all(map(fails, ranks)) else []
        for dim, size in enumerate(shape):
            if fails(_with(shape, dim, size * 2)):
                where = "last size" if dim == len(shape) - 1 else f"dimension {dim} of size"
                facts.append(f"{where} {size}")
        return facts


def _with(shape: tuple[int, ...], dim: int, size: int) -> tuple[int, ...]:
    return (*shape[:dim], size, *shape[dim + 1 :])


def _replaced(shape: Choice, sizes: dict[int, int]) -> Choice:
    return tuple(sizes.get(size, size) for size in shape) if isinstance(shape, tuple) else shape


def _shrunk(choice: Choice) -> Choice:
    if isinstance(choice, tuple):
        return tuple(max(size // 4, min(size, 2)) for size in choice)
    return max(choice // 4, min(choice, 2)) if isinstance(choice, int) else choice


def _choices(key: Unknown, now: Choice, stuck: Stuck, sizes: list[int]) -> Iterator[Choice]:
    if key.field == "dtype":
        yield from _DTYPES + _MORE_DTYPES
    elif isinstance(now, tuple):
        yield from _shapes(now, stuck, sizes)
    else:
        yield from sizes + _rescaled(now if isinstance(now, int) else 1, stuck)
        yield from (1024, 128, 32, 8, 2, 1)
        # An input of unknown kind is a tensor unless it has a value.
        yield from [None] * (key.field == "value")


def _rescaled(size: int, stuck: Stuck) -> list[int]:
    """The sizes that would make one of the call's shapes hold as many elements as another."""
    counts = {abs(math.prod(shape)) for shape in stuck.shapes} - {0}
    scaled = (size * a // b for a in counts for b in counts if a != b and size * a % b == 0)
    return sorted(scaled)


def _shapes(now: tuple[int, ...], stuck: Stuck, sizes: list[int]) -> Iterator[tuple[int, ...]]:
    for dim in reversed(range(len(now))):
        yield from (_with(now, dim, size) for size in sizes)
    for shape in stuck.shapes:
        if all(size > 0 for size in shape):
            yield from (shape, shape[::-1], shape[-1:])
            yield from [(math.prod(shape[:-1]), shape[-1])] if len(shape) > 2 else []
            yield from [(shape[0], math.prod(shape[1:]))] if len(shape) > 2 else []
    yield from map(usual_shape, _USUAL_SIZE)
    for dim in reversed(range(len(now))):
        yield from (_with(now, dim, size) for size in [*_rescaled(now[dim], stuck), 1])
