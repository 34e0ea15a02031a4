"""Autograd with a device whose guard is written in Python."""

from __future__ import annotations

import ctypes
import threading
from typing import Any

import torch

from phisdk.core.errors import PreconditionError
from phisdk.torch import _private

_raise_pending = ctypes.pythonapi["PyErr_Occurred"]
"""ctypes raises whatever exception is pending when a call into Python's C API returns."""


class _SetAside(threading.local):
    errors: list[BaseException] | None = None
    """A list while this thread runs backward."""


_SET_ASIDE = _SetAside()


class Guard(_private.DeviceGuard):
    def type_(self) -> Any:
        # C++ destructors call this while a hook's exception unwinds. Left pending, the exception
        # would abort the process.
        try:
            _raise_pending()
        except BaseException as error:
            if _SET_ASIDE.errors is not None:
                _SET_ASIDE.errors.append(error)
        return _private.DEVICE_TYPE


_private.hidden_from_dynamo(Guard.type_)


class Engine(_private.Engine):
    """Runs backward in the thread that asked for it.

    PyTorch would start one thread, for `phi:0` alone, outside the caller's `config` and `trace`.
    """

    def run_backward(self, *args: Any, **kwargs: Any) -> Any:
        outer, errors = _SET_ASIDE.errors, list[BaseException]()
        _SET_ASIDE.errors = errors
        try:
            with torch.autograd.set_multithreading_enabled(False):
                result = super().run_backward(*args, **kwargs)
        except Exception as error:
            if not errors:
                _explain_cuda_failure(error)
                raise
        finally:
            _SET_ASIDE.errors = outer
        if errors:
            del errors[1:]
            raise errors.pop()
        return result


def _explain_cuda_failure(error: Exception) -> None:
    message = str(error)
    if "INTERNAL ASSERT" in message and "stream" in message and torch.cuda.is_initialized():
        raise PreconditionError(
            "backward on cuda tensors failed because phisdk.torch.device() made phi this process's "
            "accelerator, and PyTorch has only one. Move the model to phisdk.torch.device('gpu'), "
            "or stay on cuda and use torch.compile(backend='phisdk') without calling device()"
        ) from error
