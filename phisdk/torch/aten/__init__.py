"""The table from ATen to the catalogue, shared by the eager device and the compile backend.

It registers nothing in PyTorch. A lowering takes its overload's own arguments, with a
`phisdk.Tensor` for each tensor, a `Place` for `device` and an `ops.Generator` for `generator`.
"""

import importlib
import pkgutil

from phisdk.torch.aten._table import (
    DECOMPOSITIONS,
    FUSED,
    LOWERINGS,
    READS_DATA,
    VIEWS,
    Decline,
    Refusal,
)
from phisdk.torch.aten.composites import KEEP_WHOLE

__all__ = [
    "DECOMPOSITIONS",
    "FUSED",
    "KEEP_WHOLE",
    "LOWERINGS",
    "READS_DATA",
    "VIEWS",
    "Decline",
    "Refusal",
]

for _family in pkgutil.iter_modules(__path__):
    importlib.import_module(f"{__name__}.{_family.name}")
