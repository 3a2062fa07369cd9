"""Inputs like the given ones, with the values planted in them that compilers get wrong."""

import math
from collections.abc import Iterator
from typing import Any, TypeVar

import torch
from torch import Tensor

from qfuse._graph.nodes import PLAIN
from qfuse._torch.trees import tree_leaves, tree_map_only

KINDS = ("ties", "zeros", "subnormals", "extremes", "infinities", "nan")
_DTYPES = (torch.float16, torch.bfloat16, torch.float32, torch.float64)

_Tree = TypeVar("_Tree")


def special_values(dtype: torch.dtype) -> Tensor:
    """Finite values at the edges of a float dtype, with ties and both zeros."""
    info = torch.finfo(dtype)
    sizes = [0.0, 0.5, 1.5, 2.5, 3.5, 127.5, 448.0, 464.0, info.max, info.tiny, info.tiny / 4]
    sizes += [info.tiny * info.eps, 1 + info.eps, 0.5 - info.eps / 4]
    signed = [sign * size for size in sizes for sign in (1, -1)]
    return torch.tensor(signed, dtype=torch.float64, device="cpu").to(dtype)


def hardened(x: Tensor, kind: str) -> Tensor:
    """A row-major copy of a tensor, seen as a matrix, with hard values of one kind in it."""
    hard = x.detach().cpu().clone(memory_format=torch.contiguous_format)
    rows = hard.view(-1, math.prod(hard.shape[-1:] if hard.dim() <= 2 else hard.shape[2:]))
    generator, special = torch.Generator().manual_seed(1), special_values(x.dtype)

    def sprinkle(where: Tensor, values: Any, share: float) -> None:
        values = torch.as_tensor(values, device="cpu").to(x.dtype)
        picks = values[torch.randint(len(values), where.shape, generator=generator, device="cpu")]
        draws = torch.rand(where.shape, generator=generator, device="cpu")
        # However small the tensor, something is planted.
        share = max(share, float(draws.min())) if draws.numel() else share
        where.copy_(torch.where(draws <= share, picks, where))

    if kind == "ties":
        # A peak of 127.5, 448, 6 or 7.5 makes a scale that is a power of two, so halves stay ties.
        for start, peak in enumerate((127.5, 448.0, 6.0, 7.0, 7.5)):
            part = rows[start::5]
            steps = torch.randint(-255, 256, part.shape, generator=generator, device="cpu") / 4
            part.copy_(steps.clamp(-peak, peak))
            part[:, 0::16], part[:, 1::16] = peak, -peak
    elif kind == "zeros":
        rows[::2] = 0.0
        rows[1::4] = -0.0
        sprinkle(rows[3::4], [0.0, -0.0], 0.5)
    elif kind == "subnormals":
        rows[0::3] *= torch.finfo(x.dtype).tiny / 8
        rows[1::3] *= 2.0**-100
        sprinkle(rows[2::3], special[special.abs() < 1e-3], 0.2)
    elif kind == "extremes":
        sprinkle(rows, special, 0.02)
    elif kind == "infinities":
        sprinkle(rows[::3], [math.inf, -math.inf], 0.01)
    elif kind == "nan":
        sprinkle(rows[:32, :32], [math.nan, -math.nan], 0.03)
    return hard.to(x.device)


def _is_eligible(x: Any) -> bool:
    if type(x) not in PLAIN or x.dtype not in _DTYPES or x.layout != torch.strided:
        return False
    return x.numel() > 0 and all(
        step or size == 1 for size, step in zip(x.shape, x.stride(), strict=True)
    )


def variants(arguments: _Tree) -> Iterator[tuple[str, _Tree]]:
    """The arguments with each kind planted in the largest float tensors, and not in scales."""
    largest = max((x.numel() for x in tree_leaves(arguments) if _is_eligible(x)), default=0)
    for kind in KINDS if largest else ():

        def plant(x: Tensor, kind: str = kind) -> Tensor:
            if not _is_eligible(x) or x.numel() * 2 < largest:
                return x
            return x.new_empty_strided(x.shape, x.stride()).copy_(hardened(x, kind))

        yield kind, tree_map_only(Tensor, plant, arguments)
