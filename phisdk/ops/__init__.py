"""The catalogue. Ops are named and behave as in PyTorch.

Every public function of a family module is exported here, and each elementwise op also in place,
as `add_`.
"""

import importlib
import inspect
import pkgutil
import sys
from typing import Any

from phisdk.core.tensor import Tensor
from phisdk.dispatch.checked import checked
from phisdk.dispatch.op import OPS
from phisdk.ops._declare import in_place


def _catalogue() -> dict[str, Any]:
    found = {}
    for family in pkgutil.iter_modules(__path__):
        if not family.ispkg and not family.name.startswith("_"):
            module = importlib.import_module(f"{__name__}.{family.name}")
            for name, value in vars(module).items():
                if name[0] != "_" and getattr(value, "__module__", "") in (
                    __name__,
                    module.__name__,
                ):
                    is_plain = inspect.isfunction(value) and not hasattr(value, "op")
                    found[name] = checked(value) if is_plain else value
    elementwise = [op for op in OPS.values() if op.pointwise and op.name != "where"]
    return {f"{op.name}_": in_place(found[op.name]) for op in elementwise} | found


def __getattr__(name: str) -> Any:
    raise AttributeError(f"phisdk.ops has no op named {name!r}")


_EXPORTS = _catalogue()
__all__ = sorted(_EXPORTS)
globals().update(_EXPORTS)
Tensor.ops = sys.modules[__name__]
