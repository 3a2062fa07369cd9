"""The ways in which checkpoints pack a matrix of unsigned codes, each with its reverse."""

import functools
import operator
from collections.abc import Iterable
from dataclasses import dataclass

import torch
from torch import Tensor


def _union(parts: Iterable[Tensor]) -> Tensor:
    return functools.reduce(operator.or_, parts)


@dataclass(frozen=True)
class Packing:
    """One code in each byte."""

    bits: int

    @property
    def shifts(self) -> range:
        """Where the codes that share a byte begin."""
        return range(0, 8, 1 << (self.bits - 1).bit_length())

    def join(self, parts: Iterable[Tensor]) -> Tensor:
        return _union(part << shift for part, shift in zip(parts, self.shifts, strict=True))

    def split(self, data: Tensor) -> list[Tensor]:
        return [(data >> shift) & (2**self.bits - 1) for shift in self.shifts]

    def pack(self, codes: Tensor) -> Tensor:
        return codes

    def unpack(self, data: Tensor) -> Tensor:
        return data


class Neighbours(Packing):
    def pack(self, codes: Tensor) -> Tensor:
        return self.join(codes[:, n :: len(self.shifts)] for n in range(len(self.shifts)))

    def unpack(self, data: Tensor) -> Tensor:
        return torch.stack(self.split(data), -1).flatten(1)


@dataclass(frozen=True)
class Halves(Packing):
    """A byte has a code from each half, or each quarter, of a block. GGUF does this."""

    block: int

    def pack(self, codes: Tensor) -> Tensor:
        return self.join(codes.unflatten(1, (-1, self.block)).chunk(len(self.shifts), 2)).flatten(1)

    def unpack(self, data: Tensor) -> Tensor:
        blocks = data.unflatten(1, (-1, self.block // len(self.shifts)))
        return torch.cat(self.split(blocks), 2).flatten(1)


class FarRows(Packing):
    """A byte has a code from each half, or each quarter, of the rows. HQQ does this."""

    def pack(self, codes: Tensor) -> Tensor:
        return self.join(codes.chunk(len(self.shifts)))

    def unpack(self, data: Tensor) -> Tensor:
        return torch.cat(self.split(data))


@dataclass(frozen=True)
class Words(Packing):
    """Neighbours along a dimension share an int32, in some order. GPTQ and AWQ do this."""

    dim: int
    order: tuple[int, ...]
    # Whether it is written as one broadcast shift, which needs the plain order.
    at_once: bool

    def _shifts(self, like: Tensor) -> Tensor:
        shifts = torch.arange(len(self.order), dtype=torch.int32, device=like.device) * self.bits
        return shifts[:, None] if self.dim == 0 else shifts

    def pack(self, codes: Tensor) -> Tensor:
        runs: Tensor = codes.int().unflatten(self.dim, (-1, len(self.order)))
        if self.at_once:
            return (runs << self._shifts(codes)).sum(self.dim + 1, dtype=torch.int32)
        parts = enumerate(self.order)
        return _union(runs.select(self.dim + 1, n) << self.bits * place for n, place in parts)

    def unpack(self, data: Tensor) -> Tensor:
        if self.at_once:
            runs = data.unsqueeze(self.dim + 1) >> self._shifts(data)
        else:
            runs = torch.stack([data >> self.bits * place for place in self.order], self.dim + 1)
        return (runs & (1 << self.bits) - 1).flatten(self.dim, self.dim + 1).to(torch.uint8)


class BitPlanes(Packing):
    """Each bit of the codes has a matrix of its own, with eight neighbours in a byte."""

    def pack(self, codes: Tensor) -> Tensor:
        runs = codes.unflatten(1, (-1, 8)).unbind(2)
        planes = (
            _union((run >> bit & 1) << n for n, run in enumerate(runs)) for bit in range(self.bits)
        )
        return torch.cat([*planes])

    def unpack(self, data: Tensor) -> Tensor:
        places = torch.arange(8, dtype=torch.uint8, device=data.device)
        planes = enumerate(data.chunk(self.bits))
        return _union((plane[..., None] >> places & 1) << bit for bit, plane in planes).flatten(1)


class BitStream(Packing):
    """Eight codes fill as many bytes as each has bits, with no regard for where a byte ends."""

    def _overlaps(self) -> list[tuple[int, int, int]]:
        """Each code and byte that share bits, and how far into the byte the code begins."""
        pairs = ((n, at, n * self.bits - at * 8) for n in range(8) for at in range(self.bits))
        return [pair for pair in pairs if -self.bits < pair[2] < 8]

    def pack(self, codes: Tensor) -> Tensor:
        runs, overlaps = codes.unflatten(1, (-1, 8)).unbind(2), self._overlaps()
        parts = [
            _union(_shifted(runs[n], by) for n, at, by in overlaps if at == byte)
            for byte in range(self.bits)
        ]
        return torch.stack(parts, 2).flatten(1)

    def unpack(self, data: Tensor) -> Tensor:
        runs, overlaps = data.unflatten(1, (-1, self.bits)).unbind(2), self._overlaps()
        parts = [
            _union(_shifted(runs[at], -by) for n, at, by in overlaps if n == code)
            for code in range(8)
        ]
        return torch.stack(parts, 2).flatten(1) & (1 << self.bits) - 1


def _shifted(x: Tensor, left: int) -> Tensor:
    return x << left if left >= 0 else x >> -left
