"""torchao: the step of its low-bit optimizers, its casts, and float8 training's product."""

import functools
import types

import torch
from torchao.float8 import float8_linear
from torchao.optim import adam

from qfuse._libraries.edits import Edits, fused
from qfuse._libraries.halves import by_halves
from qfuse._libraries.ways import FLOAT8_PRODUCT

_CASTS = {
    "torchao.float8.float8_scaling_utils": ["hp_tensor_to_float8_dynamic"],
    "torchao.quantization.quant_primitives": [
        *("choose_qparams_affine", "quantize_affine", "dequantize_affine"),
        *("_quantize_affine_float8", "_dequantize_affine_float8"),
    ],
    "torchao.prototype.mx_formats.mx_tensor": ["to_mx", "to_dtype"],
    "torchao.prototype.mx_formats.nvfp4_tensor": ["nvfp4_quantize"],
}


def adapt(edits: Edits) -> None:
    for module, names in _CASTS.items():
        edits.fuse(module, *names)
    product = by_halves(vars(float8_linear)[FLOAT8_PRODUCT], fused)
    edits.set(float8_linear, FLOAT8_PRODUCT, torch.compiler.allow_in_graph(product))
    # Each step calls `torch.compile`, so the optimizers' module gets a `torch` of its own.
    own = types.ModuleType("torch")
    vars(own).update(vars(torch), compile=functools.partial(torch.compile, backend="qfuse"))
    edits.set(adam, "torch", own)
