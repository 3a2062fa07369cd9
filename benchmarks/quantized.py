"""A small Llama, quantized by each library in the way that its own documentation shows."""

import dataclasses
import os
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
VOCABULARY = 1024
_INT4 = vars(torch)["int4"]


class Decoder(nn.Module):
    """The model's layers, from token ids to hidden states. Its vocabulary is left unprojected."""

    def __init__(self, model: Any) -> None:
        super().__init__()
        self.model = model

    def forward(self, tokens: Tensor) -> Tensor:
        return self.model(tokens, use_cache=False).last_hidden_state  # type: ignore[no-any-return]


def llama(layers: int, width: int | None = None) -> nn.Module:
    """SmolLM2 in f32, cut to its first layers and tokens. With a width, random weights in bf16."""
    from transformers import AutoModel, LlamaConfig, logging

    logging.set_verbosity_error()
    logging.disable_progress_bar()
    if width is None:
        model = AutoModel.from_pretrained(MODEL, num_hidden_layers=layers, dtype=torch.float32)
        model.resize_token_embeddings(VOCABULARY)
    else:
        widths = {"hidden_size": width, "intermediate_size": 4 * width, "vocab_size": VOCABULARY}
        heads = {"num_attention_heads": width // 64, "num_key_value_heads": width // 256}
        config = LlamaConfig(num_hidden_layers=layers, **widths, **heads)
        model = AutoModel.from_config(config, dtype=torch.bfloat16).eval()
    return Decoder(model)


def _linears(model: nn.Module) -> list[tuple[nn.Module, str, nn.Linear]]:
    children = ((parent, *child) for parent in model.modules() for child in parent.named_children())
    return [(parent, name, child) for parent, name, child in children if type(child) is nn.Linear]


def _torchao(make: Callable[[Any], Any]) -> Callable[[nn.Module], nn.Module]:
    def prepare(model: nn.Module) -> nn.Module:
        import torchao.quantization
        import torchao.quantization.qat

        config = make(torchao.quantization)
        # That would turn on TF32 for every later recipe, and minutes of Inductor's tuning.
        config.set_inductor_config = False
        torchao.quantization.quantize_(model, config)
        return model

    return prepare


def _torchao_qat(ao: Any) -> Any:
    inputs = ao.qat.IntxFakeQuantizeConfig(torch.int8, "per_token", is_symmetric=False)
    weights = ao.qat.IntxFakeQuantizeConfig(_INT4, group_size=32)
    return ao.qat.QATConfig(activation_config=inputs, weight_config=weights, step="prepare")


def _torchao_fp8_qat(ao: Any) -> Any:
    rows = ao.qat.Float8FakeQuantizeConfig(torch.float8_e4m3fn, ao.PerRow())
    return ao.qat.QATConfig(activation_config=rows, weight_config=rows, step="prepare")


def _compressed_tensors(preset: str) -> Callable[[nn.Module], nn.Module]:
    def prepare(model: nn.Module) -> nn.Module:
        from compressed_tensors import quantization as ct
        from compressed_tensors.quantization.utils import calculate_qparams

        scheme = ct.preset_name_to_scheme(preset, ["Linear"])
        # The model's width is no multiple of the usual 128.
        scheme.weights.group_size = scheme.weights.group_size and 64
        ct.apply_quantization_config(model, ct.QuantizationConfig(config_groups={"all": scheme}))
        for _, _, layer in _linears(model):
            scales: Any = layer.weight_scale
            groups = layer.weight.detach().view(*scales.shape, -1)
            scales.data.copy_(calculate_qparams(*groups.aminmax(dim=-1), scheme.weights)[0])
        return model

    return prepare


def _quark(weights: str, inputs: str = "", **options: Any) -> Callable[[nn.Module], nn.Module]:
    def prepare(model: nn.Module) -> nn.Module:
        # Otherwise Quark's own "eager" code calls Inductor.
        os.environ["QUARK_DISABLE_COMPILE"] = "1"
        os.environ.setdefault("QUARK_LOG_LEVEL", "error")
        from quark.torch import ModelQuantizer
        from quark.torch.quantization.config import config

        def spec(name: str, **own: Any) -> Any:
            return getattr(config, name)(**options | own).to_quantization_spec() if name else None

        dynamic = spec(inputs, is_dynamic=True, ch_axis=options["ch_axis"] or 1)
        layer = config.QLayerConfig(weight=spec(weights, is_dynamic=False), input_tensors=dynamic)
        quantizer = ModelQuantizer(config.QConfig(global_quant_config=layer))
        return quantizer.quantize_model(model)  # type: ignore[no-any-return]

    return prepare


def _float8_training(model: nn.Module) -> nn.Module:
    from torchao import float8

    config = float8.Float8LinearConfig.from_recipe_name("rowwise")
    config = dataclasses.replace(config, emulate=next(model.parameters()).is_cpu)
    return float8.convert_to_float8_training(model.bfloat16(), config=config)  # type: ignore[no-any-return]


def _torch_ao(version: int) -> Callable[[nn.Module], nn.Module]:
    def prepare(model: nn.Module) -> nn.Module:
        from torch.ao import quantization

        for _, _, layer in _linears(model):
            layer.qconfig = quantization.get_default_qat_qconfig("x86", version)
        return quantization.prepare_qat(model.train())  # type: ignore[no-any-return]

    return prepare


def _brevitas(model: nn.Module) -> nn.Module:
    from brevitas.nn import QuantLinear
    from brevitas.quant import Int8ActPerTensorFloat, Int8WeightPerChannelFloat

    weights = {"weight_quant": Int8WeightPerChannelFloat, "weight_bit_width": 4}
    inputs = {"input_quant": Int8ActPerTensorFloat, "input_collect_stats_steps": 2}
    for parent, name, layer in _linears(model):
        quantized = QuantLinear(layer.in_features, layer.out_features, False, **weights, **inputs)
        quantized.weight = layer.weight
        setattr(parent, name, quantized.to(layer.weight.device))
    return model


@dataclasses.dataclass(frozen=True)
class Recipe:
    package: str
    prepare: Callable[[nn.Module], nn.Module]
    trains: bool = False


RECIPES = {
    "torchao_w8a8": Recipe(
        "torchao", _torchao(lambda ao: ao.Int8DynamicActivationInt8WeightConfig())
    ),
    "torchao_int8_weights": Recipe("torchao", _torchao(lambda ao: ao.Int8WeightOnlyConfig())),
    "torchao_int4_weights": Recipe(
        "torchao", _torchao(lambda ao: ao.IntxWeightOnlyConfig(_INT4, ao.PerGroup(32)))
    ),
    "torchao_fp8_weights": Recipe("torchao", _torchao(lambda ao: ao.Float8WeightOnlyConfig())),
    "torchao_fp8_qat": Recipe("torchao", _torchao(_torchao_fp8_qat), trains=True),
    "torchao_qat": Recipe("torchao", _torchao(_torchao_qat), trains=True),
    "torchao_float8": Recipe("torchao", _float8_training, trains=True),
    "compressed_w8a8": Recipe("compressed_tensors", _compressed_tensors("W8A8")),
    "compressed_w4a16": Recipe("compressed_tensors", _compressed_tensors("W4A16")),
    "quark_int4": Recipe("quark", _quark("Int4PerChannelSpec", ch_axis=0)),
    "quark_w8a8": Recipe("quark", _quark("Int8PerChannelSpec", "Int8PerChannelSpec", ch_axis=0)),
    "quark_mx": Recipe("quark", _quark("OCP_MXFP4Spec", "OCP_MXFP6E2M3Spec", ch_axis=-1)),
    "torch_ao_qat": Recipe("torch", _torch_ao(1), trains=True),
    "torch_ao_qat_unfused": Recipe("torch", _torch_ao(0), trains=True),
    "brevitas": Recipe("brevitas", _brevitas, trains=True),
}
