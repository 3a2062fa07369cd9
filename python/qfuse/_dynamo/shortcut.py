"""Calls a graph that is only kernels without AOTAutograd's wrappers, where they have nothing to do.

On one token they take longer than the kernel.
"""

from collections.abc import Callable
from typing import Any

from torch.fx import GraphModule, Node

from qfuse._runtime.program import Program
from qfuse._torch.fakes import FakeTensor


def shortened(
    compiled: Callable[..., Any], module: GraphModule, program: Program, traced: Any
) -> Callable[..., Any]:
    """`compiled`, which AOTAutograd made of `module` for inference, around `program`.

    `traced` is its record of what the graph does, which includes no write to an input.
    """
    if not program.is_only_kernels or not _only_forwards(module, program, traced):
        return compiled
    run_kernels = program.run_kernels

    def run(*args: Any) -> Any:
        results = run_kernels(args)
        return compiled(*args) if results is None else results

    return run


def _only_forwards(module: GraphModule, program: Program, traced: Any) -> bool:
    """Whether the wrappers pass the inputs and the results through as they are."""
    results: Any = module.graph.output_node().args[0]
    inputs, own = sum(n.op == "placeholder" for n in program.nodes), program.nodes[-1].args[0]
    return (
        len(module.graph.find_nodes(op="placeholder")) == inputs
        and len(results) == len(own)  # type: ignore[arg-type]
        and all(isinstance(node, Node) for node in results)
        # A tensor subclass would have to be put together again.
        and all(type(node.meta.get("example_value")) is FakeTensor for node in results)
        and not any(each.mutates_metadata for each in traced.input_info)
        and all(each.output_type.name == "non_alias" for each in traced.output_info)
        # Such results are marked, so that the next graph is traced with symbolic sizes too.
        and not traced.dynamic_outputs
        and traced.grad_enabled_mutation is None
    )
