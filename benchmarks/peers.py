"""Times hand-written quantizers beside the same job in plain PyTorch under qfuse."""

import argparse
import warnings
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from benchmarks.workloads import FP8, FP8_MAX
from qfuse import _native
from qfuse._tools.measure import timing
from qfuse._tools.measure.contest import machine_of

# The peer, whose result `codes` reads, and the plain function.
Job = tuple[Callable[[Tensor], Any], Callable[[Tensor], Any]]


def dynamic_quantize_linear(_x: Tensor) -> Job:
    import onnxruntime
    from onnx import TensorProto, helper

    outputs = {"y": TensorProto.UINT8, "scale": TensorProto.FLOAT, "zero": TensorProto.UINT8}
    graph = helper.make_graph(
        [helper.make_node("DynamicQuantizeLinear", ["x"], [*outputs])],
        "quantize",
        [helper.make_tensor_value_info("x", TensorProto.FLOAT, None)],
        [helper.make_tensor_value_info(name, kind, None) for name, kind in outputs.items()],
    )
    model = helper.make_model_gen_version(graph, opset_imports=[helper.make_opsetid("", 13)])
    settings = onnxruntime.SessionOptions()
    settings.intra_op_num_threads = torch.get_num_threads()
    # Its threads spin during a call, but not into the next contender's turn.
    settings.add_session_config_entry("session.force_spinning_stop", "1")
    session = onnxruntime.InferenceSession(model.SerializeToString(), settings)

    def plain(x: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        low, high = x.amin().clamp(max=0), x.amax().clamp(min=0)
        scale = (high - low) / 255
        zero = (-low / scale).clamp(0, 255).round()
        return ((x / scale).round() + zero).clamp(0, 255).byte(), scale, zero.byte()

    return lambda x: session.run(None, {"x": x.numpy()}), plain


def quantize_per_tensor(_x: Tensor) -> Job:
    def plain(x: Tensor) -> Tensor:
        return ((x * (1 / 0.04)).round() + 128).clamp(0, 255).byte()

    return lambda x: torch.quantize_per_tensor(x, 0.04, 128, torch.quint8), plain


def quantize_per_channel(x: Tensor) -> Job:
    scale, zero = x.abs().amax(1).double() / 127, torch.randint(-8, 8, x.shape[:1])

    def plain(x: Tensor) -> Tensor:
        steps = x * (1 / scale.float())[:, None]
        return (steps.round() + zero[:, None]).clamp(-128, 127).char()

    return lambda x: torch.quantize_per_channel(x, scale, zero, 0, torch.qint8), plain


def _scaled_to_fp8(x: Tensor, dims: tuple[int, ...]) -> tuple[Tensor, Tensor]:
    """torchao's arithmetic: a product with 448 over the peak, and that factor's reciprocal."""
    peak = x.abs().amax(dims, keepdim=True).float().clamp(min=1e-12).double()
    factor = (torch.full_like(peak, FP8_MAX) / peak).float()
    return (x * factor).clamp(-FP8_MAX, FP8_MAX).to(FP8), factor.reciprocal().squeeze(dims)


def torchao_group_fp8(_x: Tensor) -> Job:
    from torchao.prototype.blockwise_fp8_training import kernels

    def plain(x: Tensor) -> tuple[Tensor, Tensor]:
        codes, scale = _scaled_to_fp8(x.unflatten(-1, (-1, 128)), (2,))
        return codes.flatten(-2), scale.t().contiguous().t()

    return kernels.triton_fp8_blockwise_act_quant_lhs, plain


def torchao_block_fp8(_x: Tensor) -> Job:
    from torchao.prototype.blockwise_fp8_training import kernels

    def plain(x: Tensor) -> tuple[Tensor, Tensor]:
        codes, scale = _scaled_to_fp8(x.view(len(x) // 128, 128, -1, 128), (1, 3))
        return codes.reshape(x.shape).t().contiguous().t(), scale.t().contiguous().t()

    return kernels.triton_fp8_blockwise_weight_quant_rhs, plain


def torchao_block_fp8_by_rows(_x: Tensor) -> Job:
    from torchao.prototype.blockwise_fp8_training import kernels

    def plain(x: Tensor) -> tuple[Tensor, Tensor]:
        codes, scale = _scaled_to_fp8(x.view(len(x) // 128, 128, -1, 128), (1, 3))
        return codes.reshape(x.shape).t(), scale.t()

    return kernels.triton_fp8_blockwise_weight_quant_transposed_rhs, plain


# For each kind of device, the dtype of the input and the jobs.
JOBS = {
    "cpu": (torch.float32, (dynamic_quantize_linear, quantize_per_tensor, quantize_per_channel)),
    "cuda": (torch.bfloat16, (torchao_group_fp8, torchao_block_fp8, torchao_block_fp8_by_rows)),
}


def codes(result: Any) -> Tensor:
    first = torch.as_tensor(result[0] if isinstance(result, list | tuple) else result)
    return (first.int_repr() if first.is_quantized else first).view(torch.uint8)


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.peers", description=__doc__)
    parser.add_argument("--device", default="cuda" if torch.cuda.is_available() else "cpu")
    parser.add_argument("--rows", type=int, default=4096)
    parser.add_argument("--cols", type=int, default=8192)
    options = parser.parse_args()
    warnings.filterwarnings("ignore", ".*deprecated")
    torch.manual_seed(0)
    device, shape = torch.device(options.device), [options.rows, options.cols]
    dtype, jobs = JOBS[device.type]
    sets = timing.rotation(lambda: (torch.randn(shape, dtype=dtype, device=device),), device)
    (x,) = sets[0]
    print(f"{machine_of(device)}, {dtype} {shape}\n")
    print(f"{'job':26}{'peer us':>10}{'qfuse us':>10}{'ratio':>8}{'codes differ':>14}")
    for job in jobs:
        peer, plain = job(x)
        ours = torch.compile(plain, backend="qfuse", dynamic=False)
        before = _native.kernels_run()
        differing = int((codes(peer(x)) != codes(ours(x))).sum())
        if _native.kernels_run() == before:
            raise SystemExit(f"{job.__name__}: no qfuse kernel ran")
        times = timing.median_seconds({"peer": peer, "qfuse": ours}, sets, device)
        theirs, own = times["peer"] * 1e6, times["qfuse"] * 1e6
        print(f"{job.__name__:26}{theirs:10.1f}{own:10.1f}{theirs / own:7.2f}x{differing:14,}")


if __name__ == "__main__":
    main()
