"""Further recipes, after what real libraries do, which show whether speed holds more widely."""

import torch
from torch import Tensor

from benchmarks.workloads import FP8, FP8_MAX, Inputs, Workload, per_token_fp8


def column_int8(x: Tensor) -> tuple[Tensor, Tensor]:
    """A scale for each column, as for a weight that is stored input-major."""
    scale = x.abs().amax(0, keepdim=True).float().clamp(min=1e-8) / 127
    return (x / scale).round().clamp(-127, 127).to(torch.int8), scale


def column_group_int4(w: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """Asymmetric int4 in groups of 64 down the columns, with eight rows packed in an int32."""
    groups = w.unflatten(0, (-1, 64)).float()
    low, high = groups.amin(1, keepdim=True).clamp(max=0), groups.amax(1, keepdim=True).clamp(min=0)
    scale = ((high - low) / 15).clamp(min=1e-6)
    zero = (-low / scale).round()
    codes = ((groups / scale).round() + zero).clamp(0, 15).int().view(-1, 8, w.shape[1])
    packed = codes[:, 0]
    for row in range(1, 8):
        packed = packed | (codes[:, row] << 4 * row)
    return packed, scale.to(w.dtype), zero.to(torch.uint8)


def group_int2(x: Tensor) -> tuple[Tensor, Tensor]:
    """Groups of 16, four codes a byte."""
    groups = x.unflatten(-1, (-1, 16))
    scale = groups.abs().amax(-1, keepdim=True).clamp(min=1e-4) / 1.5
    codes = (groups / scale + 1.5).round().clamp(0, 3).to(torch.uint8).flatten(-2)
    packed = codes[:, 0::4] | codes[:, 1::4] << 2 | codes[:, 2::4] << 4 | codes[:, 3::4] << 6
    return packed, scale


def split_half_int4(x: Tensor) -> tuple[Tensor, Tensor]:
    """Blocks of 32 scaled by their signed peak, with each half of a block in its own nibbles."""
    blocks = x.unflatten(-1, (-1, 32)).float()
    low, high = blocks.amin(-1, keepdim=True), blocks.amax(-1, keepdim=True)
    scale = torch.where(-low > high, low, high) / -8
    inverse = torch.where(scale == 0, 0.0, scale.reciprocal())
    codes = (blocks * inverse + 8.5).floor().clamp(0, 15).to(torch.uint8)
    return codes[..., :16] | codes[..., 16:] << 4, scale.half()


def transposed_fp8(x: Tensor) -> tuple[Tensor, Tensor]:
    """A gradient's rows in E5M2, from a tensor that is stored transposed."""
    scale = 57344.0 / x.abs().amax(-1, keepdim=True).float().clamp(min=1e-12)
    return (x.float() * scale).clamp(-57344, 57344).to(torch.float8_e5m2).contiguous(), scale


def kv_cache_int8(qkv: Tensor) -> tuple[Tensor, ...]:
    """The keys and values of a fused projection, with a scale for each head of 64."""
    results: list[Tensor] = []
    for part in qkv.chunk(4, -1)[2:]:
        heads = part.unflatten(-1, (-1, 64))
        scale = heads.abs().amax(-1, keepdim=True).clamp(min=1e-4) / 127
        results += [(heads / scale).round().clamp(-128, 127).to(torch.int8), scale]
    return tuple(results)


def smoothed_static_int8(x: Tensor, smoothing: Tensor) -> Tensor:
    """A factor for each channel, and then one scale that was found by calibration."""
    return (x / smoothing / 0.05).round().clamp(-128, 127).to(torch.int8)


def dequant_block_fp8(codes: Tensor, scale: Tensor) -> Tensor:
    wide = scale.repeat_interleave(128, 0).repeat_interleave(128, 1)
    return (codes.float() * wide).bfloat16()


def dequant_codebook(packed: Tensor, peak: Tensor, codebook: Tensor) -> Tensor:
    """Four-bit indices into a table, in blocks of 64."""
    codes = torch.stack((packed >> 4, packed & 15), -1).view(packed.shape[0], -1, 64)
    return (codebook[codes.long()] * peak).half().flatten(-2)


def rotated_fp8(x: Tensor) -> tuple[Tensor, Tensor]:
    """A Hadamard rotation of each four values, which spreads outliers, and then FP8 rows."""
    a, b, c, d = x.float().unflatten(-1, (-1, 4)).unbind(-1)
    a, b, c, d = a + b, a - b, c + d, c - d
    rotated = torch.stack((a + c, b + d, a - c, b - d), -1).flatten(-2) * 0.5
    scale = rotated.abs().amax(-1, keepdim=True).clamp(min=1e-12) / FP8_MAX
    return (rotated / scale).clamp(-FP8_MAX, FP8_MAX).to(FP8), scale


def embedding_fp8(tokens: Tensor, weight: Tensor) -> tuple[Tensor, ...]:
    return per_token_fp8(torch.embedding(weight, tokens))


def dequant_act_order(packed: Tensor, zero: Tensor, scale: Tensor, group: Tensor) -> Tensor:
    """GPTQ's layout: eight rows in an int32, and each row names the group that it belongs to."""
    shifts = torch.arange(0, 32, 4, dtype=torch.int32, device=packed.device)
    codes = (packed[:, None] >> shifts[:, None] & 15).to(torch.int8).flatten(0, 1)
    return (codes - zero[group]) * scale[group]


def _normal(dtype: torch.dtype) -> Inputs:
    return lambda rows, cols, device: (torch.randn(rows, cols, device=device).to(dtype),)


def _transposed(rows: int, cols: int, device: str) -> tuple[Tensor, ...]:
    return (torch.randn(cols, rows, device=device).bfloat16().t(),)


def _with_smoothing(rows: int, cols: int, device: str) -> tuple[Tensor, ...]:
    return torch.randn(rows, cols, device=device).half(), torch.rand(cols, device=device).half() + 1


def _blocks(rows: int, cols: int, device: str) -> tuple[Tensor, ...]:
    codes = (torch.randn(rows, cols, device=device) * 50).to(FP8)
    return codes, torch.rand(rows // 128, cols // 128, device=device)


def _indices(rows: int, cols: int, device: str) -> tuple[Tensor, ...]:
    packed = torch.randint(256, (rows, cols // 2), dtype=torch.uint8, device=device)
    codebook = torch.linspace(-0.9, 0.9, 16, device=device).erfinv()
    return packed, torch.rand(rows, cols // 64, 1, device=device), codebook


def _tokens(rows: int, cols: int, device: str) -> tuple[Tensor, ...]:
    return torch.randperm(rows, device=device), torch.randn(rows, cols, device=device).bfloat16()


def _act_order(rows: int, cols: int, device: str) -> tuple[Tensor, ...]:
    packed = torch.randint(-(2**31), 2**31, (rows // 8, cols), dtype=torch.int32, device=device)
    zero = torch.randint(16, (rows // 128, cols), dtype=torch.int8, device=device)
    scale = torch.rand(zero.shape, device=device).half()
    return packed, zero, scale, torch.randperm(rows, device=device) // 128


RECIPES = {
    "column_int8": Workload(column_int8, _normal(torch.bfloat16), passes=2),
    "column_group_int4": Workload(column_group_int4, _normal(torch.float16)),
    "group_int2": Workload(group_int2, _normal(torch.bfloat16)),
    "split_half_int4": Workload(split_half_int4, _normal(torch.float32)),
    "transposed_fp8": Workload(transposed_fp8, _transposed, passes=2),
    # It reads half of its input.
    "kv_cache_int8": Workload(kv_cache_int8, _normal(torch.float16), passes=0.5),
    "smoothed_static_int8": Workload(smoothed_static_int8, _with_smoothing),
    "dequant_block_fp8": Workload(dequant_block_fp8, _blocks),
    "dequant_codebook": Workload(dequant_codebook, _indices),
    "rotated_fp8": Workload(rotated_fp8, _normal(torch.bfloat16)),
}
# These are run by name.
LOOKUPS = {
    "embedding_fp8": Workload(embedding_fp8, _tokens),
    "dequant_act_order": Workload(dequant_act_order, _act_order),
}
