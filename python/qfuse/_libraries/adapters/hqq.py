"""HQQ: a step of its solver. The library's own loop still decides when to stop."""

from qfuse._libraries.edits import Edits


def adapt(edits: Edits) -> None:
    edits.fuse("hqq.core.optimize", "optimize_weights_proximal_legacy_step")
