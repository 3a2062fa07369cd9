"""`qfuse.patch` with the real libraries. `make test-libraries` installs those that CI lacks."""

import copy
import warnings
from types import SimpleNamespace

import pytest
import torch
from conformance import assert_identical, call_fused

import qfuse
from benchmarks import patched, quantized
from qfuse import _native
from qfuse._jit.costs import RecordingDelay

pytestmark = pytest.mark.filterwarnings("error:qfuse")


@pytest.fixture(autouse=True)
def short_jobs_are_recorded_too(monkeypatch):
    monkeypatch.setattr("qfuse._jit.costs._WORTH_ELEMENTS", 0)


def unfused(fn, *args):
    launches, result = _native.kernels_run(), fn(*args)
    assert _native.kernels_run() == launches
    return result


@pytest.mark.parametrize("job", patched.JOBS)
def test_a_job_is_fused_with_the_same_bits_until_that_is_undone(job):
    library, package = patched.JOBS[job]
    pytest.importorskip(package)
    first, second = (torch.randn(2, 200, 320) / 8).bfloat16()
    expected = unfused(job, second)
    with qfuse.patch(library):
        job(first)
        assert_identical(call_fused(job, second), expected)
    assert_identical(unfused(job, second), expected)


def test_a_small_job_is_recorded_once_eager_has_taken_long_enough(monkeypatch):
    pytest.importorskip("torchao")
    monkeypatch.setattr("qfuse._jit.costs._WORTH_ELEMENTS", 2**20)
    monkeypatch.setattr("qfuse._jit.costs._WORTH_SECONDS", {"cpu": 1e-9})
    with qfuse.patch("torchao"):
        expected = unfused(patched.mxfp4, x := torch.randn(64, 64))
        assert_identical(call_fused(patched.mxfp4, x), expected)


def test_a_gpus_work_counts_though_the_call_returns_at_once():
    large = SimpleNamespace(is_cuda=True, numel=lambda: 2**30)
    key, delay = SimpleNamespace(digest=0, tensors=[large]), RecordingDelay(is_step=False)
    assert not delay.admits(key)
    for _ in range(10):
        delay.run(key, lambda: None)
    assert delay.admits(key)


def test_a_library_stays_patched_until_the_last_patch_is_undone():
    pytest.importorskip("torchao")
    x, outer, inner = torch.randn(64, 64), qfuse.patch("torchao"), qfuse.patch("torchao")
    outer.undo(), outer.undo()
    call_fused(patched.mxfp4, x)
    inner.undo()
    unfused(patched.mxfp4, x)


def test_a_release_that_does_not_fit_runs_as_shipped_with_one_warning(monkeypatch):
    monkeypatch.delattr(pytest.importorskip("torchao.optim.adam"), "torch")
    with warnings.catch_warnings(record=True, action="always") as caught, qfuse.patch("torchao"):
        unfused(patched.mxfp4, torch.randn(64, 64))
    assert ["runs as shipped" in str(each.message) for each in caught].count(True) == 1


def test_a_name_that_is_unknown_or_not_installed(monkeypatch):
    with pytest.raises(ValueError, match="'hqq', 'bitsandbytes'"):
        qfuse.patch("gguf")
    monkeypatch.setattr("importlib.util.find_spec", lambda _name: None)
    with pytest.raises(ModuleNotFoundError, match="hqq isn't installed"):
        qfuse.patch("hqq")


@pytest.mark.parametrize("name", ["AdamW8bit", "AdamW4bit", "AdamWFp8"])
def test_torchaos_optimizers(name, monkeypatch):
    optim = pytest.importorskip("torchao.optim")

    def train(step):
        torch.manual_seed(0)
        weight = torch.nn.Parameter(torch.randn(64, 512, dtype=torch.bfloat16))
        optimizer = getattr(optim, name)([weight], bf16_stochastic_round=True)
        for n in range(4):
            weight.grad = torch.randn_like(weight)
            optimizer.param_groups[0]["lr"].fill_(0.1 / (n + 1))
            step(optimizer.step)
        return weight.detach()

    with qfuse.patch("torchao"):
        ours = train(call_fused)
    monkeypatch.setattr(torch, "compile", lambda fn, **_options: fn)
    assert_identical(ours, train(unfused))


@pytest.mark.parametrize("recipe", ["tensorwise", "rowwise"])
def test_torchaos_float8_training(recipe):
    float8 = pytest.importorskip("torchao.float8")
    config = float8.Float8LinearConfig.from_recipe_name(recipe)
    object.__setattr__(config, "emulate", True)
    model = torch.nn.Sequential(torch.nn.Linear(64, 96), torch.nn.Linear(96, 32)).bfloat16()
    model = float8.convert_to_float8_training(model, config=config)
    x = torch.randn(32, 64, dtype=torch.bfloat16)

    def step():
        model.zero_grad()
        (result := model(x)).square().sum().backward()
        return [result.detach(), *(weight.grad for weight in model.parameters())]

    expected = step()
    with qfuse.patch("torchao"):
        assert_identical([step(), call_fused(step)], [expected] * 2)


def test_a_second_derivative_through_a_float8_layer():
    float8 = pytest.importorskip("torchao.float8")
    off = float8.CastConfig(scaling_type=float8.ScalingType.DISABLED)
    casts = {f"cast_config_{name}": off for name in ("input", "weight", "grad_output")}
    config = float8.Float8LinearConfig(emulate=True, **casts)
    model = float8.convert_to_float8_training(torch.nn.Linear(32, 16), config=config)
    x = torch.randn(16, 32, requires_grad=True)

    def penalty(layer):
        (slope,) = torch.autograd.grad(layer(x).square().sum(), x, create_graph=True)
        return torch.autograd.grad(slope.square().sum(), layer.weight)

    assert_identical(penalty(qfuse.accelerate(copy.deepcopy(model))), penalty(model))


def test_gptq_runs_as_shipped_if_its_loop_has_other_bits(monkeypatch):
    pytest.importorskip("llmcompressor")
    expected = patched.gptq(weight := torch.randn(64, 256).bfloat16())
    qfuse.patch("llmcompressor").undo()
    monkeypatch.setattr("qfuse._libraries.adapters.llmcompressor._correct", lambda *_: None)
    with pytest.warns(UserWarning, match="runs as shipped"), qfuse.patch("llmcompressor"):
        assert_identical(patched.gptq(weight), expected)


@pytest.mark.parametrize("scheme", ["W4A16", "W4A16_ASYM", "W8A8", "FP8", "FP8_BLOCK", "NVFP4"])
@pytest.mark.parametrize("blocksize", [128, 100])
def test_gptq_with_each_kind_of_scale(scheme, blocksize):
    gptq = pytest.importorskip("llmcompressor.modifiers.gptq.gptq_quantize")
    from compressed_tensors.quantization import preset_name_to_scheme

    args = preset_name_to_scheme(scheme, ["Linear"]).weights
    args = args.model_copy(update={"actorder": "weight" if args.group_size else None})
    groups = 256 // (args.group_size or 256)
    shape = {"tensor": (2, 1), "block": (2, 2, 2)}.get(args.strategy, (2, 130, groups))
    scale = (torch.rand(shape) / 9 + 0.01).bfloat16()
    zero_point = (scale * 30).to(torch.int8)
    overall = torch.rand(2, 1) + 1 if scheme == "NVFP4" else None
    weights, samples = torch.randn(2, 130, 256).bfloat16() / 4, torch.randn(2, 256, 300)

    def run():
        given = weights.clone(), samples @ samples.mT, scale, zero_point, overall
        return gptq.quantize_weight(*given, args, blocksize)

    expected = run()
    with qfuse.patch("llmcompressor"):
        assert_identical(call_fused(run), expected)


def _recipe(name):
    from compressed_tensors.quantization import preset_name_to_scheme
    from llmcompressor.modifiers.gptq import GPTQModifier
    from llmcompressor.modifiers.quantization import QuantizationModifier
    from llmcompressor.modifiers.transform import AWQModifier

    scheme = copy.deepcopy(preset_name_to_scheme(name if name.isupper() else "W4A16", ["Linear"]))
    # SmolLM2's width is no multiple of 128.
    if not name.isupper():
        scheme.weights.group_size = 64
    if name == "mse":
        scheme.weights.observer = "mse"
    kind = GPTQModifier if name == "gptq" else QuantizationModifier
    last = kind(config_groups={"all": scheme}, ignore=["lm_head"])
    return [AWQModifier(), last] if name == "awq" else [last]


@pytest.mark.parametrize("name", ["mse", "gptq", "awq", "FP8_BLOCK", "NVFP4"])
def test_oneshot_saves_the_same_checkpoint(name, tmp_path, monkeypatch):
    oneshot = pytest.importorskip("llmcompressor").oneshot
    from datasets import Dataset
    from safetensors.torch import load_file
    from transformers import AutoModelForCausalLM

    # AWQ pins memory even where there is no GPU.
    monkeypatch.setattr(torch.Tensor, "pin_memory", lambda x: x)
    tokens = torch.randint(1024, (4, 64)).tolist()
    data = Dataset.from_dict({"input_ids": tokens, "attention_mask": [[1] * 64] * 4})

    def saved(folder):
        torch.manual_seed(0)
        model = AutoModelForCausalLM.from_pretrained(quantized.MODEL, num_hidden_layers=1)
        oneshot(model=model, recipe=_recipe(name), dataset=data, num_calibration_samples=4)
        model.save_pretrained(tmp_path / folder, save_compressed=True)
        return dict(sorted(load_file(tmp_path / folder / "model.safetensors").items()))

    expected, launches = saved("shipped"), _native.kernels_run()
    with qfuse.patch("llmcompressor"):
        ours = saved("patched")
    assert [*ours] == [*expected] and any("weight_scale" in key for key in ours)
    assert_identical([*ours.values()], [*expected.values()])
    assert name.isupper() or _native.kernels_run() > launches
