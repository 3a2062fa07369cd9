"""Leaves to PyTorch a call whose written inputs overlap others in a way that wasn't traced.

AOTAutograd makes writes functional for the overlap that it traced, and doesn't notice another.
"""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch._C._dynamo.guards import compute_overlapping_tensors
from torch.fx import GraphModule

from qfuse._fused import RECORDING
from qfuse._nodes import PLAIN
from qfuse._report import Fallback

_REASON = "it writes to an input, and the inputs overlap otherwise than when it was traced"


def guarded(
    compiled: Callable[..., Any], module: GraphModule, inputs: Sequence[Any]
) -> Callable[..., Any]:
    """`compiled` for a graph that writes to some input, with `module` to fall back on."""
    traced = [node.meta.get("example_value") for node in module.graph.find_nodes(op="placeholder")]
    plain = [
        n
        for n, x in enumerate(inputs)
        if type(x) in PLAIN and x.layout == torch.strided and not x.is_nested
    ]
    if len(plain) < 2 or len(traced) != len(inputs):
        return compiled
    written = [n for n in plain if _may_be_written(traced[n])]

    def overlap(args: Sequence[Any]) -> list[tuple[int, int, int]]:
        """Nothing, or for each input the last on its storage, and its offset."""
        storages = {n: args[n].untyped_storage()._cdata for n in plain}
        if len({*storages.values()}) == len(plain) or not any(
            compute_overlapping_tensors([args[n], args[other]], symbolic=False)
            for n in written
            for other in plain
            if other != n and storages[other] == storages[n]
        ):
            return []
        last = {storage: n for n, storage in storages.items()}
        return [(n, last[storages[n]], args[n].storage_offset()) for n in plain]

    as_traced = overlap(inputs)

    def run(*args: Any) -> Any:
        if overlap(args) == as_traced:
            return compiled(*args)
        if (recording := RECORDING.get()) is not None:
            recording.fallbacks.append(Fallback(op="graph", source_line=None, reason=_REASON))
        return module(*args)

    return run


def _may_be_written(traced: Any) -> bool:
    """Tracing counts the writes to a tensor, unless it is in inference mode."""
    return not isinstance(traced, torch.Tensor) or traced.is_inference() or traced._version > 0
