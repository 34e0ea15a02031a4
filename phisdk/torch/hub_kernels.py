"""Lets pretrained transformers models change mode on a phi device.

In `train()` and `eval()` they ask the `kernels` package for faster layers, and it raises for a
device type that it does not list. Past that check it finds none, and keeps the model's own.
"""

from __future__ import annotations

import sys
from importlib.machinery import ModuleSpec, PathFinder
from typing import Any

from phisdk.torch.devices import TYPE

_PACKAGE, _CHECK = "kernels", "_validate_device_type"


def _admit_our_type(package: Any) -> None:
    scope = getattr(getattr(package, "kernelize", None), "__globals__", {})
    if check := scope.get(_CHECK):
        scope[_CHECK] = lambda device_type: None if device_type == TYPE else check(device_type)


class _OnImport:
    def find_spec(self, name: str, path: Any, target: Any = None) -> ModuleSpec | None:
        spec: Any = PathFinder.find_spec(name, path, target) if name == _PACKAGE else None
        if spec and spec.origin:
            execute = spec.loader.exec_module

            def execute_and_admit(package: Any) -> None:
                execute(package)
                _admit_our_type(package)

            spec.loader.exec_module = execute_and_admit
        return spec


def install() -> None:
    if _PACKAGE in sys.modules:
        _admit_our_type(sys.modules[_PACKAGE])
    else:
        sys.meta_path.insert(0, _OnImport())
