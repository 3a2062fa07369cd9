"""Each private name of PyTorch's that qfuse uses, and what qfuse expects of it.

A check is given the object that its name stands for, and returns whether that is as expected.
"""

import ast
import functools
import inspect
import logging
import pkgutil
import re
from pathlib import Path

import pytest
import torch
from torch.autograd import forward_ad
from torch.overrides import BaseTorchFunctionMode

ROOT = Path(__file__).parents[2]
aten = torch.ops.aten
ADD = aten.add.Tensor
IR = "graph(%x : Float(2)):\n  %y : Tensor = aten::neg(%x)\n  return (%y)"
PYTHON_DISPATCH = "torch.utils._python_dispatch"
named = pkgutil.resolve_name


def one(**options):
    return torch.ones(2, **options)


def node():
    return (one(requires_grad=True) * 2).grad_fn


def dispatch_mode():
    class Counting(named(f"{PYTHON_DISPATCH}:TorchDispatchMode")):
        ops = 0

        def __torch_dispatch__(self, op, types, args=(), kwargs=None):
            self.ops += 1
            return op(*args, **(kwargs or {}))

    return Counting()


def fake_mode():
    return named("torch._subclasses.fake_tensor:FakeTensorMode")()


def autocast():
    return torch.autocast("cpu")


def hooks():
    return torch.autograd.graph.saved_tensors_hooks(torch.neg, torch.neg)


def under(context, look):
    with context:
        return look()


def tells_of(context):
    return lambda get: not get() and under(context(), get)


def suspends(context, look):
    return lambda off: under(context(), lambda: look() and not under(off(), look))


def takes(*names):
    return lambda fn: set(names) <= set(inspect.signature(fn).parameters)


def has(*names):
    return lambda value: all(hasattr(value, name) for name in names)


def is_a(kind):
    return lambda value: isinstance(value, kind)


def is_error(kind):
    return issubclass(kind, BaseException)


def is_switch(get):
    return isinstance(get(), bool)


def dispatch_depth():
    return torch._C._len_torch_dispatch_stack()


def casts():
    return torch.is_autocast_enabled("cpu")


def hides_ops(off):
    with dispatch_mode() as mode, off():
        one()
    return mode.ops == 0


def pops_dispatch_mode(pop):
    with dispatch_mode() as mode:
        torch._C._push_on_torch_dispatch_stack(popped := pop(None))
    return popped is mode


def pushes_and_pops_function_mode(_):
    torch._C._push_on_torch_function_stack(mode := BaseTorchFunctionMode())
    return torch._C._pop_torch_function_stack() is mode


def pops_hooks(pop):
    hooks().__enter__()
    pop()
    return torch._C._autograd._top_saved_tensors_default_hooks(True) is None


def enters_and_exits_autocast(_):
    entered = torch.amp.autocast_mode._enter_autocast("cpu", torch.bfloat16, True, None)
    was_on = casts()
    torch.amp.autocast_mode._exit_autocast(entered)
    return was_on and not casts()


def sets_versions(set_versions):
    set_versions((x := one(),), (7,))
    return x._version == 7


def counts_users(count):
    storage = (x := one()).untyped_storage()
    before, _view = count(storage._cdata), x[:1]
    return count(storage._cdata) == before + 1


def sees_vmap(get):
    return not get() and torch.vmap(lambda x: x * get())(one()).all()


def erases_shapes(erase):
    erase(graph := torch._C.parse_ir(IR))
    return "Float(2" not in str(graph)


def swaps(swap):
    before = swap(False)
    return swap(before) is False


def compiled(fn):
    return torch.compile(fn, backend="eager")


def leads_to_the_backend(_):
    backend = compiled(torch.nn.ReLU()).dynamo_ctx.callback
    while not hasattr(backend, "compiler_fn"):
        backend = backend._torchdynamo_orig_backend
    return backend.compiler_fn is named("torch._dynamo:lookup_backend")("eager") and has("kwargs")(
        backend
    )


def is_called_through_its_global(_):
    module = named("torch._functorch._aot_autograd.graph_compile")
    return "tensorify_python_scalars" in module._apply_tensorify_python_scalars.__code__.co_names


def tells_of_a_backward_pass(get):
    x, inside = one(requires_grad=True), []
    x.register_hook(lambda _: inside.append(get()))
    x.sum().backward()
    return get() < 0 <= inside[0]


def hides_ops_from_autograd(below):
    x = one(requires_grad=True)
    return under(below(), lambda: x.add_(1).grad_fn is None and x._version == 0)


def links_nodes(update):
    graph = torch.fx.Graph()
    x, negated = graph.placeholder("x"), graph.call_function(torch.neg)
    update(negated, (x,), {})
    return negated.all_input_nodes == [x] and [*x.users] == [negated]


def has_parameters(*names):
    return lambda op: names == tuple(p.name for p in op.default._schema.arguments[: len(names)])


# What the part before the colon stands for, where it is no module.
INSTANCES = {
    "aten": lambda: aten,
    "compiled function": lambda: compiled(lambda x: x),
    "compiled module": lambda: compiled(torch.nn.ReLU()),
    "custom op": lambda: torch.library.custom_op(
        "qfuse_test::private", torch.neg, mutates_args=(), schema="(Tensor x) -> Tensor"
    ),
    "generator": torch.Generator,
    "module": lambda: torch.nn.BatchNorm1d(2),
    "node": node,
    "op": lambda: aten.square.default,
    "packet": lambda: aten.add,
    "storage": lambda: one().untyped_storage(),
    "view": lambda: one().add_(1)[:1],
}

CHECKS = {
    # Trees.
    "torch.utils._pytree:tree_leaves": lambda f: f([1, {"a": (2,)}]) == [1, 2],
    "torch.utils._pytree:tree_map_only": lambda f: f(int, str, [1, 2.0]) == ["1", 2.0],
    "torch.utils._pytree:tree_structure": lambda f: f([1]) == f([2]) != f((1,)),
    "torch.utils._pytree:tree_unflatten": lambda f: (
        f([2], torch.utils._pytree.tree_structure({"a": 1})) == {"a": 2}
    ),
    # Ops.
    "torch._ops:OpOverload": lambda kind: isinstance(ADD, kind),
    "torch._ops:OpOverloadPacket": lambda kind: isinstance(aten.add, kind),
    "torch._ops:HigherOrderOperator": lambda kind: isinstance(torch.ops.higher_order.cond, kind),
    "op:_schema": lambda schema: str(schema) == "aten::square(Tensor self) -> Tensor",
    "op:_op_dk": lambda f: f(torch.DispatchKey.CompositeImplicitAutograd, one() * 3)[0] == 9,
    "packet:_qualified_op_name": lambda name: name == "aten::add",
    "custom op:_opoverload": lambda op: op is torch.ops.qfuse_test.private.default,
    "torch._C:DispatchKey": has("CompositeImplicitAutograd", "CPU", "CUDA"),
    "torch._C:_dispatch_get_all_op_names": lambda f: "aten::add.Tensor" in f(),
    "torch._C:_dispatch_has_kernel": lambda f: f("aten::neg") and not f("aten::no_such_op"),
    "torch._C:_dispatch_has_kernel_for_dispatch_key": lambda f: (
        f("aten::neg", "CPU") and not f("aten::square", "CPU")
    ),
    "torch._C:_dispatch_has_computed_kernel_for_dispatch_key": lambda f: f("aten::square", "CPU"),
    "torch._C:_dispatch_key_for_device": lambda f: f("cpu") == "CPU",
    "torch._C:_VariableFunctions": lambda functions: functions.neg is torch.neg,
    "torch._C:_nn": has("gelu"),
    "torch._C:_linalg": has("linalg_norm"),
    "torch._C:_special": has("special_expit"),
    "torch._C:_fft": has("fft_fft"),
    "torch:_assert_async": lambda f: f(torch.tensor(True), "message") is None,
    "aten:_to_copy": has_parameters("self", "dtype"),
    "aten:_unsafe_view": has_parameters("self", "size"),
    "aten:_local_scalar_dense": has_parameters("self"),
    "aten:_fake_quantize_learnable_per_channel_affine_backward": has_parameters("grad", "self"),
    "aten:_fake_quantize_learnable_per_tensor_affine_backward": has_parameters("grad", "self"),
    "aten:_fake_quantize_per_tensor_affine_cachemask_tensor_qparams": has_parameters(
        "self", "scale", "zero_point", "fake_quant_enabled", "quant_min", "quant_max"
    ),
    # Tensors and modules.
    "torch._C:TensorBase": lambda kind: torch.Tensor.__bases__ == (kind,),
    "view:_version": lambda version: version == 1,
    "view:_base": lambda base: base.shape == (2,) and base._base is None,
    "storage:_cdata": is_a(int),
    "generator:_cdata": is_a(int),
    "torch._C:_has_storage": lambda f: f(one()) and not f(one().to_sparse()),
    "torch._C:_storage_Use_Count": counts_users,
    "torch._C:_autograd._unsafe_set_version_counter": sets_versions,
    "module:_buffers": lambda table: "running_mean" in table,
    "module:_parameters": lambda table: "weight" in table,
    "module:_modules": lambda table: table == {},
    "module:_call_impl": lambda f: f.__qualname__ == "Module._call_impl",
    "module:_load_from_state_dict": takes("state_dict", "prefix"),
    "module:_replicate_for_data_parallel": lambda f: vars(f())["_is_replica"],
    # Autograd.
    "torch._C:_FunctionBase": lambda kind: issubclass(torch.autograd.Function, kind),
    "torch._C:_current_graph_task_id": tells_of_a_backward_pass,
    "torch._C:_AutoDispatchBelowADInplaceOrView": hides_ops_from_autograd,
    "node:_input_metadata": lambda inputs: (
        [(tuple(each.shape), each.dtype) for each in inputs] == [((2,), torch.float32)]
    ),
    "node:_sequence_nr": lambda f: f() < node()._sequence_nr(),
    "torch._C:_autograd._get_sequence_nr": lambda f: f() == node()._sequence_nr(),
    "torch._C:_autograd._top_saved_tensors_default_hooks": lambda f: (
        under(hooks(), lambda: f(True)) == (torch.neg, torch.neg)
    ),
    "torch._C:_autograd._pop_saved_tensors_default_hooks": pops_hooks,
    "torch.autograd.forward_ad:_current_level": lambda level: (
        level < 0 <= under(forward_ad.dual_level(), lambda: forward_ad._current_level)
    ),
    # Modes.
    f"{PYTHON_DISPATCH}:TorchDispatchMode": lambda _: not hides_ops(torch.no_grad),
    f"{PYTHON_DISPATCH}:_get_current_dispatch_mode_stack": tells_of(dispatch_mode),
    f"{PYTHON_DISPATCH}:_pop_mode_temporarily": suspends(dispatch_mode, dispatch_depth),
    f"{PYTHON_DISPATCH}:_disable_current_modes": suspends(dispatch_mode, dispatch_depth),
    f"{PYTHON_DISPATCH}:TorchDispatchMode._should_skip_dynamo": lambda f: f() is True,
    "torch._C:_len_torch_dispatch_stack": tells_of(dispatch_mode),
    "torch._C:_pop_torch_dispatch_stack": pops_dispatch_mode,
    "torch._C:_DisableTorchDispatch": hides_ops,
    "torch._C:_DisablePythonDispatcher": has("__enter__", "__exit__"),
    "torch._C:_len_torch_function_stack": tells_of(BaseTorchFunctionMode),
    "torch._C:_is_torch_function_mode_enabled": tells_of(BaseTorchFunctionMode),
    "torch.overrides:_get_current_function_mode_stack": tells_of(BaseTorchFunctionMode),
    "torch.overrides:_get_current_function_mode": tells_of(BaseTorchFunctionMode),
    "torch._C:_push_on_torch_function_stack": pushes_and_pops_function_mode,
    "torch._C:_pop_torch_function_stack": pushes_and_pops_function_mode,
    "torch._C:_is_torch_function_all_disabled": tells_of(lambda: torch._C.DisableTorchFunction()),
    "torch._C:DisableTorchFunction": suspends(
        BaseTorchFunctionMode, lambda: torch._C._is_torch_function_mode_enabled()
    ),
    "torch.utils._device:DeviceContext": lambda kind: kind("cpu").device == torch.device("cpu"),
    "torch._C:_is_any_autocast_enabled": tells_of(autocast),
    "torch._C:_DisableAutocast": suspends(autocast, casts),
    "torch.amp.autocast_mode:_enter_autocast": enters_and_exits_autocast,
    "torch.amp.autocast_mode:_exit_autocast": enters_and_exits_autocast,
    "torch._C:_are_functorch_transforms_active": sees_vmap,
    "torch._C:_is_tracing": lambda f: f() is False,
    "torch._C:_dynamo.eval_frame.set_eval_frame": lambda f: f(f(None)) is None,
    "torch._C:_get_flash_sdp_enabled": is_switch,
    "torch._C:_get_mem_efficient_sdp_enabled": is_switch,
    "torch._C:_get_math_sdp_enabled": is_switch,
    "torch._C:_get_cudnn_sdp_enabled": is_switch,
    "torch._C:_get_overrideable_sdp_enabled": is_switch,
    "torch._C:_get_sdp_priority_order": lambda get: isinstance(get(), list),
    "torch._C:_get_math_sdp_allow_fp16_bf16_reduction": is_switch,
    "torch._C:_get_cudnn_enabled": is_switch,
    "torch._C:_get_mkldnn_enabled": is_switch,
    "torch._C:_get_cudnn_deterministic": is_switch,
    "torch._C:_get_deterministic_algorithms": is_switch,
    # Fake tensors.
    "torch._subclasses.fake_tensor:FakeTensorMode": takes(
        "allow_non_fake_inputs", "allow_fallback_kernels"
    ),
    "torch._subclasses.fake_tensor:unset_fake_temporarily": suspends(
        fake_mode, lambda: one().untyped_storage().device.type == "meta"
    ),
    "torch._subclasses.fake_tensor:DataDependentOutputException": is_error,
    "torch._subclasses.fake_tensor:DynamicOutputShapeException": is_error,
    "torch._subclasses.fake_tensor:UnsupportedOperatorException": is_error,
    "torch._subclasses.fake_tensor:log": is_a(logging.Logger),
    # TorchScript.
    "torch._C:parse_ir": lambda f: "aten::neg" in str(f(IR, parse_tensor_constants=True)),
    "torch._C:_create_function_from_graph": lambda f: f("f", torch._C.parse_ir(IR))(one())[0] == -1,
    "torch._C:_jit_pass_erase_shape_information": erases_shapes,
    "torch._C:_get_graph_executor_optimize": swaps,
    "torch._C:_llvm_enabled": is_switch,
    "torch.jit._fuser:fuser": takes("name"),
    "torch.jit._fuser:set_fusion_strategy": takes("strategy"),
    # Dynamo, AOTAutograd and Inductor.
    "torch._dynamo:reset": lambda f: f() is None,
    "torch._dynamo:list_backends": lambda f: "eager" in f(exclude_tags=()),
    "torch._dynamo:config.enable_dynamo_decompositions": is_a(bool),
    "torch._dynamo:config.capture_scalar_outputs": is_a(bool),
    "torch._dynamo:config.capture_dynamic_output_shape_ops": is_a(bool),
    "torch._dynamo:config.recompile_limit": is_a(int),
    "torch._dynamo:config.accumulated_recompile_limit": is_a(int),
    "torch._dynamo:config._config": lambda entries: has("user_override")(entries["disable"]),
    "torch.utils._config_module:_ConfigEntry": lambda kind: (
        type(named("torch._dynamo:config._config")["disable"]) is kind
    ),
    "torch.utils._config_module:_UNSET_SENTINEL": lambda unset: type(unset) is object,
    "torch._dynamo.backends.common:aot_autograd": lambda f: callable(f(fw_compiler=print)),
    "torch._dynamo.callback:callback_handler": has(
        "register_start_callback",
        "register_end_callback",
        "remove_start_callback",
        "remove_end_callback",
    ),
    "torch._dynamo.eval_frame:skip_code": takes("code"),
    "torch._dynamo.eval_frame:innermost_fn": lambda f: f(compiled(one)) is one,
    "torch._dynamo.exc:TensorifyScalarRestartAnalysis": lambda kind: issubclass(
        kind, torch._dynamo.exc.RestartAnalysis
    ),
    "torch._dynamo.utils:counters": is_a(dict),
    "torch._dynamo.utils:get_compilation_metrics": lambda f: isinstance(f(), list),
    "torch._dynamo.utils:graph_break_reasons": is_a(list),
    "torch._dynamo.utils:orig_code_map": lambda codes: node.__code__ not in codes,
    "compiled function:_torchdynamo_orig_callable": inspect.isfunction,
    "compiled function:_torchdynamo_wrapper_id": is_a(int),
    "compiled module:_orig_mod": is_a(torch.nn.ReLU),
    "compiled module:dynamo_ctx.callback._torchdynamo_orig_backend": leads_to_the_backend,
    "module:_compiled_call_impl": lambda call: call is None,
    "torch._guards:TracingContext": lambda kind: has("fw_metadata")(kind(None)),
    "torch._functorch.partitioners:min_cut_rematerialization_partition": takes("num_fwd_outputs"),
    "torch._functorch._aot_autograd.graph_compile:tensorify_python_scalars": (
        is_called_through_its_global
    ),
    "torch._functorch.aot_autograd:make_boxed_func": lambda box: box(print)._boxed_call is True,
    "torch._inductor:list_options": lambda f: "emulate_precision_casts" in f(),
    "torch._inductor:list_mode_options": lambda f: "max-autotune" in f(),
    "torch._inductor.utils:fresh_cache": lambda f: has("__enter__")(f()),
    "torch._inductor.inductor_prims:fma": lambda op: op is torch.ops.prims.fma.default,
    "torch.ao.quantization.fx._decomposed:quantized_decomposed_lib": lambda library: (
        library.ns == "quantized_decomposed"
    ),
    "torch:ops.aten.add.Tensor._overloadname": lambda name: name == "Tensor",
    "torch.fx.node:_side_effectful_functions": lambda found: torch._assert in found,
    "torch.fx:Node._update_args_kwargs": links_nodes,
    "torch._C:_EnableTorchFunction": lambda on: under(
        torch._C.DisableTorchFunction(), lambda: under(on(), torch._C._is_torch_function_enabled)
    ),
    "torch:Tensor._make_wrapper_subclass": lambda make: (
        make(type("Hollow", (torch.Tensor,), {"__torch_dispatch__": None}), [2, 3], [1, 2]).stride()
        == (1, 2)
    ),
    "torch._C:_disabled_torch_function_impl": lambda f: f is torch.nn.Parameter.__torch_function__,
    "torch.cuda:_sleep": takes("cycles"),
    "torch:ops.aten._scaled_dot_product_efficient_attention.default._schema": lambda schema: (
        [each.name for each in schema.returns[2:]] == ["philox_seed", "philox_offset"]
    ),
    # The extension's.
    "torch._C:_increment_version": lambda f: (f([x := one(), x]), x._version)[1] == 2,
    "torch._C:_data_address": lambda f: f(x := one()) == x.data_ptr(),
    "torch._C:_dynamo.guards._empty_strided_cpu": lambda f: (
        f((2, 3), (1, 2), torch.int8).stride() == (1, 2)
    ),
    "torch._C:_dynamo.guards._empty_strided_cuda": callable,
    "torch._C:_get_cublas_allow_fp16_accumulation": is_switch,
    "torch._C:_get_blas_preferred_backend": lambda get: (
        hash(get()) == hash(torch.backends.cuda.preferred_blas_library())
    ),
    "torch._C:_cuda_getDevice": callable,
    "torch._C:_cuda_getCurrentRawStream": callable,
}


@pytest.mark.parametrize("name", CHECKS)
def test_private_name(name):
    owner, path = name.split(":")
    if path.startswith("_cuda_") and not torch.backends.cuda.is_built():
        pytest.skip("this PyTorch was built without CUDA")
    start = INSTANCES[owner]() if owner in INSTANCES else named(owner)
    assert CHECKS[name](functools.reduce(getattr, path.split("."), start))


def test_every_private_name_has_a_check():
    words = re.findall(r'"(_[a-z]\w+)"', (ROOT / "crates/python/src/tensors.rs").read_text())
    for file in (ROOT / "python/qfuse/_torch").glob("*.py"):
        for part in ast.walk(ast.parse(file.read_text())):
            match part:
                case ast.Attribute(value=ast.Name(id="self")):
                    pass
                case ast.Attribute(attr=text) | ast.alias(name=text):
                    words += text.split(".")
                case ast.Constant(value=str(text)) if re.fullmatch(r"(_[a-z]\w+ ?)+", text):
                    words += text.split()
    private = {word for word in words if re.match("_[^_]", word)} - {"_native"}
    assert private - set(re.findall(r"\w+", " ".join(CHECKS))) == set()


def spelled_in_rules():
    tree = ast.parse((ROOT / "python/qfuse/_jit/rules.py").read_text())
    texts = (str(part.value) for part in ast.walk(tree) if isinstance(part, ast.Constant))
    return sorted(set(re.findall(r"\btorch(?:\.\w+)*\._[a-zA-Z][\w.]*", " ".join(texts))))


def test_the_rules_names_are_found():
    assert {"torch._ops", "torch.cuda._lazy_init"} <= {*spelled_in_rules()}


@pytest.mark.parametrize("name", spelled_in_rules())
def test_private_name_in_a_rule(name):
    """`jit` matches these as text. After a rename, a call that reaches one would run eagerly."""
    assert named(name) is not None
