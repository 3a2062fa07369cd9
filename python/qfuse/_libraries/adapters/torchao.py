"""torchao: the step of its low-bit optimizers, and its casts."""

import functools
import types

import torch
from torchao.optim import adam

from qfuse._libraries.edits import Edits

_CASTS = {
    "torchao.float8.float8_scaling_utils": ["hp_tensor_to_float8_dynamic"],
    "torchao.prototype.mx_formats.mx_tensor": ["to_mx", "to_dtype"],
    "torchao.prototype.mx_formats.nvfp4_tensor": ["nvfp4_quantize"],
}


def adapt(edits: Edits) -> None:
    for module, names in _CASTS.items():
        edits.fuse(module, *names)
    # Each step calls `torch.compile`, so the optimizers' module gets a `torch` of its own.
    own = types.ModuleType("torch")
    vars(own).update(vars(torch), compile=functools.partial(torch.compile, backend="qfuse"))
    edits.set(adam, "torch", own)
