"""Pooling."""

from phisdk import ops
from phisdk.torch.aten._table import lowers

for _name in ("max_pool2d", "max_pool2d_with_indices", "avg_pool2d"):
    lowers(_name)(getattr(ops, _name))
lowers("_adaptive_avg_pool2d")(ops.adaptive_avg_pool2d)
