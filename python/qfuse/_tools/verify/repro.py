"""Writes a cut-down graph as a script for a bug report, on the least data that shows the fault."""

import base64
import textwrap
import zlib
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor

from qfuse._graph.nodes import op_name, source_line
from qfuse._tools.logs.script import comments, function_source
from qfuse._tools.measure.backends import settings_of
from qfuse._tools.verify.cut import Cut
from qfuse._torch.compare import RAW, count_differing

# Enough elements for a vector loop, and the most that are written out as numbers.
_LANES, _LISTED = 64, 4096

_MAIN = """

def bits(x):
    return x.view({{1: torch.uint8, 2: torch.int16, 4: torch.int32, 8: torch.int64}}[x.itemsize])


if __name__ == "__main__":
    (expected,) = forward(*inputs)
    (actual,) = torch.compile(forward, {settings})(*inputs)
    differs = bits(actual) != bits(expected)
    differs &= ~(actual.double().isnan() & expected.double().isnan())
    print("torch", torch.__version__)
    print(f"{{int(differs.sum())}} of {{differs.numel()}} elements differ")
    for index in map(tuple, differs.nonzero()[:1].tolist()):
        for name, x in (("eager", expected[index]), ("compiled", actual[index])):
            print(f"{{name:>8}} at {{index}}:", x.item(), hex(int(bits(x)) % 256**x.itemsize))
    raise SystemExit(1 if differs.any() else 0)
"""
_DECODE = """

def decoded(text, dtype):
    return torch.frombuffer(bytearray(zlib.decompress(base64.b64decode(text))), dtype=dtype)
"""


def _smaller(cut: Cut, index: list[int]) -> Iterator[list[Tensor]]:
    shape = cut.eager().shape
    tags = [
        getattr(node.target, "tags", ()) for node in cut.calls if op_name(node) != "aten._to_copy"
    ]
    if all(torch.Tag.pointwise in tag for tag in tags):
        picked = (x.expand(shape)[tuple(index)].expand(_LANES).clone() for x in cut.inputs)
        yield [one if x.dim() else x for one, x in zip(picked, cut.inputs, strict=True)]
    if index and shape[0] > 2:
        row = min(index[0], shape[0] - 2)
        yield [x[row : row + 2].clone() if x.shape[:1] == shape[:1] else x for x in cut.inputs]


def _shrunk(cut: Cut, index: list[int], backend: Any) -> Cut:
    for inputs in _smaller(cut, index):
        smaller = Cut(cut.graph, inputs)
        try:
            expected = smaller.eager()
        except (RuntimeError, IndexError):  # A view in the graph names the old sizes.
            continue
        if count_differing(smaller.compiled(backend) or [expected], [expected]):
            return smaller
    return cut


def _literal(x: Tensor) -> str:
    """An expression for a tensor with the same bits and strides."""
    span = 1 + sum((size - 1) * step for size, step in zip(x.shape, x.stride(), strict=True))
    flat = x.as_strided([span if x.numel() else 0], [1]).cpu()
    if len(flat) > _LISTED or x.is_complex() or x.dtype == torch.float4_e2m1fn_x2:
        text = base64.encodebytes(zlib.compress(_bytes_of(flat), 1)).decode()
        made = f'decoded("""\n{text}""", {x.dtype})'
    elif len(flat) > 1 and (flat.view(RAW[x.itemsize]) == flat.view(RAW[x.itemsize])[0]).all():
        made = f"torch.tensor([{flat[0].item()!r}] * {len(flat)}, dtype={x.dtype})"
    else:
        numbers = textwrap.fill(repr(flat.tolist()), 96, subsequent_indent=" " * 8)
        made = f"torch.tensor({numbers}, dtype={x.dtype})"
    made += "" if x.is_cpu else f".to({str(x.device)!r})"
    is_flat = x.shape == flat.shape and x.stride() == (1,)
    return made if is_flat else f"{made}.as_strided({tuple(x.shape)}, {x.stride()})"


def _bytes_of(flat: Tensor) -> bytes:
    buffer = bytearray(flat.nbytes)
    torch.frombuffer(buffer, dtype=flat.dtype).copy_(flat)
    return bytes(buffer)


def script(cut: Cut, index: list[int], backend: Any) -> str:
    cut = _shrunk(cut, index, backend)
    name = backend if isinstance(backend, str) else getattr(backend, "__name__", "inductor")
    settings = ", ".join(f"{key}={value!r}" for key, value in settings_of(name).items())
    lines = dict.fromkeys(str(line) for node in cut.calls if (line := source_line(node)))
    title = f"With torch {torch.__version__}, {name} and eager give different bits for this graph."
    imports, source = function_source(cut.graph)
    inputs = "".join(f"    {_literal(x)},\n" for x in cut.inputs)
    decodes = "decoded(" in inputs
    head = comments([title, *(["It is cut from:", *lines] if lines else [])])
    head += "\n".join(["", *(["import base64", "import zlib"] * decodes), *imports])
    body = f"{head}\n\n\n{source}{_DECODE * decodes}\n\ninputs = [\n{inputs}]\n"
    return body + _MAIN.format(settings=settings)
