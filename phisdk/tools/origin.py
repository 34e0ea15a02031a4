"""Which module and line of the user's model is running now."""

from __future__ import annotations

import inspect
import linecache
import traceback
from types import FrameType
from typing import NamedTuple

_MACHINERY = ("", "phisdk", "torch", "contextlib", "threading")


class Origin(NamedTuple):
    module: str
    """Such as "encoder.layer.3.output (Linear)". Empty outside a PyTorch module."""
    source: str
    """The file and line number."""
    code: str


def current_origin() -> Origin:
    frames = [frame for frame, _ in traceback.walk_stack(inspect.currentframe())]
    for frame in frames:
        if frame.f_globals.get("__name__", "").partition(".")[0] not in _MACHINERY:
            path, line = frame.f_code.co_filename, frame.f_lineno
            return Origin(_module(frames), f"{path}:{line}", linecache.getline(path, line).strip())
    return Origin(_module(frames), "", "")


def _module(frames: list[FrameType]) -> str:
    """The innermost running module, by its path from the outermost that holds it."""
    owners = [frame.f_locals.get("self") for frame in frames]
    modules = [
        owner for owner in owners if owner is not None and hasattr(type(owner), "named_modules")
    ]
    paths = (
        path
        for root in reversed(modules)
        for path, module in root.named_modules()
        if module is modules[0]
    )
    path, kind = next(paths, ""), type(modules[0]).__name__ if modules else ""
    return f"{path} ({kind})" if path else kind
