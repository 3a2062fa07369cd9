"""Faults planted in generated CUDA C, to show that the simulator finds them."""

import re
import sys

import pytest
import torch
from conformance import assert_identical, call_fused
from direct import traced

FAULTS = [
    (r"__syncthreads\(\);\n    FOR\(n, ", "FOR(n, "),
    (r"swizzled<\d+>(\(row[^)]*\))", r"\1"),
    (r"FOR\(bit, 5\) \{", "FOR(bit, 1) {"),
    (r"%0, %2, %1, 0;", "%0, %1, %2, 0;"),
]


@pytest.mark.parametrize("device", ["cuda"], indirect=True)
@pytest.mark.parametrize("fault", range(len(FAULTS)), ids=["barrier", "stage", "shuffle", "order"])
def test_a_planted_fault_changes_the_result(fault, device, monkeypatch):
    if (simulator := sys.modules.get("simulator")) is None:
        pytest.skip("this takes `-p simulator`")

    def fn(x):
        """Its constant gives each fault a kernel of its own."""
        groups = x.unflatten(1, (-1, 64))
        codes = (groups / groups.amax(-1, keepdim=True) * (91 + fault)).round().clamp(-128, 127)
        codes = codes.to(torch.int8).flatten(1)
        return codes if fault == 3 else codes.t().contiguous()

    translated = simulator.translated
    monkeypatch.setattr(simulator, "translated", lambda c: translated(re.sub(*FAULTS[fault], c)))
    x = torch.randn(256, 512, device=device)
    with pytest.raises(AssertionError, match="elements wrong"):
        assert_identical(call_fused(traced(fn, x), x), fn(x))
