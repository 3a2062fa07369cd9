"""The small programs that compilers get wrong, in values, strides, mutations and gradients."""

import pytest
import torch
from conformance import assert_identical, call_fused, run_fused
from edge_cases import CASES
from torch.utils._pytree import tree_leaves

import qfuse
from qfuse._torch.copies import copied


def build(name, device):
    fn, args = CASES[name]()

    def moved(x):
        copy = torch.empty_strided(x.shape, x.stride(), dtype=x.dtype, device=device)
        return copy.copy_(x.detach()).requires_grad_(x.requires_grad)

    return fn, [x if device == "cpu" else moved(x) for x in args]


def through_jit(fn, *args):
    """The second call, on copies, is a replay."""
    jitted = qfuse.jit(fn)
    jitted(*copied(args))
    return jitted(*args) if args[0].numel() == 0 else call_fused(jitted, *args)


def through_dynamo(fn, *args):
    return run_fused(fn, *args) if args[0].numel() else torch.compile(fn, backend="qfuse")(*args)


@pytest.mark.parametrize("run", [through_dynamo, through_jit])
@pytest.mark.parametrize("name", CASES)
@pytest.mark.usefixtures("fuse_at_any_size")
def test_case(name, run, target):
    fn, expected_args = build(name, target)
    _, args = build(name, target)
    try:
        expected = fn(*expected_args)
    except RuntimeError as error:
        # Older releases refuse this one program, and then qfuse must too.
        if name != "int8_clamp_with_wider_bounds" or "without overflow" not in str(error):
            raise
        with pytest.raises(RuntimeError, match="without overflow"):
            run(fn, *args)
        return
    actual = run(fn, *args)
    assert_identical(actual, expected)
    assert_identical(args, expected_args)
    if args[0].requires_grad:
        reference = torch.compile(fn, backend="aot_eager")(*expected_args)
        gradients = [
            torch.autograd.grad(tree_leaves(y)[0].sum(), x[0])
            for y, x in ((actual, args), (reference, expected_args))
        ]
        assert_identical(*gradients)
