"""Writes a graph as a Python file that needs only PyTorch."""

import inspect
import sys
import textwrap
import types
from collections.abc import Sequence
from typing import Any

from torch import fx
from torch.fx.experimental.proxy_tensor import make_fx

from qfuse._base.errors import printable
from qfuse._tools.logs.dry_run import DryRun
from qfuse._tools.logs.inputs import make_tensor
from qfuse._tools.logs.prepare import Rebuilt
from qfuse._tools.logs.standins import quark_from_definition

_MAIN = """
if __name__ == "__main__":
    with torch.no_grad():
        for result in forward(*make_inputs()):
            is_tensor = isinstance(result, torch.Tensor)
            print(f"{result.dtype} {list(result.shape)}" if is_tensor else result)
"""
# Modules that register ops which `import torch` doesn't.
_REGISTRARS = {
    "torch.ops.prims.": "torch._inductor.inductor_prims",
    "torch.ops.quantized_decomposed.": "torch.ao.quantization.fx._decomposed",
}


def comments(lines: Sequence[str]) -> str:
    """Any text as comments. It starts on line 3, past where an encoding can be declared."""
    wrapped = (part for line in lines for part in textwrap.wrap(printable(line), 96))
    return "#\n#\n" + "".join(f"# {line}\n" for line in wrapped)


def function_source(graph: fx.Graph) -> tuple[list[str], str]:
    """The imports that a graph's code needs, and that code as the function `forward`."""
    code = graph.python_code("self")
    source = code.src[code.src.index("def forward") :].replace("(self, ", "(", 1)
    source = source.replace("forward(self)", "forward()", 1)
    imports = ["from math import inf, nan", "", "import torch", "from torch import device"]
    imports += [f"import {module}" for prefix, module in _REGISTRARS.items() if prefix in source]
    for name, value in code.globals.items():
        is_function = isinstance(value, types.FunctionType | types.BuiltinFunctionType)
        if is_function and name in source and value.__module__ in sys.modules:
            imports.append(f"from {value.__module__} import {value.__name__} as {name}")
    return imports, source.rstrip() + "\n"


def script(rebuilt: Rebuilt, title: str) -> str:
    imports, source = function_source(_without_quark(rebuilt))
    rows = "".join(
        f"        make_tensor({', '.join(map(repr, spec.recipe()))}, seed={seed}),\n"
        for seed, spec in enumerate(rebuilt.inputs)
    )
    parts = [
        comments([title, *rebuilt.assumed])
        + "\n".join(["", "from collections.abc import Sequence", *imports, ""]),
        source,
        inspect.getsource(make_tensor),
        f"def make_inputs():\n    return (\n{rows}    )\n",
    ]
    return "\n\n".join(parts) + "\n" + _MAIN


def _without_quark(rebuilt: Rebuilt) -> fx.Graph:
    """The graph with the definition of Quark's op written out in its place."""

    class Expander(fx.Interpreter):
        def call_function(self, target: Any, args: Any, kwargs: Any) -> Any:
            if str(target).startswith("quark."):
                return quark_from_definition(*args, *kwargs.values())
            return target(*args, **kwargs)

    if not any(str(node.target).startswith("quark.") for node in rebuilt.module.graph.nodes):
        return rebuilt.module.graph
    dry_run = DryRun(rebuilt.device)
    with dry_run.running():
        inputs = [*map(dry_run.input, rebuilt.inputs)]
    traced = make_fx(lambda *args: Expander(rebuilt.module).run(*args), tracing_mode="fake")(
        *inputs
    )
    return traced.graph
