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
from qfuse._measure import timing
from qfuse._measure.backends import warm_up
from qfuse._measure.caches import empty_caches
from qfuse._measure.compare import count_differing
from qfuse._measure.contest import machine_of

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


def _measure(name: str, ways: list[str], base: nn.Module, tokens: Tensor) -> None:
    """Steps are timed on the wall, so on a GPU the host's time counts."""
    torch._dynamo.reset()
    steps = {way: _stepper(way, RECIPES[name], base, tokens) for way in ways}
    first, answers = {}, {}
    for way, step in steps.items():
        before = _native.kernels_run()
        first[way], answers[way] = timing.wall_seconds(step, tokens.device)
        for _ in range(_WARM_UP_STEPS):
            step()
        if way in ("qfuse", "accelerate") and _native.kernels_run() == before:
            raise SystemExit(f"{name}: with {way}, no qfuse kernel ran")
    rounds = [
        {w: timing.wall_seconds(s, tokens.device)[0] for w, s in steps.items()}
        for _ in range(_ROUNDS)
    ]
    times = {way: statistics.median(each[way] for each in rounds) for way in ways}
    print(
        f"{name}: quantization is {max(0, 1 - times['float'] / times['eager']):.0%} of eager's step"
    )
    for way in ways[1:]:
        differing = count_differing(answers[way], answers["eager"]) / answers["eager"].numel()
        print(
            f"  {way:12}{times[way] * 1e3:9.1f} ms{times['eager'] / times[way]:7.2f}x",
            f"   first call {first[way]:6.2f} s   {differing:4.0%} differ",
            flush=True,
        )


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.models", description=__doc__)
    parser.add_argument("recipes", nargs="*", metavar="RECIPE", help=f"of {', '.join(RECIPES)}")
    parser.add_argument("--device", default="cuda" if torch.cuda.is_available() else "cpu")
    parser.add_argument("--layers", type=int, default=4)
    parser.add_argument("--tokens", type=int, default=64)
    parser.add_argument("--against", default="aot_eager,inductor", help="back ends beside eager")
    parser.add_argument("--random", action="store_true", help="the model's shape, with no download")
    options = parser.parse_args()
    device, backends = (
        torch.device(options.device),
        [*filter(None, options.against.split(",")), "qfuse"],
    )
    if unknown := [name for name in options.recipes if name not in RECIPES]:
        parser.error(f"there is no recipe {unknown[0]!r}")
    base = quantized.llama(options.layers, pretrained=not options.random).to(device)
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
            _measure(name, ["float", "eager", "accelerate", *backends], base, tokens)


if __name__ == "__main__":
    with empty_caches():
        main()
