"""Loads a user's function, and makes inputs for it."""

import contextlib
import importlib.machinery
import importlib.util
import inspect
import linecache
import operator
import os
import sys
from collections.abc import Callable
from typing import Any

import torch

from qfuse._base.errors import BadInput, describe
from qfuse._cli.subjects import TensorArgument, UserFunction
from qfuse._tools.logs.dry_run import check_memory, memory_limit
from qfuse._tools.logs.inputs import TensorSpec, make_inputs, row_major
from qfuse._tools.logs.roles import Roles
from qfuse._tools.measure.backends import uncompiled
from qfuse._torch.modes import TorchDispatchMode


def load(function: UserFunction) -> Callable[..., Any]:
    path = os.path.abspath(function.path)
    name = os.path.splitext(os.path.basename(path))[0]
    name = name if name.isidentifier() and name not in sys.modules else "qfuse_subject"
    loader = importlib.machinery.SourceFileLoader(name, path)
    spec = importlib.machinery.ModuleSpec(name, loader, origin=path)
    module = sys.modules[name] = importlib.util.module_from_spec(spec)
    module.__file__ = path
    sys.path.insert(0, os.path.dirname(path))
    try:
        if function.source is None:
            loader.exec_module(module)
        else:
            lines = function.source.splitlines(keepends=True)
            linecache.cache["<stdin>"] = (len(function.source), None, lines, "<stdin>")
            exec(compile(function.source, "<stdin>", "exec"), vars(module))
    except (Exception, SystemExit) as error:
        raise BadInput(f"importing {function.path} fails: {describe(error)}") from None
    try:
        found = operator.attrgetter(function.name)(module)
    except AttributeError:
        raise BadInput(f"{function.path} has no {function.name}") from None
    if not callable(found) or isinstance(found, type):
        raise BadInput(f"{function.name} is neither a function nor an instance of a module")
    # Of a function that is compiled already, "eager" would be that back end.
    return uncompiled(found)  # type: ignore[no-any-return]


def _parameter_names(fn: Callable[..., Any], function: UserFunction) -> list[str]:
    count = len(function.arguments)
    try:
        signature = inspect.signature(getattr(fn, "forward", fn))
    except ValueError:
        return [""] * count
    try:
        return [*signature.bind(*function.arguments).arguments, *[""] * count][:count]
    except TypeError as error:
        raise BadInput(
            f"{function.name}{signature} can't take {count} arguments ({error}). "
            "Give each with --input, like --input 4096x8192:bf16"
        ) from None


def describe_inputs(
    fn: Callable[..., Any], function: UserFunction, device: torch.device
) -> list[Any]:
    """The arguments, with each tensor described. Its values suit what the function does with it."""
    specs = [
        TensorSpec(name, a.shape, row_major(a.shape), getattr(torch, a.dtype), str(device))
        if isinstance(a, TensorArgument)
        else a
        for name, a in zip(_parameter_names(fn, function), function.arguments, strict=True)
    ]
    tensors = [spec for spec in specs if isinstance(spec, TensorSpec)]
    check_memory(sum(spec.span() * spec.dtype.itemsize for spec in tensors), memory_limit(device))
    # This call is on real tensors, since a function may keep what it makes. Their values are safe.
    for spec in tensors:
        spec.bounds = (1, 1) if spec.dtype.is_floating_point else (0, 0)
    args, watcher = make_inputs(specs), _Watcher()
    for spec, arg in zip(specs, args, strict=True):
        if isinstance(spec, TensorSpec):
            watcher.roles.watch(arg, spec)
    # If it fails, the next call has better values, and reports a real fault.
    with contextlib.suppress(Exception), torch.no_grad(), watcher:
        fn(*args)
    watcher.roles.settle()
    return specs


class _Watcher(TorchDispatchMode):
    def __init__(self) -> None:
        super().__init__()
        self.roles = Roles()

    def __torch_dispatch__(self, op: Any, _types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = None
        try:
            result = op(*args, **(kwargs or {}))
        finally:
            # An op that refuses its arguments still tells what they are for.
            self.roles.see(op, args, kwargs or {}, result)
        return result
