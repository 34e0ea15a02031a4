"""Replacing a library's function, also where other modules have already imported it by name."""

from __future__ import annotations

import sys
from types import ModuleType
from typing import Any


def rebind(module: Any, name: str, replacement: Any) -> None:
    original = getattr(module, name)
    for other in list(sys.modules.values()):
        # Through the dictionary, since a lazy module would import whatever `getattr` asks for.
        if issubclass(type(other), ModuleType):
            names = object.__getattribute__(other, "__dict__")
            if names.get(name) is original:
                names[name] = replacement
