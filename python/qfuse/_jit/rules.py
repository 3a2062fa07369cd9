"""What a call may reach and still be replayed. Anything without a rule here makes it run eagerly.

Python code is followed instruction by instruction, so the rules are about what can't be followed:
callables and objects that are written in C, and the few libraries that are taken on trust.
"""

import builtins
import collections
import contextvars
import enum
import functools
import gc
import itertools
import operator
import re
import sys
import threading
import types
import typing
import warnings
import weakref
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch

from qfuse._torch.modes import without_torch_function
from qfuse._torch.ops import NATIVE_FUNCTIONS
from qfuse._torch.tensors import TensorBase

# Stands for an entry or an attribute that isn't there.
ABSENT = NotImplemented


def _is_within(module: str | None, packages: tuple[str, ...]) -> bool:
    return f"{module}.".startswith(packages)


def _packages(names: str) -> tuple[str, ...]:
    return tuple(f"{name}." for name in names.split())


# Python code


class Trust(enum.Enum):
    # It is followed.
    NONE = enum.auto()
    # It only passes calls on, or is pure. What it calls is followed, unless it is Python's own.
    FRAME = enum.auto()
    # It logs, imports or describes the machine. Nothing that it calls is followed.
    SUBTREE = enum.auto()


_TRUSTED_SUBTREES = _packages("logging warnings _py_warnings importlib._bootstrap loguru")
_TRUSTED_FRAMES = _packages(
    "abc copy enum re typing typing_extensions importlib numpy torch.overrides torch._ops "
    "torch._library torch.library torch.utils._pytree torch._dynamo.eval_frame "
    "torch.autograd.profiler torch.utils._python_dispatch"
)
_TRUST_BY_NAME = {
    **dict.fromkeys(
        "torch.distributed.is_available torch.autograd.function.FunctionMeta.__init__ "
        "torch.cuda.is_available torch.cuda.device_count torch.cuda._lazy_init "
        "torch.cuda.get_device_capability torch.cuda.get_device_name torch.cuda.is_bf16_supported "
        "torch.cuda.get_device_properties torch.xpu.is_available torch.accelerator.is_available "
        "torch.accelerator.current_accelerator importlib.util.find_spec "
        "torch._subclasses.fake_tensor.is_fake torch.cpu.get_capabilities "
        "torch._ops._OpNamespace.__getattr__ "
        "torch._ops.OpOverloadPacket.__getattr__".split(),
        Trust.SUBTREE,
    ),
    **dict.fromkeys(
        "dataclasses._recursive_repr.<locals>.wrapper "
        "reprlib.recursive_repr.<locals>.decorating_function.<locals>.wrapper "
        "functools.cached_property.__get__ torch.nn.modules.module.Module.__getattr__ "
        "torch.utils._device.DeviceContext.__torch_function__".split(),
        Trust.FRAME,
    ),
}
# These take one attribute from `__dict__`, by the name that their caller gave.
BY_NAME = ("Module.__setattr__", "Module.register_buffer", "Module.__delattr__")
# These are trusted, but read every attribute of what they are given.
TAKES_OBJECTS_APART = ("copy", "torch.utils._pytree")
# Logging is no effect to repeat, but a program may steer by these.
LOGGER_LEVEL = ("isEnabledFor", "getEffectiveLevel", "level", "disabled")
# PyTorch's C++ looks these up on an `autograd.Function`.
CALLED_FROM_C = ("forward", "setup_context", "backward", "vjp")
# Whoever names one of these may read every attribute of an object.
READS_EVERYTHING = frozenset(
    "__reduce_ex__ __reduce__ __getstate__ __pydantic_serializer__ __pydantic_validator__".split()
)
# Calls of these take an attribute's name as their first or second argument.
TAKES_A_NAME = frozenset(["__getattribute__", "__getattr__", "__setattr__", "__delattr__"])
# These lead to state that no guard covers, whatever they are taken from.
UNGUARDED_NAMES = frozenset(
    "__globals__ __subclasses__ f_globals f_locals f_back tofile dump".split()
)
# `dict` looks these up on what it is given.
NAMED_IN_C = ("keys",)
# Of a module, these aren't followed.
IMPORT_MACHINERY = frozenset(
    "__builtins__ __spec__ __loader__ __path__ __dict__ __class__ __init__".split()
)
# NumPy's ufuncs and functions of arrays compute and do no more, unless they save or print one.
_NUMPY_CLASSES = frozenset(
    "generic dtype _DTypeMeta finfo iinfo ndarray ufunc _ArrayFunctionDispatcher".split()
)
_NUMPY_MAKERS = frozenset(
    "array asarray asanyarray ascontiguousarray arange zeros ones full eye identity isscalar "
    "issubdtype promote_types frombuffer".split()
)
_NUMPY_EFFECTS = ("save", "array2string", "array_repr", "array_str", "datetime")


def trust_in(module: str | None, name: str) -> Trust:
    if _is_within(module, _TRUSTED_SUBTREES):
        return Trust.SUBTREE
    usual = Trust.FRAME if _is_within(module, _TRUSTED_FRAMES) else Trust.NONE
    return _TRUST_BY_NAME.get(f"{module}.{name}", usual)


def is_library(module: str | None) -> bool:
    return is_standard(module) or _is_within(module, ("torch.", "qfuse."))


def is_standard(module: str | None) -> bool:
    return (module or "").partition(".")[0] in sys.stdlib_module_names


# Callables and classes that are written in C

_PURE_MODULES = _packages(
    "math cmath operator _operator itertools functools _functools collections _collections _heapq "
    "_bisect _struct _json _abc weakref _weakref typing _typing re _sre types unicodedata _string "
    "_warnings numpy torch._C._nn torch._C._linalg torch._C._special torch._C._fft "
    "torch.return_types torch._C._cpu"
)
# These reach state by a value that is computed. They have a rule only where they are called by
# name.
REFLECTION: dict[Any, str] = {
    **dict.fromkeys([getattr, hasattr, setattr, delattr], "second"),
    **dict.fromkeys([operator.attrgetter, operator.methodcaller], "first"),
    **dict.fromkeys([id, hash], "identity"),
    vars: "all",
    dir: "names",
}
_IMPURE_BUILTINS = frozenset("print input open eval exec globals breakpoint __import__".split())
_PURE_BUILTINS = {
    id(value)
    for name, value in (vars(builtins) | vars(types)).items()
    if name not in _IMPURE_BUILTINS
}
_PURE_NAMES = frozenset(
    "sys.intern sys.getrecursionlimit _contextvars.ContextVar _contextvars.Token "
    "_thread._local posix.fspath".split()
)
_PURE_TORCH = frozenset(
    # Values, and the classes whose work the recorder sees.
    "Size dtype device layout memory_format qscheme finfo iinfo TensorBase _TensorMeta "
    "_FunctionBase _FunctionMeta _VariableFunctionsClass DispatchKey DispatchKeySet "
    # What is in every key, or is the same in every call that is replayed.
    "is_grad_enabled is_inference_mode_enabled get_default_dtype is_autocast_enabled "
    "_is_any_autocast_enabled is_autocast_cpu_enabled _get_tracing_state _is_tracing "
    "_are_functorch_transforms_active unwrap_if_dead peek_interpreter_stack _is_fwd_grad_enabled "
    "_is_torch_function_mode_enabled _len_torch_function_stack _get_function_stack_at "
    "_len_torch_dispatch_stack _get_dispatch_mode _is_autocast_available "
    "_get_privateuse1_backend_name _log_api_usage_once "
    "_disabled_torch_function_impl _disabled_torch_dispatch_impl _parse_to _dispatch_keys "
    "_dispatch_has_kernel_for_dispatch_key _is_alias_of _get_data_attr _is_fake_tensor "
    "_is_functional_tensor is_functorch_wrapped_tensor _infer_size "
    # Switches that act only above the recorder. A call must leave them as it found them.
    "_set_grad_enabled _InferenceMode set_autocast_enabled set_autocast_dtype _DisableAutocast "
    "set_autocast_cache_enabled autocast_increment_nesting autocast_decrement_nesting "
    "clear_autocast_cache DisableTorchFunctionSubclass _AutoDispatchBelowAutograd "
    "_AutoDispatchBelowADInplaceOrView".split()
)
_IMPURE_TORCH = frozenset("from_numpy frombuffer from_file".split())
# The recorder's mode makes these true. That is harmless only where the mode is then called.
OVERRIDE_TESTS = (
    torch.overrides.has_torch_function,
    torch.overrides.has_torch_function_unary,
    torch.overrides.has_torch_function_variadic,
)
_SWITCH = re.compile(r"_?(get|is|are)_\w+|_cuda_(getDevice|getDeviceCount)")
# `Py_TPFLAGS_IMMUTABLETYPE`, which no class that is written in Python has.
_IMMUTABLE_TYPE = 1 << 8
_OWN_METHODS = (types.WrapperDescriptorType, types.MethodDescriptorType)
_NATIVE: weakref.WeakKeyDictionary[type, bool] = weakref.WeakKeyDictionary()
GENERATOR_METHODS = frozenset(
    "manual_seed seed initial_seed get_state set_state get_offset set_offset graphsafe_get_state "
    "graphsafe_set_state clone_state".split()
)


def name_of(thing: Any) -> str:
    module, name = getattr(thing, "__module__", None), getattr(thing, "__name__", "?")
    module = {"posix": "os", "builtins": "", "_io": "", "io": ""}.get(module or "", module)
    return f"{module}.{name}" if module else name


def is_pure(native: Any) -> bool:
    """Of a function or a class: whether it reads and changes only its arguments."""
    module, name = getattr(native, "__module__", None), getattr(native, "__name__", "")
    if any(native is other for other in REFLECTION) or is_impure_numpy(native):
        return False
    if id(native) in _PURE_BUILTINS or _is_within(module, _PURE_MODULES):
        return True
    if _is_within(module, ("torch.",)):
        is_op = getattr(NATIVE_FUNCTIONS, name, None) is native
        return name in _PURE_TORCH or (is_op and name not in _IMPURE_TORCH)
    return f"{module}.{name}" in _PURE_NAMES or name == "pybind11_object"


def is_impure_numpy(thing: Any) -> bool:
    module = getattr(thing, "__module__", None)
    if not _is_within(module, ("numpy.",)):
        return False
    name, kinds = getattr(thing, "__name__", ""), getattr(thing, "__mro__", type(thing).__mro__)
    is_known = name in _NUMPY_MAKERS or any(kind.__name__ in _NUMPY_CLASSES for kind in kinds)
    return not is_known or name.startswith(_NUMPY_EFFECTS) or "random" in f"{module}"


def _raising_filters() -> str:
    """The warning filters, as far as they decide whether a warning raises."""
    filters = [*warnings.filters]
    while filters and filters[-1][0] != "error":
        filters.pop()
    return repr(filters)


# Functions that depend on some state of Python's, each with the functions that spell that state.
STATE_READ_BY: dict[Any, list[Callable[[], Any]]] = {
    **dict.fromkeys([warnings.warn, warnings.warn_explicit], [_raising_filters]),  # noqa: RUF024
    sys.exc_info: [lambda: repr(sys.exception())],
}


def switches_read_by(function: Any) -> list[Callable[[], Any]]:
    """For a getter of one of PyTorch's global switches, functions that give all its answers."""
    if function is torch.get_autocast_dtype:
        return [functools.partial(function, device) for device in ("cpu", "cuda")]
    is_getter = _is_within(function.__module__, ("torch.",)) and _SWITCH.fullmatch(
        function.__name__
    )
    try:
        return [function] if is_getter and is_value(function()) else []
    except (TypeError, RuntimeError):  # It takes arguments.
        return []


def native_bases(kind: type) -> list[type]:
    """The classes in its ancestry that are written in C, apart from those with no state."""
    return [base for base in kind.__mro__[:-1] if _is_native(base) and base is not typing.Generic]


def _is_native(kind: type) -> bool:
    if kind.__flags__ & _IMMUTABLE_TYPE or isinstance(
        vars(kind).get("__new__"), types.BuiltinFunctionType
    ):
        return True
    if (known := _NATIVE.get(kind)) is None:
        known = _NATIVE[kind] = any(
            type(member).__name__ == "instancemethod"
            or (isinstance(member, _OWN_METHODS) and member.__objclass__ is kind)
            for member in vars(kind).values()
        )
    return known


# Objects

_VALUES = frozenset(
    [
        *(type(None), type(...), type(ABSENT), bool, int, float, str, bytes, torch.Size),
        *(torch.dtype, torch.device, torch.layout, torch.memory_format, torch.qscheme),
    ]
)
# Nothing about their instances changes, or matters.
_CONSTANT_PACKAGES = _packages(
    "logging loguru typing typing_extensions re torch._ops torch._library torch.library"
    " pydantic_core._pydantic_core qfuse._native qfuse._jit.cache"
)
_CONSTANT_CLASSES = frozenset(
    "finfo iinfo ufunc _ArrayFunctionDispatcher _VariableFunctionsClass UnionType "
    "code getset_descriptor member_descriptor _tuplegetter _abc_data DispatchKey DispatchKeySet "
    "_CudaDeviceProperties".split()
)


def is_value(thing: Any) -> bool:
    """Whether it is immutable, and told from others of its class by `==` in C."""
    return type(thing) in _VALUES


def is_spelled(thing: Any) -> bool:
    """Whether it is immutable, and told from others of its class by its `repr`."""
    kind = type(thing)
    return kind in (complex, range) or (
        kind.__module__ == "numpy" and any(base.__name__ == "generic" for base in kind.__mro__)
    )


def is_constant(thing: Any) -> bool:
    kind = type(thing)
    is_known = kind.__module__.partition(".")[0] in ("torch", "numpy") or is_standard(
        kind.__module__
    )
    return (
        is_constant_class(kind)
        or kind.__module__ == "numpy.dtypes"
        or issubclass(kind, types.GenericAlias)
        or (is_known and kind.__name__ in _CONSTANT_CLASSES)
    )


def is_immutable(thing: Any) -> bool:
    """Whether a replay can give the very object that the recorded call gave."""
    is_shared = isinstance(thing, type | enum.Enum | types.ModuleType)
    return is_shared or is_value(thing) or is_spelled(thing) or is_constant(thing)


def is_constant_class(kind: type) -> bool:
    return _is_within(kind.__module__, _CONSTANT_PACKAGES)


def is_fixed_class(kind: type) -> bool:
    """Whether its attributes need no guard: it is written in C, or its code is taken on trust."""
    return (
        kind is object
        or _is_native(kind)
        or _is_within(kind.__module__, _TRUSTED_FRAMES + _TRUSTED_SUBTREES)
    )


def is_capsule(holder: Any) -> bool:
    """A function from pybind11 is a method of such an object."""
    return type(holder).__name__ == "PyCapsule" or "pybind11" in type(holder).__name__


class Part(NamedTuple):
    """Something that an object holds apart from its `__dict__`."""

    name: str
    read: Callable[[Any], Any]
    # It takes the object and a new value. Without it, a change can't be repeated.
    write: Callable[[Any, Any], None] | None = None


def attributes(*names: str) -> list[Part]:
    return [Part(name, operator.attrgetter(name)) for name in names]


def _members(kind: Any, extend: Callable[[Any, Any], None]) -> Part:
    def refill(container: Any, members: Any) -> None:
        kind.clear(container)
        extend(container, members)

    return Part(kind.__name__, lambda x: (*kind.__iter__(x),), refill)


def _set_cell(cell: Any, value: Any) -> None:
    if value is ABSENT:
        del cell.cell_contents
    else:
        cell.cell_contents = value


def _layout_of_subclass(tensor: torch.Tensor) -> str:
    with without_torch_function():
        layout = tensor.shape, tensor.stride(), tensor.storage_offset()
        return repr((layout, tensor.dtype, tensor.device, tensor.requires_grad))


CELL = Part("a closure's variable", operator.attrgetter("cell_contents"), _set_cell)
LIST = _members(list, list.extend)
# An `OrderedDict` keeps an order of its own beside that of its entries.
ORDER = Part("order", lambda x: (*collections.OrderedDict.__iter__(x),))
LOGGER = Part(
    "a logger's level",
    lambda x: repr((x.level, x.getEffectiveLevel(), x.disabled, x.manager.disable)),
)
ATTRIBUTE_COUNT = Part("which attributes there are", lambda x: len(vars(x)))
SUBCLASS_LAYOUT = Part("a tensor's layout", _layout_of_subclass)
FUNCTION_PARTS = attributes(
    *"__code__ __defaults__ __kwdefaults__ __closure__ __name__ __qualname__ __module__ __doc__ "
    "__annotations__".split()
)
_SPELLING = [Part("a number", repr)]

# By a class that is written in C, all that its instances hold. Dicts, lists and tuples come apart.
PARTS: dict[Any, Sequence[Part]] = {
    **dict.fromkeys([dict, list, tuple, collections.OrderedDict, TensorBase], ()),
    **dict.fromkeys([types.SimpleNamespace, threading.local, types.FunctionType], ()),
    **{kind: [Part("a value", kind.__repr__)] for kind in (int, float, str, bytes, complex)},
    collections.defaultdict: attributes("default_factory"),
    set: [_members(set, set.update)],
    frozenset: [Part("set", tuple)],
    collections.deque: [
        _members(collections.deque, collections.deque.extend),
        *attributes("maxlen"),
    ],
    slice: attributes("start", "stop", "step"),
    types.CellType: [CELL],
    types.MethodType: attributes("__self__", "__func__"),
    types.BuiltinMethodType: attributes("__self__", "__name__"),
    types.MethodWrapperType: attributes("__self__", "__name__"),
    types.MappingProxyType: [Part("a mapping", lambda proxy: gc.get_referents(proxy)[0])],
    functools.partial: attributes("func", "args", "keywords"),
    property: attributes("fget", "fset", "fdel"),
    staticmethod: attributes("__func__"),
    classmethod: attributes("__func__"),
    weakref.ref: [Part("a weak reference", weakref.ref.__call__)],
    contextvars.ContextVar: [Part("a context variable", contextvars.ContextVar.get)],
    **dict.fromkeys(
        [operator.itemgetter, operator.attrgetter, operator.methodcaller],
        (Part("an operator", repr),),
    ),
}
# It makes no difference whether two of these are the same object.
INTERCHANGEABLE = (
    *(tuple, frozenset, slice, int, float, str, bytes, complex, weakref.ref),
    *(types.MethodType, types.BuiltinMethodType, types.MethodWrapperType),
)
CACHED_FUNCTION: Any = type(functools.cache(len))


def parts_of(thing: Any) -> Sequence[Part] | None:
    """`None` means that there is no rule for it."""
    if is_spelled(thing):
        return _SPELLING
    natives = native_bases(type(thing))
    return next((PARTS[base] for base in natives if base in PARTS), None if natives else [])


def slots_of(kind: type) -> list[Part]:
    def part(name: str, slot: Any) -> Part:
        def write(holder: Any, value: Any) -> None:
            slot.__delete__(holder) if value is ABSENT else slot.__set__(holder, value)

        return Part(name, slot.__get__, write)

    return [
        part(name, member)
        for base in kind.__mro__
        if "__slots__" in vars(base)
        for name, member in vars(base).items()
        if isinstance(member, types.MemberDescriptorType)
    ]


def cached_by(cache: Any) -> list[tuple[Any, Any]]:
    """The keys and results that an `lru_cache` holds."""
    held = [x for x in gc.get_referents(cache) if x is not type(cache)]
    if cache.cache_parameters()["maxsize"] is None:
        return [*next(x for x in held if type(x) is dict and x is not vars(cache)).items()]
    # One with a limit shows each entry as its key, its result and the class of its link.
    links = zip(held[::3], held[1::3], held[2::3], strict=False)
    return [
        (key, result) for key, result, _ in itertools.islice(links, cache.cache_info().currsize)
    ]


def why_unguarded(thing: Any) -> str:
    """For a callable, a class or an object that has no rule."""
    if thing is sys.modules:
        return "it uses `sys.modules`"
    named = thing if isinstance(thing, type) or hasattr(thing, "__qualname__") else type(thing)
    kinds = getattr(named, "__mro__", [named])
    if any(_is_within(getattr(k, "__module__", ""), ("numpy.random.", "_random.")) for k in kinds):
        return "it draws from Python's or NumPy's random module"
    if named is torch.Generator:
        return "it makes a random generator of its own"
    if name_of(named) == "numpy.ndarray":
        return "it uses a NumPy array"
    if named is thing:
        return f"it uses `{name_of(named)}`, which a replay can't repeat or check"
    return f"it uses a `{name_of(named)}` object, whose changes can't be seen"
