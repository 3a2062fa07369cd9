"""llm-compressor: the error of a search's candidate, and GPTQ's loop over a block's columns."""

import contextlib
import functools
import warnings
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

from compressed_tensors.quantization import QuantizationStrategy
from compressed_tensors.utils.impl_backend import ImplBackend
from llmcompressor.modifiers.gptq import gptq_quantize
from torch import Tensor

from qfuse._libraries.edits import Edits, fused
from qfuse._torch.compare import is_identical

# Recording a whole block would cost more than fusing it saves. So the loop is recorded for a
# *panel* of this many columns, which serves every panel of every block.
_PANEL = 8
# The library's own kernels have priority 0, and go first.
_PRIORITY = 1

_update: Callable[..., None] | None = None


def adapt(edits: Edits) -> None:
    search = "llmcompressor.observers.grid_search"
    edits.fuse(search, "_calculate_mse_error", "_calculate_imatrix_error", is_step=True)
    _register()
    run_panel, correct = (fused(fn, is_step=True) for fn in (_run_panel, _correct))
    update = _Checked(
        gptq_quantize.gptq_block_update.__wrapped__,
        functools.partial(_by_panels, run_panel, correct),
    )
    edits.callback(globals().update, _update=None)
    globals().update(_update=update)


@functools.cache
def _register() -> None:
    """The library has no way to take a back end out again."""

    def qfuse_gptq_block_update(*args: Any, **kwargs: Any) -> None:
        (_update or gptq_quantize.gptq_block_update.__wrapped__)(*args, **kwargs)

    add = ImplBackend.register("gptq_block_update", lambda *_, **__: _update is not None, _PRIORITY)
    add(qfuse_gptq_block_update)


def _correct(later: Tensor, errors: Tensor, factor: Tensor) -> None:
    """Takes a panel's errors from later columns, one after another."""
    for n in range(errors.shape[-1]):
        later -= errors[..., n, None] * factor[:, None, n]


def _run_panel(
    args: Any,
    factor: Tensor,
    zeros: Tensor | None,
    scales: Tensor,
    weights: Tensor,
    *results: Tensor,
) -> None:
    """Each is batch x rows x columns. The library takes a batch's members for its columns."""
    for n in range(weights.shape[-1]):
        operands = [None if x is None else x[..., n].T for x in (weights, scales, zeros)]
        rounded = gptq_quantize.fake_quantize(*operands, args).T
        error = (weights[..., n] - rounded) / factor[:, n, n, None]
        for result, column in zip(results, (rounded, error, error.square()), strict=True):
            result[..., n] = column
        weights[..., n:] -= error[..., None] * factor[:, None, n, n:]


def _by_panels(
    run_panel: Callable[..., None],
    correct: Callable[..., None],
    weights: Tensor,
    factor: Tensor,
    *results: Tensor,
    i1: int,
    **given: Any,
) -> None:
    rows, width = weights.shape[-2:]
    scales, zeros = gptq_quantize.column_scale_window(**given, num_rows=rows, i1=i1, i2=i1 + width)
    args = given["quant_args"].model_copy(update={"strategy": QuantizationStrategy.CHANNEL.value})
    # A copy has the same strides for any size of Hessian, and so shares recordings.
    bands = factor.contiguous().split(_PANEL, -2)
    # Each column is made a run of memory.
    whole = [x.mT.contiguous().mT for x in (scales, weights, *results)]
    zeros = [None] * len(bands) if zeros is None else zeros.split(_PANEL, -1)
    parts = [x.split(_PANEL, -1) for x in whole]
    for n, panel in enumerate(zip(*parts, strict=True)):
        factors = bands[n].split(_PANEL, -1)
        run_panel(args, factors[n], zeros[n], *panel)
        for later, part in zip(parts[1][n + 1 :], factors[n + 1 :], strict=True):
            correct(later, panel[3], part)
    for tensor, done in zip((weights, *results), whole[1:], strict=True):
        tensor.copy_(done)


@dataclass
class _Checked:
    """For each kind of call, the first block goes through both loops, which must agree."""

    shipped: Callable[..., None]
    ours: Callable[..., None]
    _agrees: dict[str, bool] = field(default_factory=dict)

    def __call__(self, *tensors: Tensor, **given: Any) -> None:
        kind = repr([getattr(x, "dtype", type(x) if type(x) is int else x) for x in given.values()])
        if kind in self._agrees:
            (self.ours if self._agrees[kind] else self.shipped)(*tensors, **given)
            return
        copies = [tensor.clone() for tensor in tensors]
        self.shipped(*tensors, **given)
        agrees = False
        with contextlib.suppress(Exception):
            self.ours(*copies, **given)
            agrees = all(map(is_identical, copies, tensors))
        if not agrees and all(self._agrees.values()):
            message = "qfuse.patch doesn't fit this llmcompressor's GPTQ, which runs as shipped"
            warnings.warn(message, stacklevel=1)
        self._agrees[kind] = agrees
