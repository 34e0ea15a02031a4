"""Autograd with a device whose guard is written in Python."""

from __future__ import annotations

import ctypes
import threading
from opcode import opmap
from typing import Any

import torch

from phisdk.core.errors import PreconditionError
from phisdk.torch import _private

_raise_pending = ctypes.pythonapi["PyErr_Occurred"]
"""ctypes raises whatever exception is pending when a call into Python's C API returns."""
_raise_later = ctypes.pythonapi["PyThreadState_SetAsyncExc"]
_raise_later.argtypes = [ctypes.c_ulong, ctypes.py_object]
_RESUME_WITHOUT_SIGNALS = 2


class _SetAside(threading.local):
    errors: list[BaseException] | None = None
    """A list while this thread runs backward."""


_SET_ASIDE = _SetAside()


def _uninterrupted_entry(function: Any) -> Any:
    """Python runs signal handlers on entering a function, where no `try` can catch their errors."""
    code = bytearray(function.__code__.co_code)
    code[2 * code[::2].index(opmap["RESUME"]) + 1] = _RESUME_WITHOUT_SIGNALS
    function.__code__ = function.__code__.replace(co_code=bytes(code))
    return function


class Guard(_private.DeviceGuard):
    @_private.hidden_from_dynamo
    @_uninterrupted_entry
    def type_(self) -> Any:
        # PyTorch calls this where C++ may not throw, also while a hook's exception unwinds. That
        # exception, or Ctrl-C, would abort the process if it left here.
        try:
            _raise_pending()
        except BaseException as error:
            if _SET_ASIDE.errors is not None:
                _SET_ASIDE.errors.append(error)
            else:
                # Unpacked, since after an ordinary call Python would raise it here and now.
                (_,) = map(_raise_later, [threading.get_ident()], [type(error)])
        return _private.DEVICE_TYPE


class Engine(_private.Engine):
    """Runs backward in the thread that asked for it.

    PyTorch would start one thread, for `phi:0` alone, outside the caller's `config` and `trace`.
    """

    def run_backward(self, *args: Any, **kwargs: Any) -> Any:
        outer, errors = _SET_ASIDE.errors, list[BaseException]()
        try:
            _SET_ASIDE.errors = errors
            with torch.autograd.set_multithreading_enabled(False):
                result = super().run_backward(*args, **kwargs)
        except BaseException as error:
            if outer is None:
                self._drop_abandoned_work()
            if not errors:
                _explain_cuda_failure(error)
                raise
        finally:
            _SET_ASIDE.errors = outer
        if errors:
            del errors[1:]
            raise errors.pop()
        return result

    def _drop_abandoned_work(self) -> None:
        """A failed pass leaves its tensors queued until the next, so run an empty one."""
        with torch.inference_mode(False), torch.autograd.set_multithreading_enabled(False):
            leaf = torch.zeros((), device="cpu", requires_grad=True)
            super().run_backward((leaf,), (leaf.detach(),), False, False, (), True, True)


def _explain_cuda_failure(error: BaseException) -> None:
    message = str(error)
    if "INTERNAL ASSERT" in message and "stream" in message and torch.cuda.is_initialized():
        raise PreconditionError(
            "backward on cuda tensors failed because phisdk.torch.device() made phi this process's "
            "accelerator, and PyTorch has only one. Move the model to phisdk.torch.device('gpu'), "
            "or stay on cuda and use torch.compile(backend='phisdk') without calling device()"
        ) from error
