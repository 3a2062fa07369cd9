"""Random graphs against eager. QFUSE_TEST_GRAPHS sets how many, and QFUSE_TEST_SEED the first."""

import os

import pytest
from conformance import assert_identical
from random_graphs import RandomGraph

from qfuse import _native, _program

FIRST = int(os.environ.get("QFUSE_TEST_SEED", "0"))
COUNT = int(os.environ.get("QFUSE_TEST_GRAPHS", "1600"))
BATCHES = 8


def run(seeds, device, **options):
    before = _native.kernels_run()
    for seed in seeds:
        graph = RandomGraph(seed, device, **options)
        try:
            assert_identical(
                _program.Program(graph.module.graph, {}, fast=False)(list(graph.inputs)),
                graph.expected,
            )
        except Exception as error:
            operands = [(x.dtype, tuple(x.shape), x.stride()) for x in graph.inputs]
            error.add_note(f"seed {seed} on {operands}:{graph.module.code}")
            raise
    assert _native.kernels_run() - before >= len(seeds) // 2


def seeds_of(batch, count, device):
    # A CUDA kernel takes a hundred times as long to compile.
    return range(FIRST + batch, FIRST + (count // 4 if device == "cuda" else count), BATCHES)


@pytest.mark.parametrize("batch", range(BATCHES))
def test_small_tensors(batch, target):
    run(seeds_of(batch, COUNT, target), target)


@pytest.mark.parametrize("batch", range(BATCHES))
def test_tensors_larger_than_a_tile(batch, target):
    run(seeds_of(batch, COUNT // 10, target), target, largest=600_000)
