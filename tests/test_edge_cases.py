"""The small programs that compilers get wrong, in values, strides, mutations and gradients."""

import pytest
import torch
from conformance import assert_identical, run_fused
from edge_cases import CASES
from torch.utils._pytree import tree_leaves


def build(name, device):
    fn, args = CASES[name]()

    def moved(x):
        copy = torch.empty_strided(x.shape, x.stride(), dtype=x.dtype, device=device)
        return copy.copy_(x.detach()).requires_grad_(x.requires_grad)

    return fn, [x if device == "cpu" else moved(x) for x in args]


@pytest.mark.parametrize("name", CASES)
def test_case(name, target):
    fn, expected_args = build(name, target)
    _, args = build(name, target)
    try:
        expected = fn(*expected_args)
    except RuntimeError:
        with pytest.raises(RuntimeError):
            run_fused(fn, *args)
        return
    actual = (
        torch.compile(fn, backend="qfuse")(*args) if args[0].numel() == 0 else run_fused(fn, *args)
    )
    assert_identical(actual, expected)
    assert_identical(args, expected_args)
    if args[0].requires_grad:
        reference = torch.compile(fn, backend="aot_eager")(*expected_args)
        gradients = [
            torch.autograd.grad(tree_leaves(y)[0].sum(), x[0])
            for y, x in ((actual, args), (reference, expected_args))
        ]
        assert_identical(*gradients)
