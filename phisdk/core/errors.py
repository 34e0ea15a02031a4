"""The SDK's errors. Most are also a `RuntimeError`, which is what PyTorch raises for them."""

from collections.abc import Collection
from threading import Thread


class PhiError(Exception):
    """Base of every error that phisdk raises."""

    threads: Collection[Thread] = ()
    """For an error in queued work, the threads to tell of it; by default, all of them."""


class InvalidArgumentError(PhiError, ValueError, RuntimeError):
    """A shape, attribute, place or setting is not acceptable."""


class DTypeError(PhiError, TypeError, RuntimeError):
    """An argument has the wrong Python type or element type."""


class OutOfRangeError(PhiError, IndexError, RuntimeError):
    """An index or a dimension is out of range."""


class DivisionByZeroError(PhiError, ZeroDivisionError, RuntimeError):
    """An integer was divided by zero."""


class OverlapError(InvalidArgumentError):
    """A write would hit one element twice, or clobber an input that is still to be read."""


class LimitError(InvalidArgumentError):
    """A stated limit on rank, size or program length is exceeded."""


class PreconditionError(PhiError, RuntimeError):
    """A call came in the wrong order or state."""


class UnavailableError(PhiError, RuntimeError):
    """A backend or device does not exist or cannot be opened."""


class PluginError(UnavailableError):
    """A plugin failed to load, or declared something that the SDK cannot accept."""


class NoKernelError(PhiError, NotImplementedError):
    """No kernel can run a call."""


class FallbackError(NoKernelError):
    """A call needs the CPU, and fallback is forbidden."""


class OutOfMemoryError(PhiError, MemoryError, RuntimeError):
    """A device has no room, even after its caches were emptied."""


class DeviceError(PhiError, RuntimeError):
    """A device failed to allocate, copy or finish its work."""


class KernelError(DeviceError):
    """A kernel failed to build or run."""


class DeviceLostError(DeviceError):
    """A device is gone for the rest of this process. Plugins raise this to say so."""


class FallbackWarning(UserWarning):
    """An op ran on the CPU because its device has no way to run it."""
