"""The allow-list: the only functions that a call in a log can reach.

A name is checked before anything is looked up by it, since `torch.NAME` can import a module. What
is allowed is a tensor operator of PyTorch's dispatcher under any of its spellings, and a few
functions that Dynamo writes beside those.
"""

import functools
import inspect
import math
import operator
import re
from collections.abc import Callable
from typing import Any

import torch

import qfuse._torch.inductor  # noqa: F401 (It registers ops that logged graphs call.)
from qfuse._base.errors import CantRun
from qfuse._torch.ops import NATIVE_MODULES, all_op_names

_NAMESPACES = ("aten", "prims", "quantized_decomposed")
_TOUCHES_FILES = re.compile(r"from_file|save|load|_?print|.*_(file|save|load)(_.*)?", re.IGNORECASE)
# These act on the process, on autograd or on raw storage, or leave their bounds unchecked.
_BARRED = re.compile(
    r"_?backward|_?set(_|_data)?|_?resize.*|.*_resize_?|_cufft.*|_test_.*|_foobar|record_stream"
    r"|retain_grad|_?sparse_.*|_nested_.*|_reshape_alias.*|_?pin_memory|_sink_tokens|_make_token"
)
_OPERATORS = (
    "add sub mul truediv floordiv mod pow matmul neg pos abs invert and_ or_ xor lshift rshift "
    "lt le eq ne gt ge not_ getitem setitem iadd isub imul itruediv ifloordiv imod ipow iand ior "
    "ixor ilshift irshift"
)
_EXTRAS = {
    "operator": (operator, _OPERATORS),
    "math": (math, "floor ceil trunc sqrt log log2 exp pow"),
    "torch": (torch, "tensor as_tensor sym_int sym_float sym_max sym_min sym_not sym_sum unique"),
    "torch.amp.autocast_mode": (torch.amp.autocast_mode, "_enter_autocast _exit_autocast"),
}
# Modules whose functions are operators, and the prefix that the operators' names have.
_MODULES = {
    "torch": (torch, ""),
    "torch.functional": (torch.functional, ""),
    "torch.nn.functional": (torch.nn.functional, ""),
    **{name: (module, "") for name, module in NATIVE_MODULES.items()},
    "torch.linalg": (torch.linalg, "linalg_"),
    "torch.special": (torch.special, "special_"),
    "torch.fft": (torch.fft, "fft_"),
}
_METHODS = frozenset(
    (
        "float half bfloat16 double long int short char byte bool cpu cuda dim ndimension numel "
        "nelement element_size tolist new_tensor __getitem__ __setitem__ __invert__"
    ).split()
)
ATTRIBUTES = frozenset(
    "shape dtype device ndim T mT data real imag values indices min max is_cpu is_cuda is_meta "
    "is_nested is_quantized is_sparse itemsize layout nbytes requires_grad".split()
)
_CONSTANTS = (torch.dtype, torch.layout, torch.memory_format, float)


@functools.cache
def _operators() -> frozenset[str]:
    """Such as `aten.add`. TorchScript's operators on strings and files aren't the dispatcher's."""
    names = (name.split(".")[0].split("::") for name in all_op_names())
    return frozenset(
        f"{space}.{name}"
        for space, name in names
        if space in _NAMESPACES and not _BARRED.fullmatch(name) and not touches_files(name)
    )


def touches_files(name: str) -> bool:
    return _TOUCHES_FILES.fullmatch(name) is not None


def is_allowed(op: str) -> bool:
    return op in _operators()


def refusal(target: str) -> CantRun:
    parts = target.split(".")
    if any(map(touches_files, parts[-2:])):
        return CantRun(f"{target} is refused: it touches files")
    if "triton_kernel" in target:
        advice = "the log doesn't hold the Triton kernel. Use `qfuse bench` on the function"
    elif "higher_order" in parts:
        advice = "it runs graphs of its own. Use `qfuse bench` on the function"
    elif parts[0] == "self":
        advice = "the log doesn't hold that submodule. Log with TORCH_LOGS=aot_graphs"
    elif parts[:2] == ["torch", "ops"] and parts[2:3] and parts[2] not in _NAMESPACES:
        advice = (
            "it is a library's own op. Use `qfuse bench` on a function that imports the library"
        )
    elif parts[:2] == ["torch", "ops"]:
        advice = f"it isn't among the tensor ops that replay allows in torch {torch.__version__}"
    else:
        advice = (
            "it isn't on the allow-list of tensor ops. "
            "TORCH_LOGS=aot_graphs logs the ops inside a Python function"
        )
    return CantRun(f"{target} is refused: {advice}")


def resolve(target: str) -> Callable[..., Any]:
    """The function for a dotted name."""
    path, _, name = target.rpartition(".")
    found: Any = None
    if target.startswith("torch.ops."):
        found = _operator(*target.split(".", 4)[2:])
    elif not path:
        # The opcode table names a Python function without its module.
        found = _function("torch.nn.functional", name) or _function("torch", name)
    else:
        found = _function(path, name)
    if found is None:
        raise refusal(target)
    return found  # type: ignore[no-any-return]


def _operator(space: str, name: str = "", overload: str | None = None) -> Any:
    if not is_allowed(f"{space}.{name}"):
        return None
    packet = getattr(getattr(torch.ops, space), name)
    if overload is None:
        return packet
    return getattr(packet, overload) if overload in packet.overloads() else None


def _function(path: str, name: str) -> Any:
    if path in _EXTRAS and name in _EXTRAS[path][1].split():
        return getattr(_EXTRAS[path][0], name)
    if path not in _MODULES:
        return None
    module, prefix = _MODULES[path]
    found = vars(module).get(name)
    is_layer = inspect.isfunction(found) and found.__module__ == "torch.nn.functional"
    allowed = is_allowed(f"aten.{prefix}{name}") or (is_layer and not name.startswith("_"))
    return found if allowed and inspect.isroutine(found) else None


def check_method(name: str) -> None:
    if name not in _METHODS and not (is_allowed(f"aten.{name}") and hasattr(torch.Tensor, name)):
        raise refusal(name)


def constant(name: str) -> Any:
    """A dtype, a layout or a memory format by its dotted name."""
    found = vars(torch).get(name.removeprefix("torch."))
    if isinstance(found, _CONSTANTS):
        return found
    if name in ("inf", "nan", "math.inf", "math.nan"):
        return float(name.removeprefix("math."))
    raise CantRun(f"{name} is refused: it is no dtype, layout or memory format of this PyTorch")
