"""The memory of a large CPU result is used again, but never while anything can see it."""

import pytest
import torch
from conformance import call_fused
from direct import traced

from qfuse._runtime import recycling as _recycling

SIZE = 2**23


@pytest.fixture
def filled(monkeypatch):
    """Makes a result of 32 MiB that holds one number."""
    monkeypatch.setattr(_recycling, "_blocks", [])
    fused = traced(lambda x: x.expand(SIZE) * 1.0, torch.ones(1))
    return lambda value: call_fused(fused, torch.tensor([float(value)]))[0]


def test_a_freed_result_is_used_again_and_is_an_ordinary_tensor(filled):
    address = filled(1).data_ptr()
    other, again = torch.empty(SIZE), filled(2)
    assert again.data_ptr() == address != other.data_ptr()
    assert again._base is None and again._version == 0 and (again == 2).all()
    assert again.resize_(SIZE + 5)[SIZE - 1] == 2


HOLDERS = {
    "a view": (lambda x: x[5:9], lambda held: held[0]),
    "a detached alias": (torch.Tensor.detach, lambda held: held[0]),
    "the storage": (torch.Tensor.untyped_storage, lambda held: torch.empty(0).set_(held)[0]),
    "an array": (torch.Tensor.numpy, lambda held: held[0]),
    "a capsule": (torch.to_dlpack, lambda held: torch.from_dlpack(held)[0]),
    "autograd": (
        lambda x: x * torch.ones(1, requires_grad=True),
        lambda held: held.grad_fn._saved_self[0],
    ),
}


@pytest.mark.parametrize("name", HOLDERS)
def test_memory_that_something_holds_is_left_alone(name, filled):
    hold, read = HOLDERS[name]
    held = hold(filled(1))
    assert [filled(n)[0] for n in (2, 3)] == [2, 3]
    assert read(held) == 1


@pytest.mark.parametrize(
    "change", [torch.Tensor.share_memory_, lambda x: x.untyped_storage().resize_(0)]
)
def test_memory_that_was_changed_is_not_used_again(change, filled):
    change(filled(1))
    result = filled(2)
    assert not result.is_shared() and (result == 2).all()


def test_what_is_kept_is_bounded(filled, monkeypatch):
    monkeypatch.setenv("QFUSE_REUSE_MIB", "70")
    assert [x[0] for x in [filled(n) for n in range(5)]] == [*range(5)]
    assert len(_recycling._blocks) == 2
    monkeypatch.setenv("QFUSE_REUSE_MIB", "0")
    assert filled(1)[0] == 1 and not _recycling._blocks
    monkeypatch.setenv("QFUSE_REUSE_MIB", "lots")
    with pytest.raises(ValueError, match="QFUSE_REUSE_MIB: 'lots'"):
        filled(1)
