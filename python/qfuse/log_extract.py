"""The functions of `torch.utils.jit.log_extract`, with the same signatures, and `run_qfuse`.

They take the TorchScript IR that `PYTORCH_JIT_LOG_LEVEL=">>tensorexpr_fuser"` logs. Times are in
milliseconds. The `qfuse` command reads these logs too, and every other kind.
"""

import contextlib
import json
import os
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch

from qfuse import _native
from qfuse._base.errors import CantRun
from qfuse._base.quiet import filtered_warnings
from qfuse._runtime.observer import Observer
from qfuse._tools.logs import torchscript
from qfuse._tools.logs.dry_run import check_memory, memory_limit
from qfuse._tools.logs.inputs import TensorSpec, make_inputs, row_major
from qfuse._tools.logs.logged import Graph
from qfuse._tools.logs.overrides import Overrides
from qfuse._tools.logs.prepare import prepare
from qfuse._tools.logs.roles import usual_bounds
from qfuse._tools.measure import timing
from qfuse._tools.measure.backends import compiled_with
from qfuse._torch.compare import count_differing
from qfuse._torch.copies import copied
from qfuse._torch.torchscript import (
    erase_shapes,
    function_from_graph,
    fuser,
    has_llvm,
    parse_ir,
    set_fusion_strategy,
    swap_optimizing,
)

__all__ = [
    "extract_ir",
    "load_graph_and_inputs",
    "make_tensor_from_type",
    "no_fuser",
    "run_baseline_no_fusion",
    "run_nnc",
    "run_nvfuser",
    "run_qfuse",
    "run_test",
    "time_cpu",
    "time_cuda",
]

_NUMBERS = {"FloatType": 0.5, "IntType": 1, "BoolType": True, "NumberType": 1}


def extract_ir(filename: str | os.PathLike[str]) -> list[str]:
    """The text of each `<GRAPH_EXPORT>` block of a log."""
    try:
        return _native.extract_torchscript(filename)
    except _native.LogError:
        os.stat(filename)  # A missing file is an OSError.
        raise


def make_tensor_from_type(inp_type: torch.TensorType) -> torch.Tensor:
    """A tensor of seeded values."""
    shape, dtype = inp_type.sizes(), inp_type.dtype()
    if shape is None or dtype is None:
        raise ValueError(f"the type {inp_type} lacks its sizes or its dtype")
    strides = inp_type.strides() or row_major(shape)
    spec = TensorSpec("", shape, strides, dtype, str(inp_type.device() or "cpu"))
    check_memory(spec.span() * dtype.itemsize, memory_limit(torch.device(spec.device)))
    spec.bounds = usual_bounds(spec)
    return make_inputs([spec])[0]  # type: ignore[no-any-return]


def _read(ir: str) -> Graph:
    graphs = _native.read_log_text(ir)
    if len(graphs) != 1 or (graph := json.loads(graphs[0]))["kind"] != "torchscript":
        raise ValueError("ir must be the text of one TorchScript graph")
    return graph  # type: ignore[no-any-return]


def _load(ir: str) -> Any:
    _read(ir)  # Its limits keep PyTorch's recursive parser within the stack.
    try:
        graph = parse_ir(ir, parse_tensor_constants=True)
    except RuntimeError as error:
        raise ValueError(f"TorchScript can't parse this IR: {error}") from None
    torchscript.check_allowed(graph)
    graph.makeMultiOutputIntoTuple()
    return graph


def _function(graph: Any) -> Any:
    function = function_from_graph("forward", graph)
    erase_shapes(function.graph)
    return function


def load_graph_and_inputs(ir: str) -> tuple[Any, list[Any]]:
    """The graph as a TorchScript function, and seeded inputs that suit it.

    Raises `ValueError` if the graph calls anything but tensor ops.
    """
    graph, logged = _load(ir), _read(ir)
    try:
        specs = {spec.name: spec for spec in prepare(logged, Overrides()).inputs}
    except CantRun:
        # TorchScript can run what a rebuilt graph can't, such as a branch.
        specs = {}
    inputs = []
    for value, item in zip(graph.inputs(), logged["inputs"], strict=True):
        kind = value.type().kind()
        if kind != "TensorType" and kind not in _NUMBERS:
            raise NotImplementedError(f"there is no default value for the type {value.type()}")
        known = specs.get(item["name"], _NUMBERS.get(kind))
        inputs.append(make_tensor_from_type(value.type()) if known is None else known)
    return _function(graph), [*make_inputs(inputs)]


def _time(fn: Callable[..., Any], inputs: Sequence[Any], runs: int, device: torch.device) -> float:
    if runs < 1:
        raise ValueError(f"test_runs must be at least 1, not {runs}")
    seconds, _ = timing.wall_seconds(lambda: [fn(*inputs) is None for _ in range(runs)], device)
    return seconds / runs * 1e3


def _device_of(inputs: Sequence[Any]) -> torch.device:
    on_gpu = (x.device for x in inputs if isinstance(x, torch.Tensor) and x.is_cuda)
    return next(on_gpu, torch.device("cpu"))


def time_cpu(fn: Callable[..., Any], inputs: Sequence[Any], test_runs: int) -> float:
    """The mean time of a call."""
    return _time(fn, inputs, test_runs, torch.device("cpu"))


def time_cuda(fn: Callable[..., Any], inputs: Sequence[Any], test_runs: int) -> float:
    """The mean time of a call, up to the end of its work on the GPU."""
    if not torch.cuda.is_available():
        raise RuntimeError("PyTorch finds no CUDA device")
    device = _device_of(inputs)
    return _time(fn, inputs, test_runs, device if device.type == "cuda" else torch.device("cuda"))


def _warm_and_time(
    fn: Callable[..., Any], inputs: Sequence[Any], warmup_runs: int = 10, test_runs: int = 20
) -> float:
    for _ in range(warmup_runs):
        fn(*inputs)
    return _time(fn, inputs, test_runs, _device_of(inputs))


def run_test(
    ir: str, inputs: Sequence[Any], *, warmup_runs: int = 10, test_runs: int = 20
) -> float:
    """The time of the graph under TorchScript's current settings."""
    return _warm_and_time(_function(_load(ir)), inputs, warmup_runs, test_runs)


@contextlib.contextmanager
def no_fuser(*args: Any, **kwargs: Any) -> Iterator[None]:
    """Turns TorchScript's optimizer off."""
    before = swap_optimizing(False)
    try:
        yield
    finally:
        swap_optimizing(before)


def run_baseline_no_fusion(ir: str, inputs: Sequence[Any]) -> float:
    with no_fuser():
        return run_test(ir, inputs)


def run_nnc(ir: str, inputs: Sequence[Any], dynamic: bool) -> float:
    """Raises `RuntimeError` for CPU inputs if this PyTorch has no NNC code generator for them."""
    if _device_of(inputs).type == "cpu" and not has_llvm():
        raise RuntimeError(
            f"NNC can't fuse on a CPU: torch {torch.__version__} was built without LLVM"
        )
    with filtered_warnings("ignore"):  # These are deprecated, as all of TorchScript is.
        before = set_fusion_strategy([("DYNAMIC" if dynamic else "STATIC", 10)])
        try:
            with fuser("fuser1"):
                return run_test(ir, inputs)
        finally:
            set_fusion_strategy(before)


def run_nvfuser(ir: str, inputs: Sequence[Any]) -> float:
    """Raises `RuntimeError`: no PyTorch that qfuse supports has nvFuser in TorchScript."""
    raise RuntimeError(
        f"torch {torch.__version__} has no nvFuser in TorchScript, so there is nothing to time. "
        "Use run_nnc or run_qfuse"
    )


def run_qfuse(ir: str, inputs: Sequence[Any]) -> float:
    """The time of the graph through `torch.compile(backend="qfuse")`, once its bits are checked."""
    graph = _read(ir)
    if len(inputs) != len(graph["inputs"]):
        raise ValueError(f"the graph takes {len(graph['inputs'])} inputs, not {len(inputs)}")
    given = {item["name"]: value for item, value in zip(graph["inputs"], inputs, strict=True)}
    tensors = {name: x for name, x in given.items() if isinstance(x, torch.Tensor)}
    overrides = Overrides(
        device=str(_device_of(inputs)),
        shapes={name: tuple(x.shape) for name, x in tensors.items()},
        dtypes={name: str(x.dtype).removeprefix("torch.") for name, x in tensors.items()},
        numbers={name: x for name, x in given.items() if name not in tensors},
    )
    rebuilt = prepare(graph, overrides)
    args = [given[spec.name] for spec in rebuilt.inputs]
    compiled = compiled_with(rebuilt.module, "qfuse")
    with torch.no_grad():
        with torch.random.fork_rng([rebuilt.device] * (rebuilt.device.type == "cuda")):
            expected = rebuilt.module(*copied(args))
        with Observer() as observer:
            differing = count_differing(compiled(*copied(args)), expected)
        if differing or not observer.graphs:
            cause = (
                f"{differing:,} elements differ from eager's"
                if differing
                else "nothing was compiled"
            )
            raise RuntimeError(f"qfuse has no time for this graph: {cause}")
        return _warm_and_time(compiled, args)
