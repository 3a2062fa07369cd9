"""CPU results of 32 MiB or more are written past the cache, wherever their rows are aligned."""

import pytest
import torch
from conformance import assert_identical, call_fused
from direct import traced

from qfuse._runtime.observer import Observer

pytestmark = pytest.mark.parametrize("target", ["avx512", "avx2"], indirect=True)
LAYOUTS = {
    "flat": lambda x: x + x,
    "rows": lambda x: x - x[:, :1],
    "pairs": lambda x: torch.stack((x, -x), -1),
    "shifted": lambda x: torch.cat((x[:, :1], -x), 1),
    "transposed": lambda x: (-x).t().contiguous(),
}


@pytest.mark.parametrize("dtype", [torch.int8, torch.float16, torch.float32, torch.int64], ids=str)
@pytest.mark.parametrize("cols", [4096, 1032, 4099])
def test_large_results(cols, dtype, target):
    x = torch.randint(1, 60, (2**25 // dtype.itemsize // cols + cols % 5 - 1, cols), dtype=dtype)
    for fn in LAYOUTS.values():
        result, expected = call_fused(traced(fn, x[:9]), x)[0], fn(x)
        assert result.nbytes >= 2**25
        assert_identical(result, expected)


@pytest.mark.parametrize(("rows", "streams"), [(2047, False), (2048, True)])
def test_smaller_ones_stay_in_the_cache(rows, streams, target):
    x = torch.ones(rows, 4096)
    with Observer() as seen:
        traced(torch.neg, x)(x)
    assert ("vmovntps" in seen.kernels[0].code) == streams
