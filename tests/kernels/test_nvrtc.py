"""Every CUDA kernel compiles to a cubin, and is compiled once. None of this needs a GPU."""

import pytest
import torch
from cuda_without_gpu import Regions, regions_of
from direct import traced
from edge_cases import CASES
from random_graphs import RandomGraph
from refusals import skipped_if_eager_says
from test_lookups import INDEXING
from test_rewrites import EDGES, ONLY_ON_CUDA, operands
from test_rows import ROWS

import qfuse
from benchmarks.recipes import LOOKUPS, RECIPES
from benchmarks.workloads import WORKLOADS, per_token_fp8
from qfuse import _native
from qfuse._runtime import program as _program

pytestmark = pytest.mark.skipif(torch.version.cuda is None, reason="this PyTorch ships no NVRTC")
ARCHITECTURES = [75, 80, 90, 100]


@pytest.mark.parametrize("name", WORKLOADS)
def test_workloads(name):
    workload = WORKLOADS[name]
    for size in ((128, 256), (4096, 8192)):
        for mode in ("default",) if size[0] == 128 else ("fast",):
            regions = regions_of(workload.fn, *workload.inputs(*size, "cpu"), mode=mode)
            for architecture in ARCHITECTURES:
                assert regions.compile_for(architecture, newest=architecture == 100)


@pytest.mark.parametrize("name", [name for name in CASES if name != "empty_batch"])
def test_edge_cases(name):
    fn, args = CASES[name]()
    if name == "int8_clamp_with_wider_bounds":
        with skipped_if_eager_says("without overflow"):
            fn(*args)
    regions = regions_of(fn, *args)
    for architecture in ARCHITECTURES:
        assert regions.compile_for(architecture)


@pytest.mark.parametrize("architecture", ARCHITECTURES)
def test_random_graphs(architecture):
    with Regions() as regions:
        for seed in range(100 * architecture, 100 * architecture + 60):
            graph = RandomGraph(seed, "cpu", largest=600_000 if seed % 4 == 0 else 20_000)
            _program.Program(graph.graph, {}, fast=True)(list(graph.inputs))
    assert len(regions.compile_for(architecture)) > 30


@pytest.mark.parametrize("name", ONLY_ON_CUDA)
def test_rewrites_on_the_oldest_architecture(name):
    args = [x[:64] for x in operands("cpu")]
    with Regions() as seen:
        for fn in EDGES[name]:
            traced(fn, *args)(*args)
    assert seen.compile_for(75)


@pytest.mark.parametrize(
    ("dtype", "step"),
    [(torch.bfloat16, lambda x: x + x * 0.5), (torch.float32, lambda x: torch.where(x > 1, x, -x))],
    ids=["sums", "choices"],
)
def test_a_chain_whose_every_value_is_used_twice(dtype, step):
    """It has 2^60 paths, so following each would never end."""

    def fn(x):
        x = x / x.amax(-1, keepdim=True)
        for _ in range(60):
            x = step(x)
        return x.round()

    assert regions_of(qfuse.jit(fn), torch.randn(64, 256, dtype=dtype)).compile_for(80)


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


@pytest.mark.parametrize("name", ["per_token_int8", "group_fp8", "group_int4", "qat_int4", "mxfp4"])
@pytest.mark.parametrize("sizes", [(2, 3, 17, 64, 100, 127), (342, 500, 682)], ids=str)
def test_the_sizes_of_a_class_have_one_source(name, sizes):
    def sources(rows):
        regions = regions_of(qfuse.jit(workload.fn), *workload.inputs(rows, 768, "cpu"))
        return [code.partition("// For sm_")[2] for code in regions.compile_for(90)]

    workload = WORKLOADS[name]
    first = sources(sizes[0])
    assert [rows for rows in sizes if sources(rows) != first] == []


@pytest.mark.parametrize("name", INDEXING)
def test_lookups(name):
    args = torch.randn(21, 67).bfloat16(), torch.randint(67, (21, 67))
    assert regions_of(qfuse.jit(INDEXING[name]), *args).compile_for(90)


@pytest.mark.parametrize("name", ROWS)
def test_row_lookups(name):
    args = torch.randn(24, 1032).bfloat16(), torch.randint(24, (37,))
    assert regions_of(qfuse.jit(ROWS[name]), *args).compile_for(90)


@pytest.mark.parametrize("name", RECIPES | LOOKUPS)
def test_further_recipes(name):
    recipe = (RECIPES | LOOKUPS)[name]
    assert regions_of(qfuse.jit(recipe.fn), *recipe.inputs(256, 768, "cpu")).compile_for(90)
