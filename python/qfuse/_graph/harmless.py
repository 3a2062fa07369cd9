"""The ops that can be left out if nothing reads them: they draw nothing, and raise on no value."""

import functools

import torch

from qfuse._torch.ops import overloads_of

_NAMES = frozenset(
    "to _to_copy float double half bfloat16 int long short char byte bool type type_as contiguous "
    "clone copy cat stack flatten unflatten reshape view_as expand_as chunk repeat _unsafe_view "
    "zeros ones full empty arange tensor scalar_tensor lift_fresh_copy zeros_like ones_like "
    "full_like empty_like new_zeros new_ones new_full new_empty empty_strided fill slice_scatter "
    "select_scatter constant_pad_nd pad amax amin aminmax max min argmax argmin sum mean any all "
    "mm bmm addmm matmul linear truediv invert and or xor lshift rshift getattr resized "
    "data itself _get_data_attr".split()
)
_DIVISIONS = frozenset("div floor_divide floordiv remainder mod fmod".split())


@functools.cache
def is_harmless(name: str, gives_floats: bool) -> bool:
    """`name` is that of an ATen op, a function, a method or an operator."""
    name = name.strip("_") if name.endswith("_") else name
    if name in _DIVISIONS:
        return gives_floats
    ops = overloads_of(getattr(torch.ops.aten, name, None))
    is_plain = any(torch.Tag.pointwise in op.tags or op.is_view for op in ops)
    return name in _NAMES or (is_plain and torch.Tag.nondeterministic_seeded not in ops[0].tags)
