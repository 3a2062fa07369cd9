"""Fake tensors, which have a shape and a dtype but no data."""

from torch._subclasses import fake_tensor
from torch._subclasses.fake_tensor import FakeTensor as FakeTensor
from torch._subclasses.fake_tensor import FakeTensorMode as FakeTensorMode

without_fakes = fake_tensor.unset_fake_temporarily

# What an op raises if fake tensors aren't enough to run it.
NEEDS_DATA = (
    fake_tensor.DataDependentOutputException,
    fake_tensor.DynamicOutputShapeException,
    fake_tensor.UnsupportedOperatorException,
)
# It logs every op that raises.
FAKE_LOG = fake_tensor.log
