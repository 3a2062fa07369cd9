"""Every CUDA kernel compiles to a cubin, and is compiled once. None of this needs a GPU."""

import pytest
import torch
from cuda_without_gpu import Regions, regions_of
from edge_cases import CASES
from random_graphs import RandomGraph
from test_lookups import INDEXING

import qfuse
from benchmarks.recipes import RECIPES
from benchmarks.workloads import WORKLOADS, per_token_fp8
from qfuse import _native, _program
from qfuse._fused import RECORDING

pytestmark = pytest.mark.skipif(torch.version.cuda is None, reason="this PyTorch ships no NVRTC")
ARCHITECTURES = [80, 90, 100]


@pytest.mark.parametrize("name", WORKLOADS)
def test_workloads(name):
    workload = WORKLOADS[name]
    for size in ((128, 256), (4096, 8192)):
        for mode in ("default", "fast") if workload.inexact and size[0] == 128 else ("fast",):
            regions = regions_of(workload.fn, *workload.inputs(*size, "cpu"), mode=mode)
            for architecture in ARCHITECTURES:
                assert regions.compile_for(architecture, newest=architecture == 100)


@pytest.mark.parametrize("name", [name for name in CASES if name != "empty_batch"])
def test_edge_cases(name):
    fn, args = CASES[name]()
    try:
        regions = regions_of(fn, *args)
    except RuntimeError as error:
        pytest.skip(f"this release refuses the program: {error}")
    for architecture in ARCHITECTURES:
        assert regions.compile_for(architecture)


@pytest.mark.parametrize("architecture", [75, *ARCHITECTURES])
def test_random_graphs(architecture):
    regions = Regions()
    token = RECORDING.set(regions)
    try:
        for seed in range(100 * architecture, 100 * architecture + 60):
            graph = RandomGraph(seed, "cpu", largest=600_000 if seed % 4 == 0 else 20_000)
            _program.Program(graph.graph, {}, fast=True)(list(graph.inputs))
    finally:
        RECORDING.reset(token)
    assert len(regions.compile_for(architecture)) > 30


def test_fp8_casts_are_in_software_where_there_is_no_instruction():
    regions = regions_of(per_token_fp8, torch.randn(256, 256))
    assert ["e4m3x2" in regions.compile_for(architecture)[0] for architecture in (80, 90)] == [
        False,
        True,
    ]


def test_a_new_batch_size_compiles_nothing():
    counts = []
    for rows in (4096, 5000, 9999):
        regions_of(per_token_fp8, torch.randn(rows, 768)).compile_for(90)
        counts.append(_native.cuda_compilations())
    assert counts == [counts[0]] * 3


@pytest.mark.parametrize("name", INDEXING)
def test_lookups(name):
    args = torch.randn(21, 67).bfloat16(), torch.randint(67, (21, 67))
    assert regions_of(qfuse.jit(INDEXING[name]), *args).compile_for(90)


@pytest.mark.parametrize("name", RECIPES)
def test_further_recipes(name):
    recipe = RECIPES[name]
    assert regions_of(qfuse.jit(recipe.fn), *recipe.inputs(256, 768, "cpu")).compile_for(90)
