"""PyTorch's own samples of each op, bit for bit. `--long` takes all of them, and not a few of each.

Every ATen call that a sample makes is run again through qfuse, if qfuse has a lowering for it.
A call that isn't fused is trivially eager's, so `DECLINED` lists the reasons that each op may give.
"""

import contextlib
import functools
import random
import warnings

import pytest
import torch
from conformance import assert_identical
from direct import Tally, one_op
from followed import UNMATCHED
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_map_only

from qfuse import _native

aten = torch.ops.aten
# The rest of what is lowered gives no tensor: sizes and checks.
LOWERED = [op[5:] for op in _native.supported_ops() if op.startswith("aten.")]
LOWERED = [op for op in LOWERED if op not in ("sym_size", "sym_numel", "_assert_async")]
# These have no samples that give a new tensor with known values. test_writes.py and test_draws.py
# have them.
UNSAMPLED = "copy_ empty empty_like new_empty".split()
# No sample of `mm` has the sizes that are fused. test_products.py has those.
UNSAMPLED += "mm normal_functional rand rand_like random uniform".split()
LOWERED = [op for op in LOWERED if op not in UNSAMPLED and not op.startswith("_philox")]
ONLY_ON_A_GPU = "bernoulli randint randint_like randn randn_like".split()
QUICK_DTYPES = "bool int8 int64 bfloat16 float32".split()
DTYPES = [*QUICK_DTYPES, *"uint8 int16 int32 float16 float64".split()]
QUICK_SAMPLES = 4
# Part of each reason to leave a quick sample to PyTorch on a CPU, and the ops that may give it.
DECLINED = {
    "with this alpha": "add sub rsub",
    "where the quotient overflows": "remainder fmod",
    "only f32 and f64 tensors of one dtype": "lerp",
    "fused only for floats": "isposinf isneginf",
    "isn't defined on bool": "clamp_min clamp_max signbit sign sgn",
    "only floats have a fused hardtanh": "hardtanh",
    "only a range of small whole numbers": "arange",
    "eager refuses this range": "arange",
    "only a float of up to 32 bits and an integer exponent": "ldexp",
    "evenly spaced floats": "linspace",
    "a parameter": "linspace",
    "eager refuses these shifts": "roll",
    "too few elements": "var std var_mean std_mean",
    "eager rounds it differently": "rsqrt",
    "by the exponent's value": "pow",
    "a whole power of bools": "pow",
    "a write with a step": "slice_backward slice_scatter",
    "there is nothing to join": "cat",
    "there is no dimension 0": "gather index_copy index_fill index_select scatter scatter_add",
    "eager refuses these indices, or reads the value": "index_fill",
    "only a plain write": "index_put",
    "the number of values depends on the mask": "index_put",
    "normal numbers are fused for floats": "randn randn_like",
    "the indices aren't integers": "gather",
    "the indices don't fit": "gather",
    "the indexed dimensions aren't neighbours": "index",
    "only a search in one sorted vector": "searchsorted",
    "expected a tensor": "searchsorted",
    "only a plain scatter": "scatter",
    "only a scatter of a few values": "scatter_add",
    "the order of a float sum varies": "scatter_add",
    "only a softmax of some floats": "_softmax",
    "only a norm of some floats": "native_layer_norm _fused_rms_norm",
    "an empty list of dimensions": "all any",
}
if torch.cpu._is_avx512_supported():
    # oneDNN has another formula there.
    DECLINED["other bits on samples"] = "gelu"
# A GPU has other samples, some of them on two devices, so there the demand is a share. It applies
# to the ops that `DECLINED` doesn't name, which a CPU fuses every time.
LEAST_SHARE_ON_A_GPU = 1 / 4


def _backward(info):
    def run(x, *args, **kwargs):
        if x.is_floating_point():
            result = info(x.requires_grad_(), *args, **kwargs)
            result.backward(torch.randn_like(result))

    return run


def _only_first(op):
    return lambda _info: lambda x, *_args, **_kwargs: op(x)


@torch.inference_mode()
def _rms_norm(x, shape, weight=None, eps=None):
    """Outside inference mode, a CPU takes the op apart before it can be seen."""
    return aten._fused_rms_norm(x, shape, weight, eps)


# For an op that has no samples under its own name: whose it takes, and how they are called.
BORROWED = {
    "__lshift__": ("bitwise_left_shift", lambda _info: aten.__lshift__),
    "__rshift__": ("bitwise_right_shift", lambda _info: aten.__rshift__),
    "_fused_rms_norm": ("nn.functional.rms_norm", lambda _info: _rms_norm),
    "_softmax": ("softmax", None),
    "_to_copy": ("to", None),
    "_unsafe_view": ("view", lambda _info: aten._unsafe_view),
    "copy": ("mul", lambda _info: aten.copy),
    "index": ("__getitem__", None),
    "linalg_vector_norm": ("linalg.vector_norm", None),
    "select_backward": ("select", _backward),
    "slice_backward": ("slice", _backward),
    "threshold_backward": ("nn.functional.relu", _backward),
}
BORROWED |= {
    op: ("clone", _only_first(getattr(aten, op)))
    for op in ("alias", "detach", "lift_fresh_copy", "zero")
}
BORROWED |= {
    op: (f"nn.functional.{op}", None)
    for op in ("relu", "hardtanh", "silu", "gelu", "softplus", "embedding")
}
# Few of its samples have a form that is fused, so each is also called in one.
BORROWED["ldexp"] = ("ldexp", lambda info: lambda x, n: (info(x, n), info(x, n.int())))
BORROWED["fill"] = ("fill", lambda _info: lambda x, value: aten.fill(x, value))


@functools.cache
def op_db():
    # The import would forbid every later change to a back end's flags.
    with warnings.catch_warnings(), torch.backends.__allow_nonbracketed_mutation():
        warnings.simplefilter("ignore")
        from torch.testing._internal.common_methods_invocations import op_db
    return op_db


class Calls(TorchDispatchMode):
    """Keeps each call of one op."""

    def __init__(self, name):
        super().__init__()
        self.name, self.seen = name, []

    def __torch_dispatch__(self, op, _types, args=(), kwargs=None):
        result = op(*args, **kwargs or {})
        if op.overloadpacket.__name__ == self.name and not op._schema.is_mutable:
            self.seen.append((op, args, kwargs or {}))
        return result


def calls_of(name, device, long):
    source, adapt = BORROWED.get(name, (name, None))
    calls, chooser = Calls(name), random.Random(0)
    for info in (info for info in op_db() if info.name == source):
        dtypes = {getattr(torch, dtype) for dtype in (DTYPES if long else QUICK_DTYPES)}
        for dtype in sorted(dtypes & info.supported_dtypes(device), key=str):
            samples = list((info.reference_inputs if long else info.sample_inputs)(device, dtype))
            for sample in samples if long else _some(samples, chooser):
                with calls, contextlib.suppress(RuntimeError, IndexError):
                    (adapt(info) if adapt else info)(sample.input, *sample.args, **sample.kwargs)
    return calls.seen


def _some(samples, chooser):
    return chooser.sample(samples, min(QUICK_SAMPLES, len(samples)))


def run(op, args, kwargs):
    """qfuse's results and eager's, and why PyTorch ran the call, or None if it was fused."""
    args, kwargs = tree_map_only(torch.Tensor, torch.Tensor.detach, (args, kwargs))
    torch.default_generator.manual_seed(0), torch.cuda.manual_seed(0)
    program, inputs, expected = one_op(op, args, kwargs, op(*args, **kwargs))
    torch.default_generator.manual_seed(0), torch.cuda.manual_seed(0)
    with Tally() as tally:
        actual = program(inputs)
    if tally.fallbacks:
        return actual, expected, tally.fallbacks[0].reason
    return actual, expected, None if tally.regions else "no region ran"


def races(op, args):
    """Whether threads of eager's GPU kernel write different values to one address."""
    to = args[0] if op is aten.copy.default else None
    if not isinstance(to, torch.Tensor) or not to.is_cuda or 0 in to.stride():
        return False
    places = torch.arange(to.untyped_storage().nbytes()).as_strided(to.shape, to.stride())
    return len(places.unique()) < to.numel()


def compare(name, device, long):
    """Holds each call to eager's result. Gives the number fused, and the others' reasons."""
    fused, reasons = 0, []
    for op, args, kwargs in calls_of(name, device, long):
        try:
            actual, expected, reason = run(op, args, kwargs)
            if races(op, args):
                assert reason is not None
                continue
            assert_identical(actual, expected)
        except AssertionError as error:
            error.add_note(f"{op} of {args} and {kwargs}")
            raise
        if reason is None:
            fused += 1
        else:
            reasons.append(reason)
    return fused, reasons


@pytest.mark.filterwarnings("ignore::UserWarning")
@pytest.mark.parametrize("name", LOWERED)
@pytest.mark.in_turn
def test_samples(name, target, long, record_property):
    if name in ONLY_ON_A_GPU and target == "cpu":
        pytest.skip("a CPU's draws aren't fused")
    fused, reasons = compare(name, target, long=False)
    if not fused and reasons and all(any(part in it for part in UNMATCHED) for it in reasons):
        pytest.skip("this build of PyTorch has its own way, and the op stays with it")
    assert fused, f"no sample was fused: {set(reasons)}"
    known = [part for part, ops in DECLINED.items() if name in ops.split()]
    if target == "cpu":
        known += UNMATCHED
        assert {reason for reason in reasons if not any(part in reason for part in known)} == set()
    elif not known:
        assert fused >= LEAST_SHARE_ON_A_GPU * (fused + len(reasons)), set(reasons)
    if long:
        fused, _ = compare(name, target, long=True)
        assert fused, "no sample of the long form was fused"
    record_property("fused", fused)
