"""Real quantization libraries on a real model, through `torch.compile` and through `accelerate`."""

import copy
import functools
import importlib.util
import io

import pytest
import torch
from conformance import assert_identical, call_fused

import qfuse
from benchmarks import quantized
from benchmarks.quantized import RECIPES
from qfuse._runtime.observer import Observer
from qfuse._tools.verify.hard import hardened
from qfuse._torch.compare import parts_of

pytestmark = pytest.mark.filterwarnings("error:qfuse")

# What a quantizer may leave to PyTorch: matrix products, state that is written or read by Python,
# and ops whose bits can't be matched.
UNMATCHED = {"mm", "_int_mm", "copy_", "resize_", "_local_scalar_dense", "sum", "pow", "kthvalue"}
UNMATCHED |= {"resized", "qfuse.write", "_scaled_mm"}


def needs(package):
    if importlib.util.find_spec(package) is None:
        pytest.skip(f"{package} isn't installed")


@functools.cache
def pretrained():
    needs("transformers")
    try:
        return quantized.llama(1)
    except OSError as error:
        pytest.skip(f"{quantized.MODEL} can't be fetched: {error}")


def prepared(name, device="cpu"):
    needs(RECIPES[name].package)
    return RECIPES[name].prepare(copy.deepcopy(pretrained()).to(device))


def tokens(seed, length=16):
    return torch.randint(1024, (2, length), generator=torch.Generator().manual_seed(seed))


def train(model, steps, call=None):
    """The losses, and the state at the end."""
    optimizer, losses = torch.optim.SGD(model.parameters(), lr=1e-3), []
    for step in range(steps):
        losses.append((model if call is None else call)(tokens(step)).square().mean())
        optimizer.zero_grad()
        losses[-1].backward()
        optimizer.step()
    return torch.stack(losses).detach(), dict(model.state_dict())


def run(name, model):
    if RECIPES[name].trains:
        return train(model, 5)
    with torch.no_grad():
        return [model(tokens(step, 16 + step // 2)) for step in range(4)]


@pytest.mark.parametrize("name", RECIPES)
def test_an_accelerated_model_is_identical_and_its_quantizers_are_fused(name):
    eager, model = prepared(name), prepared(name)
    keys = [*model.state_dict()]
    assert qfuse.accelerate(model) is model
    assert [*model.state_dict()] == keys
    assert_identical(run(name, model), run(name, eager))
    with torch.set_grad_enabled(RECIPES[name].trains):
        report = qfuse.explain(model, tokens(9))
        with Observer() as other:
            eager(tokens(9))
    assert len(report.kernels) >= 7
    assert {fallback.op.removeprefix("aten.") for fallback in report.fallbacks} <= UNMATCHED, report
    assert not other.kernels, "a model that wasn't accelerated has changed"


@pytest.mark.parametrize("name", RECIPES)
def test_a_compiled_model_is_identical(name):
    eager, model = prepared(name), prepared(name)
    compiled = torch.compile(model, backend="qfuse")
    with torch.no_grad():
        for step in range(2):
            assert_identical(call_fused(compiled, tokens(step)), eager(tokens(step)))
    if RECIPES[name].trains:
        assert_identical(dict(model.state_dict()), dict(eager.state_dict()))


@torch.no_grad()
def test_quarks_observers_count_the_same_tokens():
    models, counts = [qfuse.accelerate(prepared("quark_w8a8")), prepared("quark_w8a8")], []
    for model in models:
        for step in range(4):
            x = torch.randn(8, 576) * (torch.arange(8) > step)[:, None]
            model.model.layers[0].mlp(x[None])
        counts.append([vars(each).get("_num_observed_tokens") for each in model.modules()])
    assert counts[0] == counts[1] and 7 + 6 + 5 + 4 in counts[0]


def test_twenty_qat_steps_are_those_of_aot_eager():
    results = []
    for backend in ("qfuse", "aot_eager"):
        torch._dynamo.reset()
        model = prepared("torchao_qat")
        results.append(train(model, 20, torch.compile(model, backend=backend)))
    assert_identical(*results)


def test_twenty_accelerated_qat_steps_are_eagers_under_autocast_and_checkpointing():
    results = []
    for wrap in (qfuse.accelerate, lambda model: model):
        model = wrap(prepared("torchao_qat")).train()
        model.model.gradient_checkpointing_enable({"use_reentrant": False})
        results.append(train(model, 20, torch.autocast("cpu", torch.bfloat16)(model.forward)))
    assert_identical(*results)


def switch_torch_ao(model, step):
    from torch.ao import quantization as ao

    model.apply(
        [ao.disable_observer, ao.disable_fake_quant, ao.enable_observer, ao.enable_fake_quant][step]
    )


def switch_by(name):
    def switch(model, step):
        for module in model.modules():
            if hasattr(module, name) or (
                name == "quantization_enabled" and hasattr(module, "weight_scale")
            ):
                setattr(module, name, (step % 2 == 1) != (name == "disable_quant"))

    return switch


def switch_quark(model, step):
    for module in model.modules():
        if hasattr(module, "enable_fake_quant"):
            module.enable_fake_quant(step % 2 == 1)


@pytest.mark.parametrize(
    ("name", "switch"),
    [
        ("torch_ao_qat", switch_torch_ao),
        ("torch_ao_qat_unfused", switch_torch_ao),
        ("torchao_qat", switch_by("enabled")),
        ("compressed_w8a8", switch_by("quantization_enabled")),
        ("brevitas", switch_by("disable_quant")),
        ("quark_int4", switch_quark),
    ],
)
@torch.no_grad()
def test_switches_and_copies(name, switch):
    models, seen = [qfuse.accelerate(prepared(name)), prepared(name)], []
    for step in range(4):
        for _ in range(2):
            assert_identical(*(model(tokens(step)) for model in models))
        seen.append(models[0](tokens(0)))
        models[1](tokens(0))
        for model in models:
            switch(model, step)
    assert not torch.equal(seen[1], seen[2])
    twins = [copy.deepcopy(model) for model in models]
    for twin in twins:
        for parameter in twin.parameters():
            parameter.mul_(0.9) if parameter.is_floating_point() else None
    assert_identical(call_fused(twins[0], tokens(7)), twins[1](tokens(7)))
    assert_identical(*(model(tokens(8)) for model in models))


@torch.no_grad()
def test_the_libraries_convert_an_accelerated_model():
    from torch.ao import quantization

    pairs = [
        [qfuse.accelerate(prepared(name)), prepared(name)]
        for name in ("torch_ao_qat", "torchao_qat")
    ]
    from torchao.quantization import qat, quantize_

    for model in (*pairs[0], *pairs[1]):
        model(tokens(0)), model(tokens(1))
    buffer = io.BytesIO()
    torch.save(pairs[1][0].model.layers[0].mlp, buffer)
    loaded, x = torch.load(io.BytesIO(buffer.getvalue()), weights_only=False), torch.randn(3, 576)
    assert_identical(call_fused(loaded, x), pairs[1][1].model.layers[0].mlp(x))

    layers = [quantization.convert(model.eval()).model.layers[0].mlp.up_proj for model in pairs[0]]
    assert_identical(
        *((layer.weight().int_repr(), layer.scale, layer.zero_point) for layer in layers)
    )
    for model in pairs[1]:
        quantize_(model, qat.QATConfig(step="convert"))
    assert_identical(*(model(tokens(2)) for model in pairs[1]))


def test_explain_on_a_model_gives_a_summary_first():
    with torch.no_grad():
        report = qfuse.explain(prepared("torchao_qat"), tokens(0))
    text = str(report)
    assert report.graph_breaks and all(each.source_line for each in report.graph_breaks)
    assert text.index("graph break:") < text.index("\nfallback") < text.index("\nkernel 1")
    assert text.count("qfuse has no lowering for this op") == 1


def torchao_casts():
    from torchao.prototype.mx_formats.config import ScaleCalculationMode
    from torchao.prototype.mx_formats.mx_tensor import MXTensor
    from torchao.prototype.mx_formats.nvfp4_tensor import NVFP4Tensor
    from torchao.quantization import Float8Tensor, Int8Tensor, PerRow

    fp4, fp8 = torch.float4_e2m1fn_x2, torch.float8_e4m3fn
    return {
        "mxfp8": lambda x: MXTensor.to_mx(x, fp8, 32),
        "mxfp8 rceil": lambda x: MXTensor.to_mx(x, fp8, 32, ScaleCalculationMode.RCEIL),
        "mxfp4": lambda x: MXTensor.to_mx(x, fp4, 32),
        "nvfp4": lambda x: NVFP4Tensor.to_nvfp4(x),
        "nvfp4 swizzled": lambda x: NVFP4Tensor.to_nvfp4(
            x, per_tensor_scale=x.abs().amax().float() / 2688, is_swizzled_scales=True
        ),
        "fp8 rows": lambda x: Float8Tensor.from_hp(x, granularity=PerRow()),
        "int8 rows": lambda x: Int8Tensor.from_hp(x, PerRow()),
    }


@pytest.mark.parametrize(
    "name", ["mxfp8", "mxfp8 rceil", "mxfp4", "nvfp4", "nvfp4 swizzled", "fp8 rows", "int8 rows"]
)
@pytest.mark.parametrize("route", [qfuse.jit, functools.partial(torch.compile, backend="qfuse")])
def test_torchaos_casts_and_their_tensor_subclasses(name, route, device):
    needs("torchao")
    cast = torchao_casts()[name]

    def there_and_back(x):
        held = cast(x)
        return held, held.dequantize(torch.bfloat16)

    compiled, x = route(there_and_back), torch.randn(128, 256, device=device).bfloat16()
    for given in (x, hardened(x, "ties"), hardened(x, "subnormals")):
        actual, expected = call_fused(compiled, given), there_and_back(given)
        assert type(actual[0]) is type(expected[0])
        assert_identical(parts_of(actual), parts_of(expected))
    report = qfuse.explain(compiled, x)
    # Dynamo may give up on this constructor, whose tensor ops are all in the functions it calls.
    assert {each.op for each in report.fallbacks} <= {"from_hp"}, report


def test_accelerate_says_when_there_is_nothing_to_do():
    with pytest.warns(UserWarning, match="found no quantizer"):
        qfuse.accelerate(torch.nn.Linear(2, 2))
    with pytest.raises(TypeError, match="takes a module"):
        qfuse.accelerate(torch.sin)
