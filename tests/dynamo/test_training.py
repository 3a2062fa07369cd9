"""Training, changing shapes, threads, processes and streams."""

import functools
import gc
import subprocess
import sys
import tracemalloc
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
import torch
from conformance import assert_identical, call_fused
from qat_model import qat_model, train
from torch.ao import quantization
from torch.utils.checkpoint import checkpoint

import qfuse
from benchmarks.workloads import group_fp8, per_token_int8
from qfuse import _native

pytestmark = pytest.mark.filterwarnings("error:qfuse")
compile_ = functools.partial(torch.compile, backend="qfuse")
ROUTES = {"compile": compile_, "jit": qfuse.jit}


def plain(model, _device):
    return model


def autocast(model, device):
    return torch.autocast(device, torch.bfloat16)(lambda x: model(x))


def checkpointed(model, _device):
    # A layer that is computed again mustn't observe again.
    model[1].eval()
    return lambda x: checkpoint(model[1], model[0](x), use_reentrant=False)


@pytest.mark.parametrize("how", [plain, autocast, checkpointed])
def test_compiled_training_is_aot_eagers_with_both_passes_fused(how, device):
    results = []
    for backend in ("aot_eager", "qfuse"):
        model = qat_model(device=device)
        buffer, call = model[0].inputs.peak, torch.compile(how(model, device), backend=backend)
        results.append([train(model, call, 20, device), dict(model.state_dict())])
        assert model[0].inputs.peak is buffer
    assert_identical(*results)
    loss = call_fused(call, torch.randn(8, 64, device=device)).sum()
    call_fused(loss.backward)


@pytest.mark.parametrize("how", [plain, autocast, checkpointed])
@pytest.mark.usefixtures("fuse_at_any_size")
def test_accelerated_training_is_eagers(how, device):
    models = [qfuse.accelerate(qat_model(device=device)), qat_model(device=device)]
    assert_identical(
        *([train(m, how(m, device), 20, device), dict(m.state_dict())] for m in models)
    )
    call_fused(models[0](torch.randn(8, 64, device=device)).sum().backward)


def peak_bytes(step, device):
    if device == "cuda":
        torch.cuda.reset_peak_memory_stats()
        before = torch.cuda.memory_allocated()
        step()
        return torch.cuda.max_memory_allocated() - before
    with torch.profiler.profile(profile_memory=True) as profile:
        step()
    events = [e for e in profile.profiler.kineto_results.events() if e.name() == "[memory]"]
    changes = [event.nbytes() for event in sorted(events, key=lambda event: event.start_ns())]
    return int(torch.tensor(changes).cumsum(0).max())


@pytest.mark.parametrize("route", [compile_, qfuse.accelerate])
def test_peak_memory_is_no_higher_than_eagers(route, device):
    x, peaks = torch.randn(256, 256, device=device), []
    for model in (route(qat_model(256, device)), qat_model(256, device)):
        for _ in range(2):
            model(x).sum().backward()
        peaks.append(peak_bytes(lambda: model(x).sum().backward(), device))  # noqa: B023
    assert 0 < peaks[0] <= peaks[1]


@pytest.mark.parametrize("route", [functools.partial(compile_, dynamic=True), qfuse.jit])
def test_a_thousand_lengths_compile_nothing_and_leave_memory_flat(route):
    compiled, marks = route(group_fp8), []
    x = torch.randn(2, 1400, 256)
    tracemalloc.start()
    for length in range(2, 1302):
        if length in (302, 1301):
            gc.collect()
            marks.append((tracemalloc.get_traced_memory()[0], _native.cpu_compilations()))
        call_fused(
            compiled, x[:, :length].contiguous().view(-1, 256)
        ) if route is not qfuse.jit else compiled(x[0, :length])
    tracemalloc.stop()
    assert marks[1][0] < marks[0][0] + 500_000
    assert marks[1][1] == marks[0][1]


@pytest.mark.parametrize("route", ROUTES)
@pytest.mark.usefixtures("fuse_at_any_size")
def test_calls_from_several_threads(route, device):
    compiled = ROUTES[route](per_token_int8)
    inputs = [torch.randn(64 * (1 + n % 3), 2048, device=device) for n in range(48)]
    if not hasattr(torch.fx._symbolic_trace, "_is_fx_tracing_tls"):
        # In such a release, `torch.compile` raises on one thread while AOTAutograd traces on
        # another.
        for x in inputs[:3]:
            compiled(x)
    with ThreadPoolExecutor(4) as pool:
        results = [*pool.map(compiled, inputs)]
    assert_identical(results, [*map(per_token_int8, inputs)])


@pytest.mark.parametrize("route", ROUTES)
@pytest.mark.filterwarnings("ignore:.*fork")
def test_calls_from_a_forked_data_loader_worker(route):
    compiled, inputs = ROUTES[route](per_token_int8), [torch.randn(512, 2048) for _ in range(4)]
    call_fused(compiled, inputs[0])
    loader = torch.utils.data.DataLoader(
        inputs, None, num_workers=2, multiprocessing_context="fork", timeout=120,
        collate_fn=functools.partial(call_fused, compiled),
    )  # fmt: skip
    assert_identical([*loader], [*map(per_token_int8, inputs)])


@pytest.mark.parametrize("wrapper", ["ddp", "fsdp2"])
def test_two_ranks_train_as_without_qfuse(wrapper, tmp_path):
    script = Path(__file__).parents[1] / "support" / "two_ranks.py"
    command = [sys.executable, script, wrapper, tmp_path / "rendezvous"]
    ranks = [subprocess.Popen([*command, rank], stderr=subprocess.PIPE, text=True) for rank in "01"]
    try:
        for rank in ranks:
            assert rank.wait(300) == 0, rank.stderr.read()[-3000:]
    finally:
        for rank in ranks:
            rank.kill()


@pytest.mark.parametrize("route", ROUTES)
@pytest.mark.parametrize("device", ["cuda"], indirect=True)
def test_side_streams(route, device):
    compiled, x = ROUTES[route](per_token_int8), torch.zeros(512, 4096, device=device)
    compiled(x)
    torch.cuda.synchronize()
    with torch.cuda.stream(torch.cuda.Stream()):
        # A kernel on any other stream would run during the wait, and see zeros.
        torch.cuda._sleep(200_000_000)
        actual = call_fused(compiled, x.normal_())
        torch.cuda.current_stream().synchronize()
    assert_identical(actual, per_token_int8(x))


def test_reduce_overhead(device):
    compiled = compile_(per_token_int8, mode="reduce-overhead")
    inputs = [torch.randn(16, 256, device=device) for _ in range(5)]
    results = [compiled(x) for x in inputs[:-1]]
    before = _native.kernels_run()
    results.append(compiled(inputs[-1]))
    # A CUDA graph launches its kernels by itself.
    assert (_native.kernels_run() == before) == (device == "cuda")
    assert_identical(results, [*map(per_token_int8, inputs)])

    models = qat_model(device=device), qat_model(device=device)
    calls = (
        compile_(models[0], mode="reduce-overhead"),
        torch.compile(models[1], backend="aot_eager"),
    )
    assert_identical(
        *(
            [train(m, c, 6, device), dict(m.state_dict())]
            for m, c in zip(models, calls, strict=True)
        )
    )


@pytest.mark.parametrize("version", [0, 1])
def test_observers_that_a_checkpoint_repeats_move_as_eagers_do(version):
    results = []
    for route in (qfuse.accelerate, lambda model: model):
        torch.manual_seed(0)
        model = torch.nn.Sequential(torch.nn.Linear(64, 32), torch.nn.Linear(32, 8))
        model.qconfig = quantization.get_default_qat_qconfig("x86", version)
        model = route(quantization.prepare_qat(model))
        for step in range(1, 5):
            checkpoint(model, torch.randn(16, 64) * step, use_reentrant=False).sum().backward()
        results.append([[p.grad for p in model.parameters()], dict(model.state_dict())])
    assert_identical(*results)


def test_a_repeated_call_that_stops_early_still_sets_its_attributes():
    class Peaks(torch.nn.Module):
        def forward(self, x):
            self.total = self.total + x.detach().abs().amax()
            return (x * 2).tanh() * x

    totals = []
    for route in (qfuse.jit, lambda module: module):
        module = Peaks()
        module.total, call = torch.zeros(()), route(module)
        for _ in range(3):
            checkpoint(
                call, torch.ones(8, requires_grad=True), use_reentrant=False
            ).sum().backward()
        totals.append(module.total.item())
    assert totals == [6, 6]
