"""compressed-tensors: its fake quantization, which searches call again and again."""

from qfuse._libraries.edits import Edits


def adapt(edits: Edits) -> None:
    forward = "compressed_tensors.quantization.lifecycle.forward"
    edits.fuse(forward, "fake_quantize", importers=("llmcompressor",))
