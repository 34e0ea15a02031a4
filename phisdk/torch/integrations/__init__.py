"""Libraries that know devices only by name, each adapted once it is imported and a device is open.

No file here imports its library.
"""

from __future__ import annotations

import sys
import warnings
from collections.abc import Callable
from importlib.machinery import ModuleSpec
from typing import Any

from phisdk.torch.integrations import accelerate, kernels, transformers, triton

ADAPTERS: dict[str, Callable[[Any], None]] = {
    "accelerate.state": accelerate.adapt_state,
    "kernels": kernels.adapt_package,
    "transformers.trainer": transformers.adapt_trainer,
    "transformers.training_args": transformers.adapt_arguments,
    "torch._dynamo.variables.builder": triton.adapt_dynamo,
    "triton": triton.adapt_package,
}
"""By the name of the module that each is given."""


def _adapt(name: str, module: Any) -> None:
    try:
        ADAPTERS[name](module)
    except AttributeError as error:
        warnings.warn(f"phisdk cannot adapt this version of {name}: {error}", stacklevel=1)


class _OnImport:
    def find_spec(self, name: str, path: Any, target: Any = None) -> ModuleSpec | None:
        if name not in ADAPTERS:
            return None
        later = sys.meta_path[sys.meta_path.index(self) + 1 :]
        found = (one.find_spec(name, path, target) for one in later if hasattr(one, "find_spec"))
        spec: Any = next(filter(None, found), None)
        if spec and spec.origin:
            execute = spec.loader.exec_module

            def execute_and_adapt(module: Any) -> None:
                execute(module)
                if module.__name__ == name:  # One loader may serve many modules.
                    _adapt(name, module)

            spec.loader.exec_module = execute_and_adapt
        return spec


def install() -> None:
    for name in ADAPTERS:
        if module := sys.modules.get(name):
            _adapt(name, module)
    sys.meta_path.insert(0, _OnImport())
