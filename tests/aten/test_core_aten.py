"""Every Core ATen overload has a way to run on a device. The op database shows that it does."""

import pytest

torch = pytest.importorskip("torch")

from phisdk.dispatch.op import OPS
from phisdk.torch import memory
from phisdk.torch.aten import DECOMPOSITIONS, LOWERINGS, VIEWS
from phisdk.torch.schemas import other_forms
from support.torch_device import core_overloads


def is_composed_by_pytorch(op):
    return op.has_kernel_for_dispatch_key(torch._C.DispatchKey.CompositeImplicitAutograd)


def test_the_table_covers_all_of_core_aten():
    table = {*LOWERINGS, *VIEWS, *DECOMPOSITIONS, *memory.KERNELS}
    table |= {other for op in table for _, other in other_forms(op)}
    core = core_overloads()
    assert len(core) > 180
    assert [op for op in core if op not in table and not is_composed_by_pytorch(op)] == []


def test_at_most_thirty_primitives_carry_every_other_op():
    assert sum(op.primitive for op in OPS.values()) <= 30
    computing = [op for op in OPS.values() if not op.primitive and not op.name.startswith("empty")]
    assert [op.name for op in computing if not op.decomposition] == []


def test_every_op_has_samples():
    # What `fused` computes is its argument, so each op that is built on it is a sample.
    assert [name for name, op in OPS.items() if not op.samples] == ["fused"]
