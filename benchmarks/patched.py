"""Times whole jobs of other libraries, as shipped and under `qfuse.patch`, first calls included."""

import argparse
import contextlib
import importlib.util
import sys
import time
from collections.abc import Callable, Iterator
from typing import Any
from unittest import mock

import torch
from torch import Tensor

import qfuse
from qfuse._tools.measure.backends import warm_up
from qfuse._tools.measure.caches import empty_caches
from qfuse._torch.compare import count_differing


def _int4_groups() -> Any:
    from compressed_tensors.quantization import QuantizationArgs

    return QuantizationArgs(num_bits=4, strategy="group", group_size=64)


def mse_search(weight: Tensor) -> Any:
    from llmcompressor.observers.grid_search import _grid_search_observer

    return _grid_search_observer(
        weight.view(1, len(weight), -1, 64), _int4_groups(), 0.2, 5, 100, 2.4, 0
    )


def gptq(weight: Tensor) -> Any:
    from llmcompressor.modifiers.gptq.gptq_quantize import quantize_weight

    scale = weight.view(1, len(weight), -1, 64).abs().amax(-1) / 7.5
    hessian = torch.eye(weight.shape[1], device=weight.device)[None] + 0.1
    zero_point = torch.zeros_like(scale, dtype=torch.int8)
    return quantize_weight(weight[None].clone(), hessian, scale, zero_point, None, _int4_groups())


def hqq(weight: Tensor) -> Any:
    from hqq.core.quantize import Quantizer

    codes, meta = Quantizer.quantize(weight, axis=1, device=str(weight.device))
    return codes, meta["scale"], meta["zero"]


def nf4(weight: Tensor) -> Any:
    from bitsandbytes.functional import quantize_4bit

    codes, state = quantize_4bit(weight, quant_type="nf4")
    return codes, state.absmax


def mxfp4(weight: Tensor) -> Any:
    from torchao.prototype.mx_formats.mx_tensor import MXTensor

    cast = MXTensor.to_mx(weight, torch.float4_e2m1fn_x2, 32)
    return cast.qdata, cast.scale


def nvfp4(weight: Tensor) -> Any:
    from torchao.prototype.mx_formats.nvfp4_tensor import NVFP4Tensor

    cast = NVFP4Tensor.to_nvfp4(weight)
    return cast.qdata, cast.scale


def mxfp8(weight: Tensor) -> Any:
    from torchao.prototype.mx_formats.mx_tensor import MXTensor

    cast = MXTensor.to_mx(weight, torch.float8_e4m3fn, 32)
    return cast.qdata, cast.scale


def int8_rows(weight: Tensor) -> Any:
    from torchao.quantization import Int8Tensor, PerRow

    cast = Int8Tensor.from_hp(weight, PerRow())
    return cast.qdata, cast.scale


def _scales(weight: Tensor, group: int) -> Tensor:
    return weight.new_full((len(weight), weight.shape[1] // group), 0.06)


def fake_int4(weight: Tensor) -> Any:
    from compressed_tensors.quantization import fake_quantize

    return fake_quantize(weight, _scales(weight, 64), None, _int4_groups())


def packed_int4(weight: Tensor) -> Any:
    from compressed_tensors.compressors.pack_quantized.helpers import pack_to_int32
    from compressed_tensors.quantization import quantize

    return pack_to_int32(quantize(weight, _scales(weight, 64), None, _int4_groups(), torch.int8), 4)


def packed_fp4(weight: Tensor) -> Any:
    from compressed_tensors.compressors.nvfp4.helpers import pack_fp4_to_uint8
    from compressed_tensors.quantization import QuantizationArgs, quantize

    args = QuantizationArgs(num_bits=4, type="float", strategy="tensor_group", group_size=16)
    return pack_fp4_to_uint8(quantize(weight, _scales(weight, 16), None, args))


# Each with the name that patches it, and the package that it needs.
JOBS: dict[Callable[[Tensor], Any], tuple[str, str]] = {
    **dict.fromkeys([mse_search, gptq], ("llmcompressor", "llmcompressor")),
    hqq: ("hqq", "hqq"),
    nf4: ("bitsandbytes", "bitsandbytes"),
    **dict.fromkeys([mxfp4, nvfp4, mxfp8, int8_rows], ("torchao", "torchao")),
    **dict.fromkeys([fake_int4, packed_int4, packed_fp4], ("llmcompressor", "compressed_tensors")),
}


def weights(layers: int, width: int, device: str) -> list[Tensor]:
    """With the proportions of SmolLM2's, which has a width of 576."""
    narrow, wide = width // 3, width * 8 // 3
    shapes = 2 * [(width, width), (narrow, width), (wide, width)] + [(width, wide)]
    return [(torch.randn(shape, device=device) / 8).bfloat16() for shape in layers * shapes]


def timed(job: Callable[[Tensor], Any], tensors: list[Tensor]) -> tuple[float, list[Any]]:
    start = time.perf_counter()
    results = [job(weight) for weight in tensors]
    if tensors[0].is_cuda:
        torch.cuda.synchronize()
    return time.perf_counter() - start, results


@contextlib.contextmanager
def with_inductor(library: str) -> Iterator[None]:
    """As `patch`, with `torch.compile` at the same places."""
    qfuse.patch(library).undo()
    with contextlib.ExitStack() as stack:
        for name, module in [*sys.modules.items()]:
            if name.startswith("qfuse._libraries.") and hasattr(module, "fused"):
                stack.enter_context(mock.patch.object(module, "fused", _compiled))
        with qfuse.patch(library):
            yield


def _compiled(fn: Callable[..., Any], is_step: bool = False) -> Callable[..., Any]:
    return torch.compile(fn, dynamic=False)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("jobs", nargs="*", help=f"of {', '.join(job.__name__ for job in JOBS)}")
    parser.add_argument("--layers", type=int, default=4)
    parser.add_argument("--width", type=int, default=576, help="a multiple of 192")
    parser.add_argument("--device", default="cuda" if torch.cuda.is_available() else "cpu")
    parser.add_argument("--inductor", action="store_true", help="also compile the same places")
    options = parser.parse_args()
    tensors = weights(options.layers, options.width, options.device)
    ways: dict[str, Any] = {"qfuse": qfuse.patch}
    if options.inductor:
        warm_up("inductor", tensors[0].device)
        ways["inductor"] = with_inductor
    print(
        f"{'job':12}{'':9}{'shipped s':>11}{'patched s':>11}{'ratio':>8}{'again':>8}{'differ':>12}"
    )
    for job, (library, package) in JOBS.items():
        if options.jobs and job.__name__ not in options.jobs:
            continue
        if importlib.util.find_spec(package) is None:
            print(f"{job.__name__:12}{package} isn't installed")
            continue
        job(tensors[1])
        shipped, expected = timed(job, tensors)
        for name, way in ways.items():
            with way(library):
                (first, results), (again, _) = timed(job, tensors), timed(job, tensors)
            figures = f"{shipped:11.2f}{first:11.2f}{shipped / first:7.1f}x{shipped / again:7.1f}x"
            differing = count_differing(results, expected)
            print(f"{job.__name__:12}{name:9}{figures}{differing:12,}", flush=True)


if __name__ == "__main__":
    with empty_caches():
        main()
