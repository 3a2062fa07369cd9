"""Quantized models in eager, Inductor and qfuse, in one run: `python -m benchmarks.models`."""

import argparse
import copy
import functools
import importlib.util
import statistics
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

import qfuse
from benchmarks import quantized
from benchmarks.quantized import RECIPES, Recipe
from qfuse import _native
from qfuse._tools.measure import timing
from qfuse._tools.measure.backends import warm_up
from qfuse._tools.measure.caches import empty_caches
from qfuse._tools.measure.contest import machine_of
from qfuse._torch.compare import count_differing

_WARM_UP_STEPS, _ROUNDS = 8, 9


def _step(model: nn.Module, call: Callable[..., Any], tokens: Tensor, trains: bool) -> Tensor:
    with torch.set_grad_enabled(trains):
        result: Tensor = call(tokens)
    if trains:
        result.float().square().mean().backward()
        model.zero_grad()
    return result.detach()


def _stepper(way: str, recipe: Recipe, base: nn.Module, tokens: Tensor) -> Callable[[], Tensor]:
    model = copy.deepcopy(base) if way == "float" else recipe.prepare(copy.deepcopy(base))
    call: Any = model
    if way == "accelerate":
        qfuse.accelerate(model)
    elif way not in ("float", "eager"):
        call = torch.compile(model, backend=way)
    return functools.partial(_step, model, call, tokens, recipe.trains)


def _median_seconds(steps: list[Callable[[], Tensor]], device: torch.device) -> list[float]:
    """They take turns, and are timed on the wall, so on a GPU the host's time counts."""
    rounds = [[timing.wall_seconds(step, device)[0] for step in steps] for _ in range(_ROUNDS)]
    return [statistics.median(times) for times in zip(*rounds, strict=True)]


def _measure(name: str, ways: list[str], base: nn.Module, tokens: Tensor) -> None:
    device = tokens.device
    plain, eager = (_stepper(way, RECIPES[name], base, tokens) for way in ("float", "eager"))
    first, expected = timing.first_seconds(eager, device)
    unquantized, whole = _median_seconds([plain, eager], device)
    share = max(0, 1 - unquantized / whole)
    print(f"{name}: eager's step is {whole * 1e3:.1f} ms, {share:.0%} of it quantization,", end=" ")
    print(f"and its first is {first:.2f} s")
    for way in ways:
        # Back ends would otherwise share Dynamo's limit on recompilations.
        torch._dynamo.reset()
        step, before = _stepper(way, RECIPES[name], base, tokens), _native.kernels_run()
        first, actual = timing.first_seconds(step, device)
        for _ in range(_WARM_UP_STEPS):
            step()
        if way in ("qfuse", "accelerate") and _native.kernels_run() == before:
            print(f"  {way}: no qfuse kernel ran")
        ours, theirs = _median_seconds([step, eager], device)
        differing = count_differing(actual, expected) / expected.numel()
        print(
            f"  {way:12}{theirs / ours:6.2f}x   first {first:6.2f} s   {differing:4.0%} differ",
            flush=True,
        )


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.models", description=__doc__)
    parser.add_argument("recipes", nargs="*", metavar="RECIPE", help=f"of {', '.join(RECIPES)}")
    parser.add_argument("--device", default="cuda" if torch.cuda.is_available() else "cpu")
    parser.add_argument("--layers", type=int, default=4)
    parser.add_argument("--tokens", type=int, default=64)
    parser.add_argument("--against", default="aot_eager,inductor", help="back ends beside eager")
    parser.add_argument("--width", type=int, help="of random weights, a multiple of 256")
    options = parser.parse_args()
    device, backends = (
        torch.device(options.device),
        [*filter(None, options.against.split(",")), "qfuse"],
    )
    if unknown := [name for name in options.recipes if name not in RECIPES]:
        parser.error(f"there is no recipe {unknown[0]!r}")
    base = quantized.llama(options.layers, options.width).to(device)
    tokens = torch.randint(quantized.VOCABULARY, (1, options.tokens), device=device)
    for backend in backends:
        warm_up(backend, device)
    # The first model that Dynamo meets pays for more of its imports.
    torch.compile(copy.deepcopy(base), backend="aot_eager")(tokens).sum().backward()
    print(f"{machine_of(device)}, {options.layers} layers, {options.tokens} tokens")
    for name in options.recipes or RECIPES:
        if importlib.util.find_spec(RECIPES[name].package) is None:
            print(f"{name}: skipped, as {RECIPES[name].package} isn't installed")
        else:
            _measure(name, ["accelerate", *backends], base, tokens)


if __name__ == "__main__":
    with empty_caches():
        main()
