"""Samples on which a lowering that follows eager is compared with it, before it is used."""

import contextlib
import functools
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from qfuse._definitions.check import plainly, summary
from qfuse._native import UNTRIED
from qfuse._torch import generators
from qfuse._torch.compare import RAW, is_identical
from qfuse._torch.ops import schema_of

# A prime, so that no two rows of a sample are the same.
_POOL = 65537
# The elements from one operand's samples to the next's. That keeps any alignment.
_APART = 32 * 37
_LARGE = 2**18
_WIDEST = 2**29
_SPECIAL = (0.0, -0.0, 1.0, -1.0, 2.0, 0.5, torch.inf, -torch.inf, torch.nan)


@functools.cache
def _pool(dtype: torch.dtype, device: torch.device, is_mild: bool) -> Tensor:
    """Values of many sizes. Unless mild, some are special, close to 1, or any bits at all."""
    options: dict[str, Any] = {"device": "cpu", "generator": torch.Generator().manual_seed(0)}
    sizes = torch.empty(_POOL, dtype=torch.float32, device="cpu")
    sizes.random_(1, 9, generator=options["generator"])
    values = torch.rand(_POOL, dtype=torch.float64, **options).sub_(0.45).mul_(sizes * sizes / 4)
    if not (is_mild or dtype.is_floating_point):
        # Two libraries may agree on the few smallest whole numbers.
        values[::2] *= 2 ** torch.randint(13, values[::2].shape, **options)
        return values.long().to(dtype).to(device)
    if is_mild:
        return values.to(dtype).to(device)
    if dtype.itemsize == 2:
        return torch.randperm(_POOL, **options).to(torch.int16).view(dtype).to(device)
    closeness = torch.randint(8 * dtype.itemsize - 8, values[2::16].shape, **options)
    values[2::16] = 1 + values[2::16] / 2**closeness
    values = values.to(dtype)
    bits = torch.randint(-(2**63), 2**63 - 1, values[::4].shape, **options)
    values[::4] = bits.to(RAW[dtype.itemsize]).view(dtype)
    values[1::64] = values.new_tensor(_SPECIAL).repeat(_POOL // 64)[: len(values[1::64])]
    return values.to(device)


@functools.cache
def _for_draws(dtype: torch.dtype, device: torch.device) -> Tensor:
    """Probabilities, or keys."""
    options: dict[str, Any] = {"device": "cpu", "generator": torch.Generator().manual_seed(0)}
    if dtype.is_floating_point:
        return torch.rand(_POOL, dtype=torch.float64, **options).to(dtype).to(device)
    return torch.randint(-(2**63), 2**63 - 1, (_POOL,), **options).to(dtype).to(device)


def _harden(x: Tensor, reduced: list[int]) -> None:
    """Makes the results of a reduction depend on every part of its order."""
    # PyTorch refuses to write to what it sees overlap itself, which then stays as it is.
    with contextlib.suppress(RuntimeError):
        kept = max((dim for dim in range(x.ndim) if dim not in reduced), key=x.size)
        fastest = min(reduced, key=lambda dim: (x.shape[dim] == 1, x.stride(dim)))
        # The last few elements often have a loop of their own, so they outweigh the rest in half.
        half = x.narrow(kept, 0, (x.size(kept) + 1) // 2)
        half.narrow(fastest, max(0, x.size(fastest) - 7), min(7, x.size(fastest))).mul_(32)
        if x.itemsize == 2:
            # Large values that cancel make an order show, even after rounding to 16 bits.
            opposed = x - x.flip(reduced)
            x.copy_(torch.where(opposed.abs() > 4, opposed * 64, x / 1024))


@dataclass
class Trial:
    """`qfuse_aten::Trial` says what it is. A `ValueError` has the reason why it can't be held."""

    device: torch.device
    cancelling: Sequence[int] | None
    draws: bool
    # The generator that stands in for the user's, and the offset at which eager left it.
    _generator: torch.Generator | None = None
    _offset: int = 0

    @contextlib.contextmanager
    def _running(self) -> Iterator[None]:
        if self.device.type == "cuda" and torch.cuda.is_current_stream_capturing():
            raise ValueError(f"{UNTRIED}: a CUDA graph is being captured")
        try:
            with plainly():
                yield
        except RuntimeError as error:
            raise ValueError(f"{UNTRIED}: {summary(error)}") from error

    def samples(self, likes: Sequence[Any], rounds: int) -> list[tuple[Any, ...]]:
        """Each round's operands. A tensor is given as a tuple, and a varying float as `None`."""
        with self._running():
            each = [
                self._tensors(like, n, rounds)
                if isinstance(like, tuple)
                else [0.37 if like is None else like] * rounds
                for n, like in enumerate(likes)
            ]
        return [*zip(*each, strict=True)] or [()]

    def _tensors(self, like: tuple[Any, ...], position: int, rounds: int) -> list[Tensor]:
        dtype, device, shape, strides, skew = like
        span = 1 + sum((size - 1) * step for size, step in zip(shape, strides, strict=True))
        if span > _WIDEST:
            raise ValueError("its elements lie too far apart to be checked against eager")
        # Large samples overlap, which spares memory. Only the first is then made harder.
        start, pitch = _APART * position + skew, -(-span // 32) * 32 if span < _LARGE else _APART
        # An extreme single element would make all of a round's results the same.
        pool = _pool(dtype, device, self.cancelling is not None or span == 1)
        if self.draws:
            pool = _for_draws(dtype, device)
        memory = pool.repeat(-(-(start + rounds * pitch + span) // _POOL))
        samples = memory.as_strided([rounds, *shape], [pitch, *strides], start)
        if self.cancelling and position == 0 and dtype.is_floating_point:
            distinct = (slice(None if step else 1) for step in (span < _LARGE, *strides))
            _harden(samples[(*distinct,)], [dim + 1 for dim in self.cancelling])
        elif self.cancelling and len(shape) == 2:
            # The right factor of a product gives the values that cancel the same weight.
            with contextlib.suppress(RuntimeError):
                samples.copy_(samples + samples.flip(1))
        return [*samples.unbind()]

    def eager(self, op: Any, calls: Sequence[tuple[Any, Any]]) -> list[Any]:
        with self._running():
            run = self._drawing(op) if self.draws else op
            results = [run(*args, **kwargs) for args, kwargs in calls]
            self._offset = self._generator.get_offset() if self._generator else 0
        return [[each] if isinstance(each, Tensor) else each for each in results]

    def _drawing(self, op: Any) -> Callable[..., Tensor]:
        if torch.Tag.nondeterministic_seeded in op.tags:
            # It must be asked before a capture needs the answer.
            generators.can_capture(self.device.index)
            own = {"generator": self.rewound()}
            return lambda *args, **kwargs: op.overloadpacket(*args, **kwargs | own)

        def with_keys(*args: Any, **kwargs: Any) -> Tensor:
            names = (parameter.name for parameter in schema_of(op).arguments)
            keyed = (
                x.view(torch.uint64) if name in ("key", "data") and isinstance(x, Tensor) else x
                for name, x in zip(names, args, strict=False)
            )
            result: Tensor = op(*keyed, **kwargs)
            return result.view(torch.int64) if result.dtype == torch.uint64 else result

        return with_keys

    def rewound(self) -> torch.Generator:
        """The generator, in a state whose low words carry into the high ones."""
        self._generator = self._generator or torch.Generator(self.device)
        self._generator.manual_seed(0xFEDC_BA98_7654_3210).set_offset(2**34 - 4)
        return self._generator

    def agrees(self, rounds: Sequence[tuple[Sequence[Tensor], Sequence[Tensor]]]) -> bool:
        ours, theirs = (zip(*side, strict=True) for side in zip(*rounds, strict=True))
        with self._running():
            pairs = zip(ours, theirs, strict=True)
            if self._generator and self._generator.get_offset() != self._offset:
                return False
            return all(is_identical(_joined(a), _joined(e)) for a, e in pairs)


def _joined(results: Sequence[Tensor]) -> Tensor:
    return torch.stack([*results]) if len(results) > 1 else results[0]
