"""Shows that appending a token to a cache takes the same time whatever the cache's length."""

import torch

import qfuse
from benchmarks.algorithms import cache_append
from qfuse import _native
from qfuse._tools.measure import timing

HEADS, WIDTH = 8, 128


def main() -> None:
    device = torch.device("cuda" if torch.cuda.is_available() else "cpu")
    keys = torch.randn(1, HEADS * WIDTH, dtype=torch.bfloat16, device=device)
    print(f"{'length':>9}{'eager':>9}{'jit':>9}{'compile':>9}  (microseconds, {device})")
    for length in (2**8, 2**13, 2**18):
        cache = torch.zeros(length, HEADS, WIDTH, dtype=torch.int8, device=device)
        scales = torch.zeros(length, HEADS, 1, device=device)
        args = keys, torch.tensor([length // 2], device=device), cache, scales
        routes = {
            "jit": qfuse.jit(cache_append),
            "compile": torch.compile(cache_append, backend="qfuse", dynamic=False),
        }
        for name, fn in routes.items():
            fn(*args)
            launches = _native.kernels_run()
            fn(*args)
            if _native.kernels_run() == launches:
                raise RuntimeError(f"{name}: no qfuse kernel ran")
        times = timing.median_seconds({"eager": cache_append} | routes, [args], device)
        print(f"{length:9,}" + "".join(f"{seconds * 1e6:9.1f}" for seconds in times.values()))


if __name__ == "__main__":
    main()
