"""Seeded inputs."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch


def make_tensor(
    shape: Sequence[int],
    strides: Sequence[int],
    dtype: torch.dtype,
    device: str,
    bounds: tuple[float, float] | None,
    seed: int,
) -> torch.Tensor:
    """Normal values, or uniform ones within bounds. Whole bounds give whole numbers."""
    generator = torch.Generator().manual_seed(seed)
    steps = zip(shape, strides, strict=True)
    span = 0 if 0 in shape else 1 + sum((size - 1) * stride for size, stride in steps)
    wide = torch.float64 if dtype == torch.float64 else torch.float32
    if bounds is None:
        values = torch.randn(span, generator=generator, dtype=wide)
    elif isinstance(bounds[0], int):
        values = torch.randint(bounds[0], int(bounds[1]) + 1, (span,), generator=generator)
    else:
        values = torch.empty(span, dtype=wide).uniform_(*bounds, generator=generator)
    packed = dtype == torch.float4_e2m1fn_x2
    values = values.to(torch.uint8).view(dtype) if packed else values.to(dtype)
    return values.to(device).as_strided(shape, strides).detach()


@dataclass
class TensorSpec:
    name: str
    shape: Sequence[int]
    strides: Sequence[int]
    dtype: torch.dtype
    device: str
    bounds: tuple[float, float] | None = None

    def span(self) -> int:
        steps = zip(self.shape, self.strides, strict=True)
        return 0 if 0 in self.shape else 1 + sum((size - 1) * stride for size, stride in steps)

    def recipe(self) -> tuple[Any, Any, torch.dtype, str, Any]:
        """The arguments of `make_tensor`, but for the seed."""
        return tuple(self.shape), tuple(self.strides), self.dtype, self.device, self.bounds


def row_major(shape: Sequence[int]) -> list[int]:
    strides, step = [], 1
    for size in reversed(shape):
        strides.append(step)
        step *= max(size, 1)
    return strides[::-1]


def make_inputs(specs: Sequence[Any]) -> tuple[Any, ...]:
    """A tensor for each description of one. Anything else stays as it is."""
    return tuple(
        make_tensor(*spec.recipe(), seed) if isinstance(spec, TensorSpec) else spec
        for seed, spec in enumerate(specs)
    )
