"""Writes docs/ops.md by asking the compiler: `python tests/support/op_table.py`."""

import itertools
import types
from pathlib import Path

import torch
from cuda_without_gpu import dialect

from qfuse import _native

PAGE = Path(__file__).parents[2] / "docs" / "ops.md"
GROUPS = {
    "bool": ["bool"],
    "ints": ["uint8", "int8", "int16", "int32", "int64"],
    "u16": ["uint16"],
    "fp8": [f"float8_{name}" for name in ("e4m3fn", "e5m2", "e4m3fnuz", "e5m2fnuz", "e8m0fnu")],
    "f16": ["float16"],
    "bf16": ["bfloat16"],
    "f32": ["float32"],
    "f64": ["float64"],
}
# Operands by position: a 4 x 4 matrix, a vector and a 0-d tensor of the dtype, then others.
OPERANDS = MATRIX, VECTOR, SINGLE, MASK, INDICES, ROWS, KEY, SQUARE = [object() for _ in range(8)]
# An argument for each name that a lowering may ask for. One that it doesn't ask for does no harm.
USUAL = {
    "self": MATRIX,
    "other": MATRIX,
    "src": MATRIX,
    "alpha": 1,
    "dim": 0,
    "size": [4, 4],
    "fill_value": 1,
    "value": 1,
    "condition": MASK,
    "mask": MASK,
    "index": INDICES,
}
UNUSUAL = {
    "addcdiv addcmul": {"tensor1": MATRIX, "tensor2": MATRIX},
    "arange": {"end": 4},
    "bucketize": {"boundaries": VECTOR},
    "cat stack": {"tensors": [MATRIX, MATRIX]},
    "clamp clamp_min clamp_max": {"min": 0, "max": 1},
    "constant_pad_nd": {"pad": [1, 1]},
    "embedding": {"weight": MATRIX, "indices": INDICES},
    "gelu": {"approximate": "none"},
    "hardtanh": {"min_val": -1, "max_val": 1},
    "index": {"indices": [INDICES]},
    "index_put": {"indices": [MASK], "values": SINGLE},
    "index_copy index_fill": {"index": ROWS, "source": MATRIX},
    "randint randint_like random": {"low": 0, "from": 0, "high": 2, "to": 2},
    "uniform normal_functional": {"from": 0, "to": 1, "mean": 0, "std": 1},
    "_philox_uniform _philox_normal _philox_randint": {
        "key": KEY,
        "low": 0,
        "high": 2,
        "mean": 0,
        "std": 1,
    },
    "index_select": {"index": ROWS},
    "ldexp": {"other": INDICES},
    "lerp": {"end": MATRIX, "weight": 0.5},
    "linalg_vector_norm": {"ord": 2},
    "linspace": {"start": 0, "end": 1, "steps": 4},
    "fmod remainder": {"other": 2},
    "mm": {"self": SQUARE, "mat2": SQUARE},
    "roll": {"shifts": [1], "dims": [0]},
    "_softmax": {"dim": 1},
    "softplus": {"beta": 1, "threshold": 20},
    "bitwise_not max min": {"other": None},
    "native_layer_norm _fused_rms_norm": {"input": MATRIX, "normalized_shape": [4], "eps": 0.1},
    "permute": {"dims": [1, 0]},
    "pow": {"exponent": 2},
    "repeat": {"repeats": [2, 2]},
    "scalar_tensor": {"s": 1},
    "searchsorted": {"sorted_sequence": VECTOR},
    "select select_scatter": {"index": 0, "src": VECTOR},
    "select_backward": {"grad_output": VECTOR, "input_sizes": [4, 4], "index": 0},
    "slice slice_scatter": {"step": 1},
    "slice_backward": {"grad_output": MATRIX, "input_sizes": [4, 4], "step": 1},
    "split": {"split_size": 2},
    "split_with_sizes": {"split_sizes": [1, 3]},
    "threshold_backward": {"grad_output": MATRIX, "threshold": 0},
    "transpose": {"dim0": 0, "dim1": 1},
    "_assert_async": {"self": SINGLE, "assert_msg": "failed"},
}
MAKERS = "arange empty full linspace ones rand randint randn scalar_tensor zeros".split()

INTRODUCTION = """\
# Ops

`tests/support/op_table.py` writes this page by asking the compiler.

These are the ATen ops that qfuse lowers, with the dtypes of their first operand. *Ints* are uint8
and int8 to int64, and *fp8* is `e4m3fn`, `e5m2`, their `fnuz` forms and `e8m0fnu`. What only
`mode="fast"` fuses is in brackets. PyTorch turns other ops, such as `reshape`, `to` and
`repeat_interleave`, into these. [Usage](usage.md#what-is-fused) has the limits on their other
arguments. What eager itself refuses raises.

The CPU's column leaves out one way. In the default mode, library functions such as `exp` and `sin`
are fused for f16 and bf16 too, from tables of eager's own answers.

| ops | on a CPU | on CUDA |
| --- | --- | --- |
"""


def is_lowered(op, dtype, cuda, fast):
    args = USUAL | next((more for ops, more in UNUSUAL.items() if op in ops.split()), {})
    # Nothing is tried against eager for tensors of another device than the dialect's.
    other = torch.device("cpu" if cuda else "cuda:0")
    args |= {"dtype": dtype, "self": None} if op in MAKERS else {}
    kinds = [(dtype, [4, 4]), (dtype, [4]), (dtype, []), (torch.bool, [4, 4])]
    kinds += [(torch.int64, [4, 4]), (torch.int64, [4]), (torch.uint64, [2]), (dtype, [16, 16])]
    nodes = [
        (name, (kind, other, shape, [*shape[1:], 1][: len(shape)]), ("input",))
        for name, (kind, shape) in zip(OPERANDS, kinds, strict=True)
    ]
    traits = "is_defined is_higher_order is_view may_alias mutates has_effects".split()
    traits += "may_raise draws is_pointwise".split()
    parameters = [(name, None) for name in args]
    called = _native.Op(None, None, f"aten.{op}", "", parameters, **dict.fromkeys(traits, False))
    graph = _native.Graph(
        [*nodes, (called, (dtype, other, [], []), ("call", called, (), args, False))]
    )
    host = types.SimpleNamespace(dialect=lambda _device: dialect(cuda=cuda, fast=fast))
    return not graph.survey(host)


def cell(op, cuda):
    def groups(fast):
        return [
            name
            for name, dtypes in GROUPS.items()
            if all(is_lowered(op, getattr(torch, dtype), cuda, fast) for dtype in dtypes)
        ]

    exact = groups(False)
    fast = [name for name in groups(True) if name not in exact]
    parts = ["all"] if len(exact) == len(GROUPS) else exact
    return " ".join([*parts, f"[{' '.join(fast)}]"] if fast else parts) or "none"


def page():
    ops = sorted(op[5:] for op in _native.supported_ops() if op.startswith("aten."))
    cells = {
        op: (cell(op, False), cell(op, True))
        for op in ops
        if not op.startswith(("sym_", "_philox_key"))
    }
    rows = itertools.groupby(sorted(cells, key=cells.get), key=cells.get)
    lines = sorted(f"| `{' '.join(ops)}` | {cpu} | {cuda} |\n" for (cpu, cuda), ops in rows)
    return INTRODUCTION + "".join(lines)


if __name__ == "__main__":
    PAGE.write_text(page())
