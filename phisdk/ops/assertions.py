"""Assertions on the values of tensors. Like a bad index, a failure is raised by the next wait."""

from __future__ import annotations

from collections.abc import Hashable

from phisdk.core import errors
from phisdk.core.dtype import DataType, Kind
from phisdk.core.errors import InvalidArgumentError, PhiError
from phisdk.core.meta import TensorMeta
from phisdk.core.place import CPU
from phisdk.core.tensor import Tensor
from phisdk.dispatch.config import MODE
from phisdk.dispatch.context import KernelContext
from phisdk.dispatch.discovery import get_runtime
from phisdk.dispatch.op import Result
from phisdk.dispatch.params import Input
from phisdk.dispatch.samples import Data, Sample
from phisdk.ops import scalar as s
from phisdk.ops._declare import formula_op, require, require_kind
from phisdk.ops.creation import copy
from phisdk.ops.reductions import amin
from phisdk.ops.scalar import Expr

_ERRORS = {
    name: value
    for name, value in vars(errors).items()
    if isinstance(value, type) and issubclass(value, PhiError)
}


def _verdict(ctx: KernelContext, ok: Expr) -> Expr:
    passed = s.amin(ok)
    return s.checked(passed, passed, _ERRORS[ctx.attrs["error"]], ctx.attrs["message"])


def _on_the_host(ok: Tensor, error: str, message: str) -> Tensor:
    """No primitive can raise a given error, so the device sends one byte to the host."""
    return copy(_check(copy(amin(ok), place=CPU), error, message), place=ok.place)


@formula_op(
    _verdict,
    lambda ctx: tuple(range(ctx.inputs[0].ndim)),
    name="check",
    decomposition=_on_the_host,
    rows=None,
    samples=[
        Sample(Data(shape, 1, 2, DataType.bool), "InvalidArgumentError", "a sample is false")
        for shape in [(3, 67), ()]
    ],
)
def _check(ok: Input, error: Hashable, message: Hashable) -> Result:
    """True if all of `ok` is. Otherwise it raises the phisdk error of that name."""
    require_kind(ok.dtype, [Kind.BOOL], "the condition")
    require(ok.numel, "the condition is empty")
    require(error in _ERRORS, f"{error} is not in phisdk.errors")
    return Result((), DataType.bool)


def assert_all(ok: Tensor, message: str, error: type[PhiError] = InvalidArgumentError) -> None:
    """Raise `error` by the next wait unless all of `ok` is true. Keep `message` free of sizes.

    A compiled program keeps the assertion, although it has no result.
    """
    if ok.numel:
        _check(ok, error.__name__, message, out=_token(ok) if MODE.get().tracing else None)


def _token(ok: Tensor) -> Tensor:
    """Memory outside the program being recorded, since no pass drops a write to that."""
    token = Tensor.allocate(TensorMeta(ok.place, DataType.bool, ()), get_runtime(ok.place))
    # Or it would be taken for a weight, and the program for a step of training.
    token.storage.shared = True
    return token
