"""Making PyTorch's C++ classes, such as `torch.Generator`, answer for a phi device.

Each class stays the same object, since TorchScript, Dynamo and pickle know it by its identity.
"""

from __future__ import annotations

import ctypes
from collections.abc import Callable
from typing import Any

from phisdk.core.errors import UnavailableError
from phisdk.torch import _private

_IMMUTABLE = 1 << 8
_NEW_SLOT = 65
"""`Py_TPFLAGS_IMMUTABLETYPE` and `Py_tp_new`, which are part of Python's stable ABI."""
_FLAGS_OFFSET = object.__basicsize__ + 19 * ctypes.sizeof(ctypes.c_void_p)

_Constructor = ctypes.PYFUNCTYPE(*[ctypes.py_object] * 4)
_get_slot = ctypes.pythonapi["PyType_GetSlot"]
_get_slot.argtypes, _get_slot.restype = [ctypes.py_object, ctypes.c_int], _Constructor


def specialize(cls: type, subclass: type, wanted: Callable[..., bool]) -> None:
    """Make `cls(...)` give a `subclass(...)` whenever `wanted(...)`, with the same arguments."""
    original = _get_slot(cls, _NEW_SLOT)

    @_private.hidden_from_dynamo
    def construct(asked: type, /, *args: Any, **kwargs: Any) -> Any:
        if asked is cls and wanted(*args, **kwargs):
            return subclass.__new__(subclass, *args, **kwargs)
        return original(asked, args, kwargs)

    _set_constructor(cls, construct)


def translate_arguments(cls: type, translate: Callable[[Any, Any], tuple[Any, Any]]) -> None:
    """Make `cls(*args, **kwargs)` use the pair that `translate(args, kwargs)` gives instead."""
    original = _get_slot(cls, _NEW_SLOT)

    @_private.hidden_from_dynamo
    def construct(asked: type, /, *args: Any, **kwargs: Any) -> Any:
        return original(asked, *translate(args, kwargs))

    _set_constructor(cls, construct)


def _set_constructor(cls: type, construct: Callable[..., Any]) -> None:
    flags = ctypes.c_ulong.from_address(id(cls) + _FLAGS_OFFSET)
    if flags.value != cls.__flags__:
        raise UnavailableError("phisdk's PyTorch device does not support this build of Python")
    immutable = flags.value & _IMMUTABLE
    flags.value &= ~_IMMUTABLE
    try:
        cls.__new__ = staticmethod(construct)  # type: ignore[method-assign]
    finally:
        flags.value |= immutable
