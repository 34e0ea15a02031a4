"""The device guard, which autograd asks for the device's type from C++ that may not throw.

An exception that left the guard would abort the process: one that a backward hook has left pending,
or Ctrl-C, which Python acts on as PyTorch calls in. Each is set aside here and raised later.
"""

from __future__ import annotations

import ctypes
import signal
import threading
from _signal import getsignal  # type: ignore[import-not-found]  # Ten times as fast as its wrapper.
from functools import partial
from opcode import opmap
from typing import Any

from phisdk.torch import _private

_raise_pending = ctypes.pythonapi["PyErr_Occurred"]
"""ctypes raises whatever exception is pending when a call into Python's C API returns."""
_raise_later = ctypes.pythonapi["PyThreadState_SetAsyncExc"]
"""Call it by unpacking a `map`: after an ordinary call, Python would raise there and then."""
_raise_later.argtypes = [ctypes.c_ulong, ctypes.py_object]
_RESUME_WITHOUT_SIGNALS = 2


class _Thread(threading.local):
    def __init__(self) -> None:
        self.set_aside: list[BaseException] | None = None
        """A list while this thread runs backward."""
        self.asked: dict[int, Any] = {}
        """Holds the answer from when PyTorch looks a method up until it calls it."""
        self.answer = partial(self.asked.pop, 0, _private.DEVICE_TYPE)
        self.hook_answer = partial(self.asked.pop, 0)
        """A hook's argument, if it has one, becomes the unused default."""
        self.gets_signals = threading.current_thread() is threading.main_thread()


THREAD = _Thread()


def _on_ctrl_c(number: int, frame: Any) -> None:
    if not THREAD.asked:
        raise KeyboardInterrupt
    (_,) = map(_raise_later, [threading.get_ident()], [KeyboardInterrupt])


def _uninterrupted_entry(function: Any) -> Any:
    """Python runs signal handlers on entering a function, where no `try` can catch their errors."""
    code = bytearray(function.__code__.co_code)
    code[2 * code[::2].index(opmap["RESUME"]) + 1] = _RESUME_WITHOUT_SIGNALS
    function.__code__ = function.__code__.replace(co_code=bytes(code))
    return function


class Guard(_private.DeviceGuard):
    @property
    @_private.hidden_from_dynamo
    @_uninterrupted_entry
    def type_(self) -> Any:
        try:
            _raise_pending()
            if getsignal(signal.SIGINT) is signal.default_int_handler and THREAD.gets_signals:
                signal.signal(signal.SIGINT, _on_ctrl_c)
        except BaseException as error:
            if THREAD.set_aside is not None:
                THREAD.set_aside.append(error)
            else:
                (_,) = map(_raise_later, [threading.get_ident()], [type(error)])
        THREAD.asked[0] = _private.DEVICE_TYPE
        return THREAD.answer


class Hooks(_private.DeviceHooks):
    """Says yes to each question. Ctrl-C between its look-up and its call would leak a frame."""

    @property
    @_private.hidden_from_dynamo
    @_uninterrupted_entry
    def is_available(self) -> Any:
        THREAD.asked[0] = True
        return THREAD.hook_answer

    has_primary_context = is_built = is_available
