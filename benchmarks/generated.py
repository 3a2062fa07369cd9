"""Quantizers and dequantizers that nobody has tuned for, made at random from a seed."""

import random
from dataclasses import dataclass

import torch
from torch import Tensor

from benchmarks import packings
from benchmarks.workloads import FP8, FP8_MAX, Workload, _to_e2m1, _values

_E2M1 = (0.0, 0.5, 1.0, 1.5, 2.0, 3.0, 4.0, 6.0)
# The elements that a slice leaves out on each side of a row, and that a shift leaves out in all.
_MARGIN, _SHIFT = 16, 3


@dataclass(frozen=True)
class Recipe:
    dtype: torch.dtype
    # How the large input lies in memory: "plain", "sliced", "shifted" or "transposed".
    view: str
    # The rows and columns that share a scale. No columns means all.
    group: tuple[int, int]
    # "symmetric", "affine", "fp8" or "fp4".
    code: str
    packing: packings.Packing
    # Whether each group's scale is stored in front of its codes.
    in_records: bool
    dequantizes: bool

    def __str__(self) -> str:
        kind = "records of " * self.in_records + type(self.packing).__name__.lower()
        kind += f" along {self.packing.dim}" if isinstance(self.packing, packings.Words) else ""
        code = self.code if "fp" in self.code else f"{self.code} {self.packing.bits}-bit"
        ends = [
            str(self.dtype).removeprefix("torch."),
            f"{code} {kind.replace('packing', 'bytes')}",
        ]
        source, target = ends[:: -1 if self.dequantizes else 1]
        return (
            f"{self.view} {source} to {target}, groups {self.group[0]} x {self.group[1] or 'all'}"
        )

    def _stored(self, x: Tensor) -> Tensor:
        if self.view == "sliced":
            return torch.cat([x[:, :_MARGIN], x, x[:, :_MARGIN]], 1)
        if self.view == "shifted":
            return torch.cat([x.flatten()[:_SHIFT], x.flatten(), x[0, _SHIFT:]]).view(-1, len(x.T))
        return (x.T if self.view == "transposed" else x).contiguous()

    def _viewed(self, x: Tensor) -> Tensor:
        if self.view == "sliced":
            return x[:, _MARGIN:-_MARGIN]
        if self.view == "shifted":
            return x.flatten()[_SHIFT : _SHIFT - x.shape[1]].view(-1, x.shape[1])
        return x.T if self.view == "transposed" else x

    def _grouped(self, x: Tensor) -> Tensor:
        rows, cols = self.group
        return torch.unflatten(torch.unflatten(x, 1, (-1, cols or x.shape[1])), 0, (-1, rows))

    def _quantize(self, x: Tensor) -> tuple[Tensor, ...]:
        groups, most = self._grouped(x).float(), 2**self.packing.bits - 1
        if self.code == "affine":
            low, high = (end((1, 3), keepdim=True) for end in (groups.amin, groups.amax))
            scale = ((high - low) / most).clamp(min=1e-6)
            zeros = [(-low / scale).round().clamp(0, most)]
            codes = ((groups / scale).round() + zeros[0]).clamp(0, most).to(torch.uint8)
        else:
            largest = {"fp8": FP8_MAX, "fp4": 6}.get(self.code, most // 2)
            scale, zeros = groups.abs().amax((1, 3), keepdim=True).clamp(min=1e-6) / largest, []
            steps = (groups / scale).clamp(-largest, largest)
            if self.code == "fp8":
                codes = steps.to(FP8).view(torch.uint8)
            elif self.code == "fp4":
                codes = _to_e2m1(steps)
            else:
                codes = (steps.round() + (largest + 1)).to(torch.uint8)
        data = self.packing.pack(codes.reshape(x.shape))
        numbers = [each.half() for each in (scale, *zeros)]
        if not self.in_records:
            return data.contiguous(), *numbers
        heads = [each.reshape(-1, 1).view(torch.uint8) for each in numbers]
        return (torch.cat([*heads, data.reshape(len(heads[0]), -1)], 1).view(len(x), -1),)

    def _dequantize(self, data: Tensor, *numbers: Tensor) -> Tensor:
        if self.in_records:
            count, rows = 1 + (self.code == "affine"), len(data)
            records = data.unflatten(1, (-1, 2 * count + self.group[1] // len(self.packing.shifts)))
            heads = records[..., : 2 * count].clone(memory_format=torch.contiguous_format)
            numbers = heads.view(torch.float16).view(rows, 1, -1, count).split(1, -1)
            data = records[..., 2 * count :].flatten(1)
        matrix = self.packing.unpack(data)
        codes = self._grouped(matrix)
        if self.code == "fp8":
            steps = codes.view(FP8).float()
        elif self.code == "fp4":
            steps = torch.tensor([*_E2M1, *(-x for x in _E2M1)], device=data.device)[codes.int()]
        else:
            steps = codes.float() - (numbers[1] if numbers[1:] else 2 ** (self.packing.bits - 1))
        return (steps * numbers[0]).to(self.dtype).reshape(matrix.shape)

    def workload(self) -> Workload:
        def fn(x: Tensor, *numbers: Tensor) -> Tensor | tuple[Tensor, ...]:
            return (self._dequantize if self.dequantizes else self._quantize)(
                self._viewed(x), *numbers
            )

        def inputs(rows: int, cols: int, device: str) -> tuple[Tensor, ...]:
            x = _values(rows, cols, device, self.dtype)
            first, *numbers = self._quantize(x) if self.dequantizes else (x,)
            return self._stored(first), *numbers

        return Workload(fn, inputs)


def _packing(draw: random.Random, bits: int) -> packings.Packing:
    order = [*range(32 // bits)]
    if not (at_once := draw.random() < 0.5):
        draw.shuffle(order)
    choices: list[packings.Packing] = [packings.Packing(bits)] if bits > 4 else []
    if bits <= 4:
        choices += [packings.Neighbours(bits), packings.FarRows(bits)]
        choices += [packings.Halves(bits, draw.choice([32, 64, 128]))]
    if 32 % bits == 0:
        choices += [packings.Words(bits, draw.randrange(2), (*order,), at_once)]
    else:
        choices += [packings.BitStream(bits)]
    return draw.choice(choices + [packings.BitPlanes(bits)] * (bits in (2, 3, 5)))


def _recipe(draw: random.Random) -> Recipe:
    code = draw.choice(["symmetric", "symmetric", "affine", "affine", "fp8", "fp4"])
    bits = {"fp8": 8, "fp4": 4}.get(code) or draw.choice([2, 3, 4, 4, 4, 5, 6, 7, 8, 8])
    size, packing = draw.choice([32, 64, 128]), _packing(draw, bits)
    group = draw.choice([(1, size), (1, size), (1, 16), (size, 1), (size, size), (1, 0)])
    if in_records := draw.random() < 0.15:
        group = 1, size
        within = [packings.Neighbours(bits), packings.Halves(bits, size)]
        packing = draw.choice(within) if bits <= 4 else packings.Packing(bits)
    views = ["plain", "plain", "sliced", "shifted"] + ["transposed"] * (not in_records)
    dtype = draw.choice([torch.bfloat16, torch.bfloat16, torch.float16, torch.float32])
    return Recipe(dtype, draw.choice(views), group, code, packing, in_records, draw.random() < 0.4)


def generate(seed: int, count: int) -> dict[str, Workload]:
    draw = random.Random(seed)
    recipes = (_recipe(draw) for _ in range(count))
    return {f"{n}: {recipe}": recipe.workload() for n, recipe in enumerate(recipes)}
