"""What still fuses under `jit`'s rules, what runs eagerly, and what a recording leaves behind."""

import contextlib
import copy
import gc
import logging
import sys
import threading
import time
import types
import warnings
import weakref

import numpy as np
import pytest
import torch
from conformance import assert_identical, call_fused
from torch.utils import _python_dispatch

import qfuse
from qfuse import _native
from qfuse._jit import cache, cache_of, costs

pytestmark = pytest.mark.filterwarnings("error:qfuse")
LOGGER = logging.getLogger(__name__)


def with_numpy(x):
    return x * float(np.sqrt(2.0)) + np.float32(3) * np.finfo(np.float16).eps.item()


def with_unused_branches(x):
    if isinstance(x, np.ndarray | torch.Stream) or x.dim() > 5:
        print(time.time(), np.random.rand())
    return x * 2 if len(x) else x * time.time()


def with_imports(x):
    import math

    from torch.nn.functional import relu

    return relu(x) * math.sqrt(2)


def with_logging(x):
    LOGGER.info("a shape of %s", x.shape)
    warnings.warn("it is old", PendingDeprecationWarning, stacklevel=1)
    return x * 2


@torch.inference_mode()
def with_modes(x):
    with torch.no_grad(), torch.autocast("cpu", enabled=False):
        return x * torch.finfo(x.dtype).eps


@pytest.mark.filterwarnings("ignore:it is old")
@pytest.mark.parametrize(
    "fn", [with_numpy, with_unused_branches, with_imports, with_logging, with_modes]
)
def test_these_are_replayed(fn):
    jitted = qfuse.jit(fn)
    for _ in range(3):
        x = torch.randn(8)
        actual, expected = call_fused(jitted, x), fn(x)
        assert_identical([actual, actual.is_inference()], [expected, expected.is_inference()])
    assert cache_of(jitted).traces.hits == 2


def test_equal_copies_of_a_config_share_a_recording():
    args = pytest.importorskip("compressed_tensors.quantization").QuantizationArgs(num_bits=4)
    from compressed_tensors.quantization.lifecycle.forward import fake_quantize

    jitted, given = qfuse.jit(fake_quantize), (torch.randn(8, 8), torch.ones(1) / 3, torch.zeros(1))
    for bits in (4, 4, 3, 4, 3):
        config = copy.deepcopy(args)
        config.num_bits = bits
        expected = fake_quantize(*given, config)
        assert_identical(call_fused(jitted, *given, config), expected)
    assert cache_of(jitted).traces.hits == 3


def test_what_a_call_doesnt_read_may_differ_and_is_freed():
    jitted, references = qfuse.jit(lambda batch, then: then(batch.x * 2)), []
    gc.disable()
    try:
        for index in range(6):
            batch = Batch(index)
            references += [weakref.ref(batch), weakref.ref(batch.x)]
            assert_identical(jitted(batch, lambda y, x=batch.x: y + x), batch.x * 2 + batch.x)
        del batch
        assert [reference() for reference in references] == [None] * 12
    finally:
        gc.enable()
    assert cache_of(jitted).traces.hits == 5


class Batch:
    def __init__(self, index):
        self.index, self.x = index, torch.randn(4)


def test_objects_that_a_call_makes_are_made_again_with_their_sharing():
    def fn(x, holder):
        holder.parts = [x + 1]
        return {"parts": holder.parts, "holder": holder}

    jitted, seen = qfuse.jit(fn), []
    for _ in range(3):
        seen.append(jitted(torch.ones(1), holder := types.SimpleNamespace()))
        assert seen[-1]["holder"] is holder and seen[-1]["parts"] is holder.parts
    assert seen[1]["parts"] is not seen[2]["parts"] and cache_of(jitted).traces.hits == 2


def test_an_error_that_the_function_catches():
    def fn(table, at, tries):
        tries += 1
        try:
            return table[at] + torch.rand(1)
        except IndexError:
            return table[:1] + torch.rand(1)

    results = []
    for call in (qfuse.jit(fn), fn):
        torch.manual_seed(0)
        tries = torch.zeros(())
        results.append(
            [call(torch.arange(3.0), torch.tensor([n]), tries) for n in (1, 9, 2)] + [tries]
        )
    assert_identical(*results)


@pytest.mark.parametrize("way", [qfuse.jit, lambda fn: torch.compile(fn, backend="qfuse")])
def test_an_unread_op_still_raises_and_the_writes_before_it_stay(way):
    def fn(x, at):
        x.add_(1)
        x.index_select(0, at)
        return x * 2

    fused, x = way(fn), torch.zeros(3)
    fused(x, torch.tensor([1]))
    with pytest.raises(IndexError):
        fused(x, torch.tensor([7]))
    assert x.tolist() == [2] * 3


def test_attention_takes_its_fast_path_as_in_eager():
    layer, x = (
        torch.nn.TransformerEncoderLayer(16, 2, batch_first=True).eval(),
        torch.randn(2, 9, 16),
    )
    jitted = qfuse.jit(layer)
    with torch.no_grad(), pytest.warns(UserWarning, match="has_torch_function"):
        assert_identical([jitted(x), jitted(x)], [layer(x)] * 2)


def test_print_happens_in_every_call(capsys):
    jitted = qfuse.jit(lambda x: print("called") or x * 2)
    with pytest.warns(UserWarning, match="`print`"):
        for _ in range(3):
            jitted(torch.ones(1))
    assert capsys.readouterr().out == "called\n" * 3


@pytest.mark.parametrize(
    "fn",
    [
        lambda x, batch: x * (time.time() > 0),
        lambda x, batch: x * batch.index,
        lambda x, batch: x * x.add_(1).max().item(),
    ],
)
def test_few_calls_of_a_function_that_runs_eagerly_are_looked_at(fn, monkeypatch):
    looks, miss = [], cache.Cache._miss
    monkeypatch.setattr(cache.Cache, "_miss", lambda *args: looks.append(1) or miss(*args))
    jitted, x, batches = qfuse.jit(fn), torch.ones(1), [*map(Batch, range(3000))]
    with warnings.catch_warnings(action="ignore"):
        for batch in batches:
            jitted(x, batch)
    assert len(looks) < 100


def test_it_is_fused_again_once_its_state_has_settled():
    state = types.SimpleNamespace(steps=0)

    @qfuse.jit
    def fn(x):
        state.steps = min(state.steps + 1, 40)
        return x * state.steps

    with pytest.warns(UserWarning, match="`steps`, which keeps changing"):
        assert [fn(torch.ones(())).item() for _ in range(60)] == [*range(1, 41), *[40] * 20]
    call_fused(fn, torch.ones(()))


def test_a_replay_that_is_slower_than_eager_stops(device, monkeypatch):
    """The replay is made slower by far more than any noise."""
    from qfuse._jit.replay import Replay

    finish = Replay.finish
    monkeypatch.setattr(Replay, "finish", lambda *args: time.sleep(0.005) or finish(*args))
    jitted, x = qfuse.jit(lambda x: [x * 2]), torch.ones(4, device=device)
    for _ in range(50):
        assert_identical(jitted(x), [x * 2])
    before = _native.kernels_run()
    jitted(x)
    assert _native.kernels_run() == before
    assert "slower than eager" in qfuse.explain(jitted, x).fallbacks[0].reason


def test_a_replay_that_eager_cant_beat_is_never_compared(monkeypatch):
    monkeypatch.setattr(costs, "_OP_SECONDS", 10)
    jitted = qfuse.jit(lambda x: x * 2)
    for _ in range(60):
        call_fused(jitted, torch.ones(4))


def thread_state():
    return (
        sys.gettrace(),
        [*gc.callbacks],
        torch._C._len_torch_function_stack(),
        torch._C._len_torch_dispatch_stack(),
        _python_dispatch.is_in_torch_dispatch_mode(),
        torch._C._autograd._top_saved_tensors_default_hooks(True),
        torch.is_grad_enabled(),
        torch._C._is_torch_function_all_disabled(),
    )


def test_ctrl_c_anywhere_in_a_recording_leaves_nothing_behind(monkeypatch):
    """A profile hook strikes where Python looks for signals: as a function starts or has
    returned."""
    # Python drops an interrupt that strikes in a finalizer, and reports it to this hook.
    monkeypatch.setattr(sys, "unraisablehook", id)

    def is_interrupted(jitted, events):
        def strike(_frame, event, _arg):
            nonlocal events
            events -= event in ("call", "c_return")
            if events < 0:
                raise KeyboardInterrupt

        with contextlib.suppress(KeyboardInterrupt), warnings.catch_warnings(action="ignore"):
            try:
                sys.setprofile(strike)
                jitted(x, total)
            finally:
                sys.setprofile(None)
        return events < 0

    def fn(x, total):
        total.add_(1)
        return x * 2 + 1

    x, total, before, at = torch.ones(4, requires_grad=True), torch.zeros(()), thread_state(), 0
    kept = qfuse.jit(fn)
    kept(x, total)
    while is_interrupted(jitted := qfuse.jit(fn), at):
        assert thread_state() == before, at
        if at % 16 == 0:
            assert_identical(call_fused(jitted, x, total), x * 2 + 1)
        at += 1 + at // 60
    assert at > 1000


def test_another_threads_write_during_a_recording_isnt_taken_for_the_calls():
    state, inside, written = types.new_class("State")(), threading.Event(), threading.Event()
    state.gain = state.other = 1

    @torch.library.custom_op("qfuse_tests::waits", mutates_args=())
    def waits(x: torch.Tensor) -> torch.Tensor:
        inside.set()
        assert written.wait(60)
        return x.clone()

    thread = threading.Thread(
        target=lambda: (inside.wait(60), setattr(state, "other", 2), written.set())
    )
    thread.start()
    jitted = qfuse.jit(lambda x: waits(x) * state.gain)
    jitted(torch.ones(1))
    thread.join()
    state.other = 3
    jitted(torch.ones(1))
    assert state.other == 3


def test_a_librarys_op_runs_once_a_call():
    calls = []

    @torch.library.custom_op("qfuse_tests::counted", mutates_args=())
    def counted(x: torch.Tensor) -> torch.Tensor:
        calls.append(1)
        return x.clone()

    jitted = qfuse.jit(lambda x: counted(x * 2) + 1)
    jitted(torch.ones(1)), call_fused(jitted, torch.ones(1))
    assert len(calls) == 2
