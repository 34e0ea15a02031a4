"""Clear errors for the plain functions of the catalogue, at no cost to a good call."""

from __future__ import annotations

import functools
import inspect
from collections.abc import Callable
from typing import Any

from phisdk.core.errors import DTypeError, InvalidArgumentError, PhiError
from phisdk.core.tensor import Tensor


def checked(function: Callable[..., Any]) -> Callable[..., Any]:
    """`function`, raising the SDK's errors for arguments of the wrong type or value."""

    @functools.wraps(function)
    def call(*args: Any, **kwargs: Any) -> Any:
        try:
            return function(*args, **kwargs)
        except PhiError:
            raise
        except (TypeError, AttributeError) as error:
            cause = _culprit(function, args, kwargs) or error
            raise DTypeError(f"{function.__name__}: {cause}") from error
        except (ValueError, LookupError, ArithmeticError) as error:
            raise InvalidArgumentError(f"{function.__name__}: {error}") from error

    call.__module__ = "phisdk.ops"
    return call


def _culprit(function: Callable[..., Any], args: Any, kwargs: Any) -> str:
    names = inspect.signature(function).parameters
    for name, value in (dict(zip(names, args, strict=False)) | kwargs).items():
        if function.__annotations__.get(name) == "Tensor" and not isinstance(value, Tensor):
            return f"argument {name!r} must be a tensor, not {type(value).__name__}"
    return ""
