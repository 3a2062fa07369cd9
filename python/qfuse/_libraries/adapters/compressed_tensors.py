"""compressed-tensors: its casts, and the packing of their codes."""

from qfuse._libraries.edits import Edits

_CASTS = {
    "quantization.lifecycle.forward": ["fake_quantize", "quantize", "dequantize"],
    "compressors.pack_quantized.helpers": ["pack_to_int32", "unpack_from_int32"],
    "compressors.nvfp4.helpers": ["pack_fp4_to_uint8", "unpack_fp4_from_uint8"],
}


def adapt(edits: Edits) -> None:
    for module, names in _CASTS.items():
        edits.fuse(f"compressed_tensors.{module}", *names, importers=("llmcompressor",))
