"""The modes that watch a call run, and put each ATen op and each read of a value on a tape."""

import contextlib
import functools
import sys
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
from torch import Tensor, fx
from torch.overrides import TorchFunctionMode

from qfuse._graph import mutation
from qfuse._graph.limits import Obstacle, Unrecordable
from qfuse._graph.masks import Picks
from qfuse._graph.nodes import PLAIN, traced
from qfuse._graph.registry import is_defined
from qfuse._graph.tape import Tape, Value
from qfuse._graph.tensor_methods import OPAQUE_TENSOR_METHODS, TENSOR_METADATA
from qfuse._torch.modes import (
    TorchDispatchMode,
    has_function_mode,
    pop_function_mode,
    push_function_mode,
    top_function_mode,
    without_dispatch_modes,
    without_torch_function,
)
from qfuse._torch.ops import (
    HigherOrderOperator,
    OpOverload,
    composite_kernel,
    dispatch_key_of,
    has_kernel_for,
    is_dispatched,
    named_arguments,
    schema_of,
)
from qfuse._torch.tensors import identity_of
from qfuse._torch.trees import tensors_in, tree_leaves

aten = torch.ops.aten

# These read the values of tensors in a list, or in a later argument, and no op shows it.
_BUILDERS = frozenset("tensor as_tensor asarray new_tensor".split())
# These say nothing that a tensor's type and layout don't.
_INERT = frozenset(["_has_compatible_shallow_copy_type", "is_same_size"])
_WATCHED = frozenset(
    [*OPAQUE_TENSOR_METHODS, *_BUILDERS, "tolist", "tensor_split", "storage_offset"]
)
_MOST_CHECKED = 4096
_CONVERSIONS = frozenset("to type type_as half bfloat16 double".split())


class Mismatch(Exception):
    """A value that Python read isn't the one that it read when it was recorded."""

    def __init__(self, line: Any) -> None:
        self.line = line


class Expectation:
    """A call in the graph that stops the replay, unless a value is spelled as it was."""

    __name__ = "expect"

    def __init__(self, value: Any, line: Any) -> None:
        self.spelling, self.line = repr(value), line

    def __call__(self, value: Any) -> None:
        if repr(value) != self.spelling:
            raise Mismatch(self.line)


def tolist(tensor: Tensor) -> Any:
    return tensor.tolist()


def storage_offset(tensor: Tensor) -> Any:
    return tensor.storage_offset()


def shape(tensor: Tensor) -> Any:
    return tensor.shape


@functools.cache
def _is_composite(op: Any, device: str) -> bool:
    """In inference mode, nothing above the mode has taken such an op apart.

    An op may have a kernel of its own, with other bits, on only some devices.
    """
    has = functools.partial(has_kernel_for, op.name())
    is_known = is_dispatched(op.name())
    own = dispatch_key_of(device)
    return is_known and has("CompositeImplicitAutograd") and not has(own)


class Recorder:
    def __init__(self, admit: Callable[[Tensor], bool]) -> None:
        self.tape = Tape(admit)
        self.picks = Picks(self.tape)
        # Once there is one, the tape is good only for undoing the call's writes.
        self.obstacle: Obstacle | None = None
        # The tensors that Python handed to PyTorch, and the inputs whose `.data` it set.
        self.touched: set[int] = set()
        self.rebound: dict[int, tuple[Tensor, Tensor]] = {}
        # Each random generator that may have been drawn from, with its state before that.
        self.rewinds: dict[int, tuple[Any, Tensor]] = {}
        # Whether it is a backward pass that nobody has asked for, which must stop short of any
        # effect.
        self.is_speculative = False
        # Whether an op has done something that can't be taken back, and so mustn't be done twice.
        self.has_acted = self.calls_libraries = False
        # The nodes that such a pass reads from tensors that need a gradient.
        self.differentiable: set[fx.Node] = set()
        # The inputs that autocast has cast.
        self.autocast_inputs: list[Tensor] = []
        # The function that is running, and the number of ops so far.
        self.function, self.ops = "", 0
        # A tensor subclass whose ops are recorded as a plain tensor's are.
        self.own_class: type | None = None
        self._functions: _Functions | None = None

    @contextlib.contextmanager
    def recording(self) -> Iterator[None]:
        with self.seeing_functions(), self.seeing_ops():
            yield

    def seeing_ops(self) -> TorchDispatchMode:
        return _Ops(self)

    @contextlib.contextmanager
    def seeing_functions(self) -> Iterator[None]:
        self._functions = _Functions(self)
        try:
            push_function_mode(self._functions)
            yield
        finally:
            self.stop_seeing_functions()
            self._functions = None

    def stop_seeing_functions(self) -> None:
        """Some of PyTorch's layers take another way while any such mode is active."""
        if self._functions and top_function_mode() is self._functions:
            pop_function_mode()

    def refuse(self, obstacle: Obstacle) -> None:
        self.obstacle = self.obstacle or obstacle
        if self.is_speculative:
            raise Unrecordable(obstacle.reason, obstacle.line)

    def step(self, what: Any) -> None:
        """Hears of what the call is about to do, such as a function of PyTorch's."""

    def guarded(self, work: Callable[..., Any], *args: Any) -> Any:
        try:
            return work(*args)
        except Unrecordable as error:
            self.refuse(error.obstacle)
            return None

    def run(self, op: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
        self.ops += 1
        if isinstance(op, HigherOrderOperator):
            self.refuse(Obstacle(f"it calls {op.name()}, which hides its ops", self.tape.line()))
            return op(*args, **kwargs)
        if op is aten.lift_fresh.default:
            self.guarded(self.tape.constant, args[0])
            return args[0]
        if op.namespace in ("profiler", "prim") or op.overloadpacket.__name__ in _INERT:
            return op(*args, **kwargs)
        before = self.guarded(self._before, op, args, kwargs)
        try:
            result = self.execute(op, args, kwargs)
        except Exception:
            self.obstacle = self.obstacle or Obstacle(
                f"{op} raises", self.tape.line(), passing=True
            )
            raise
        if before is not None:
            self.guarded(self._after, op, args, before, result)
        return result

    def execute(self, op: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
        return mutation.run_counted(op, args, kwargs)

    def _before(self, op: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
        nodes, written = self.tape.nodes_for((args, kwargs)), []
        if names := mutation.written_by(op):
            named = named_arguments(op, args, kwargs)
            written = [x for name in names for x in tree_leaves(named.get(name)) if x is not None]
        if self.is_speculative and any(
            self.tape.value(x).storage.outer is not None for x in written
        ):
            raise Unrecordable("it writes to an input", self.tape.line())
        self.calls_libraries |= _is_unknown(op) or _acts_beyond_tensors(op)
        if _acts_beyond_tensors(op):
            self.has_acted = True
            if self.is_speculative:
                raise Unrecordable(f"it calls {op}, which has an effect", self.tape.line())
        if op is aten._to_copy.default and self.function not in _CONVERSIONS:
            self.autocast_inputs += [args[0]] * (self.tape.value(args[0]).storage.outer is args[0])
        if torch.Tag.inplace_view not in op.tags or "resize" in op.name():
            for tensor in written:
                self.tape.before_write(tensor)
        if torch.Tag.nondeterministic_seeded in op.tags:
            self._save_generators(tree_leaves((args, kwargs)))
        if op.namespace == "c10d" or any(isinstance(x, torch.ScriptObject) for x in args):
            raise Unrecordable(f"it calls {op}, which acts beyond its tensors", self.tape.line())
        return *nodes, written

    def _save_generators(self, args: list[Any]) -> None:
        given = [x for x in args if isinstance(x, torch.Generator)]
        for generator in (*given, torch.default_generator, *torch.cuda.default_generators):
            self.rewinds.setdefault(identity_of(generator), (generator, generator.get_state()))

    def _after(self, op: Any, given: Sequence[Any], before: Any, result: Any) -> None:
        (args, kwargs, written), tape = before, self.tape
        if self.is_speculative:
            self._note_differentiable(given)
        if written:
            self._write(op, given, args, kwargs, written, result)
        elif op.is_view or op is aten._unsafe_view.default:
            self._view(op, tape.value(given[0]), given, kwargs, result)
        else:
            node = tape.emit(op, args, kwargs, result)
            if isinstance(result, tuple | list):
                for index, part in enumerate(result):
                    self._take(op, tape.item(node, index), part, given)
            else:
                self._take(op, node, result, given)

    def _note_differentiable(self, given: Sequence[Any]) -> None:
        """Marks the saved values through which a second derivative would go."""
        for tensor in tensors_in(given):
            if tensor.requires_grad:
                self.differentiable.add(self.tape.nodes_for(tensor))

    def _take(self, op: Any, node: fx.Node, result: Any, given: Sequence[Any]) -> None:
        if isinstance(result, Tensor):
            self.tape.own(result, node)
            if has_data_dependent_shape(op, given):
                size = self.tape.emit(shape, [node])
                checks = [size, self.expect(size, result.shape)]
                if op is aten.index.Tensor and self.function == "__getitem__":
                    self.picks.checks[node] = checks
        elif isinstance(result, list | tuple):
            raise Unrecordable(f"{op} gives lists of tensors", self.tape.line())
        elif result is not None:
            self.expect(node, result)

    def expect(self, node: fx.Node, value: Any) -> fx.Node:
        if self.rewinds:
            raise Unrecordable("it reads a value after it draws random numbers", self.tape.line())
        if self.has_acted:
            raise Unrecordable("it reads a value after an op with an effect", self.tape.line())
        return self.tape.emit(Expectation(value, self.tape.line()), [node])

    def _view(self, op: Any, parent: Value, given: Sequence[Any], kwargs: Any, result: Any) -> None:
        tape, name = self.tape, op.overloadpacket.__name__
        if tensors_in(given[1:]):
            raise Unrecordable(f"{op} takes several tensors", tape.line())
        if name.startswith("as_strided") and parent.storage.outer is not None:
            raise Unrecordable("it uses as_strided on an input", tape.line())
        if isinstance(result, Tensor):
            # No view has a parameter by keyword that changes it.
            tape.view(result, parent, op, given[1:])
            return
        at = 1 if name == "unbind" else 2
        dim, start = given[at] if len(given) > at else 0, 0
        for index, part in enumerate(result):
            if name == "unbind":
                tape.view(part, parent, aten.select.int, (dim, index))
            else:
                tape.view(part, parent, aten.slice.Tensor, (dim, start, start + part.shape[dim]))
                start += part.shape[dim]

    def _write(
        self, op: Any, given: Any, args: Any, kwargs: Any, written: list[Tensor], result: Any
    ) -> None:
        tape, name = self.tape, op.overloadpacket.__name__
        if name in ("resize_", "resize_as_"):
            if traced(result) != tape.value(result).traced:
                tape.resize(result)
        elif torch.Tag.inplace_view in op.tags or name == "set_":
            parent, twin = tape.value(given[0]), mutation.in_place_twin(op)
            if parent.storage.outer is given[0] or twin is None or not twin.is_view:
                raise Unrecordable(f"it changes a tensor's layout with {name}", tape.line())
            self._view(twin, parent, given, kwargs, given[0])
        elif op is aten.copy_.default and given[0].device == getattr(given[1], "device", None):
            tape.write(given[0], args[1])
        elif (twin := mutation.in_place_twin(op)) and not mutation.out_changes_bits(
            op, given, written[0]
        ):
            kwargs = {key: arg for key, arg in kwargs.items() if key not in mutation.written_by(op)}
            # The twin may lack a default that the op has.
            rest = schema_of(op).arguments[len(args) :]
            args = (*args, *(p.default_value for p in rest if not p.kwarg_only and not p.is_out))
            tape.write(written[0], tape.emit(twin, args, kwargs, written[0]))
        else:
            results = mutation.results_of(op, result)
            node = tape.emit(mutation.returning_writes(op), args, kwargs, [*results, *written])
            for index, part in enumerate(results):
                if not any(part is tensor for tensor in written):
                    self._take(op, tape.item(node, index), part, given)
            for index, tensor in enumerate(written, len(results)):
                tape.write(tensor, tape.item(node, index))

    def see_function(self, function: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> None:
        name, tape = _name_of(function), self.tape
        if name in OPAQUE_TENSOR_METHODS and not (name == "__format__" and args[0].dim() == 0):
            raise Unrecordable(OPAQUE_TENSOR_METHODS[name].format(name), tape.line())
        if function.__name__ == "__set__":
            self._set(name, *args)
        elif name == "storage_offset":
            # It is no part of an input's key, and is always the same for other tensors.
            if type(args[0]) in PLAIN and tape.value(args[0]).storage.outer is not None:
                node = tape.emit(storage_offset, [tape.nodes_for(args[0])])
                self.expect(node, args[0].storage_offset())
        elif name == "tolist":
            self._read(args[0])
        elif name == "tensor_split" or name in _BUILDERS:
            given = [*args[name in ("tensor_split", "new_tensor") :], *kwargs.values()]
            listed = [x for x in given if name == "tensor_split" or not isinstance(x, Tensor)]
            for tensor in tensors_in(listed):
                self._read(tensor)

    def _read(self, tensor: Tensor) -> None:
        if tensor.numel() > _MOST_CHECKED or type(tensor) not in PLAIN:
            raise Unrecordable("it reads all the values of a large tensor", self.tape.line())
        self.expect(self.tape.emit(tolist, [self.tape.nodes_for(tensor)]), tensor.tolist())

    def _set(self, name: str, tensor: Tensor, new: Any) -> None:
        if name != "data" or type(tensor) not in PLAIN or type(new) not in PLAIN:
            raise Unrecordable(f"it sets a tensor's {name}", self.tape.line())
        if self.tape.value(tensor).storage.outer is tensor:
            if tensor.requires_grad or self.tape.value(tensor).storage.backup:
                raise Unrecordable("it replaces a trained tensor's data", self.tape.line(), True)
            self.rebound.setdefault(id(tensor), (tensor, tensor.data))
        self.tape.bind(tensor, self.tape.value(new))


@functools.cache
def _acts_beyond_tensors(op: Any) -> bool:
    """An op that neither returns nor writes anything is there to check a value, or for an
    effect."""
    is_check = op.namespace == "aten" and ("assert" in op.name() or "check" in op.name())
    return not (schema_of(op).returns or schema_of(op).is_mutable or is_check)


def _name_of(function: Any) -> str:
    """A function's name, or that of the attribute that it gets or sets."""
    name = getattr(function, "__name__", "")
    return getattr(function.__self__, "__name__", "") if name in ("__get__", "__set__") else name


def _is_unknown(op: Any) -> bool:
    return op.namespace not in ("aten", "prims") and not is_defined(op)


def has_data_dependent_shape(op: Any, args: Sequence[Any]) -> bool:
    if op is aten.index.Tensor:
        return any(x is not None and x.dtype in (torch.bool, torch.uint8) for x in args[1])
    return _is_unknown(op) or torch.Tag.dynamic_output_shape in op.tags


def untraced(work: Callable[..., Any], *args: Any) -> Any:
    """What runs in here isn't the user's Python, so the state that it reads doesn't matter."""
    tracer = sys.gettrace()
    try:
        sys.settrace(None)
        with without_torch_function():
            return work(*args)
    finally:
        sys.settrace(tracer)


class _Ops(TorchDispatchMode):
    supports_higher_order_operators = True

    def __init__(self, recorder: Recorder) -> None:
        super().__init__()
        self.recorder = recorder

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        """Otherwise the first op would import Dynamo, in order to turn it off."""
        return False

    def __torch_dispatch__(
        self, op: Any, types: Any, args: Sequence[Any] = (), kwargs: Any = None
    ) -> Any:
        others = (kind for kind in types if kind is not self.recorder.own_class)
        if any(kind.__torch_dispatch__ is not Tensor.__torch_dispatch__ for kind in others):
            # The subclass runs its own code, and the ops in that come here.
            return NotImplemented
        devices = {x.device.type for x in args if isinstance(x, Tensor)} or {"cpu"}
        if isinstance(op, OpOverload) and all(_is_composite(op, d) for d in devices):
            with self:
                return composite_kernel(op)(*args, **(kwargs or {}))
        return untraced(self.recorder.run, op, args, kwargs or {})


class _Functions(TorchFunctionMode):
    def __init__(self, recorder: Recorder) -> None:
        super().__init__()
        self.recorder = recorder

    def __torch_function__(
        self, function: Any, _types: Any, args: Sequence[Any] = (), kwargs: Any = None
    ) -> Any:
        recorder, kwargs = self.recorder, kwargs or {}
        for arg in (*args, *kwargs.values()):
            recorder.touched.update(map(id, arg) if type(arg) in (list, tuple) else [id(arg)])
        name = recorder.function = _name_of(function)
        recorder.step(name)
        if recorder.picks.checks:
            untraced(recorder.picks.see_function, name, [*args, *kwargs.values()])
        is_setter = getattr(function, "__name__", "") == "__set__"
        if name in _WATCHED or is_setter:
            untraced(self._see, function, args, kwargs)
        ops = recorder.ops
        result = function(*args, **kwargs)
        is_explained = recorder.ops > ops or is_setter or name in TENSOR_METADATA
        if not is_explained and not _passes_through(result, [*args, *kwargs.values()]):
            untraced(self._refuse, name, args)
        return result

    def _see(self, function: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> None:
        with without_dispatch_modes():
            self.recorder.guarded(self.recorder.see_function, function, args, kwargs)

    def _refuse(self, name: str, args: Sequence[Any]) -> None:
        if any(isinstance(x, Tensor) for x in args):
            reason = f"it uses a tensor's `{name}`, which no op shows"
            self.recorder.refuse(Obstacle(reason, self.recorder.tape.line()))


def sees_functions() -> bool:
    """A recorder doesn't in the code that PyTorch runs to serve a function or an op."""
    is_on = has_function_mode()
    return is_on and isinstance(top_function_mode(), _Functions)


def _passes_through(result: Any, given: list[Any]) -> bool:
    """Whether a function has given back its own tensors, as `float` does for a float."""
    results = result if isinstance(result, tuple | list) else [result]
    return all(isinstance(x, Tensor) and any(x is y for y in given) for x in results)
