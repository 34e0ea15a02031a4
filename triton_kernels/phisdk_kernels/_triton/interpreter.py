"""Run one launch under Triton's interpreter, leaving Triton as it was afterwards."""

import dataclasses
import functools
import itertools
import types
from collections.abc import Sequence
from typing import Any

import numpy as np
import triton
import triton.language as tl
from triton.runtime import interpreter

from . import LOCK, Patch, arithmetic, patched
from .compiler import Loaded


def _call_twin(kernel: Any, *args: Any, **kwargs: Any) -> Any:
    """Stands in for calling a jitted function, such as tl.sum, from another."""
    twin = kernel.__dict__.get("_interpreted_twin")
    if twin is None:
        twin = kernel._interpreted_twin = interpreter.FunctionRewriter(kernel.fn).rewrite_ast()
    return twin(*args, **kwargs)


@functools.cache
def _patches() -> list[Patch]:
    """Triton's own patches, found once since the search takes milliseconds, and then ours."""
    scope = interpreter._patch_lang(types.SimpleNamespace(__globals__={"tl": tl, "core": tl.core}))
    stock = {(id(on), name): (on, name, vars(on)[name]) for on, name, _ in scope._changes}
    scope.restore()
    builder = interpreter.interpreter_builder
    return [
        *stock.values(),
        *arithmetic.patches(),
        (triton.JITFunction, "__call__", _call_twin),
        (triton.JITFunction, "__get__", _bind_method),
        # Triton 3.6 calls int() on a one-element array, which NumPy 2.4 refuses.
        (tl.tensor, "__index__", lambda tensor: tensor.handle.data.item()),
        # The overflow checks double the cost of integer arithmetic, and only debug mode reads them.
        (builder, "options", dataclasses.replace(builder.options, sanitize_overflow=False)),
    ]


def _bind_method(kernel: Any, instance: Any, owner: Any = None) -> Any:
    """Methods such as tensor.sum are jitted functions."""
    return kernel if instance is None else functools.partial(kernel, instance)


def _argument(kind: Any, value: Any) -> Any:
    if isinstance(kind, tuple):
        return tuple(map(_argument, kind, value))
    if kind == "constexpr":
        return value
    if kind.startswith("tensordesc"):
        return _descriptor(kind, value)
    dtype = tl.str_to_ty(kind, None)
    data = np.array([value], arithmetic.numpy_dtype(dtype))
    return tl.tensor(interpreter.TensorHandle(data, dtype), dtype)


def _descriptor(kind: str, value: Any) -> Any:
    element = kind.removeprefix("tensordesc<").partition("[")[0]
    return tl.make_tensor_descriptor(
        _argument(f"*{element}", value.base.data_ptr()),
        shape=[_argument("i32", size) for size in value.shape],
        strides=[*(_argument("i64", stride) for stride in value.strides[:-1]), tl.constexpr(1)],
        block_shape=[tl.constexpr(size) for size in value.block_shape],
    )


def interpret(
    kernel: Any, kinds: Sequence[Any], grid: Sequence[int], values: Sequence[Any]
) -> None:
    """Pointers among `values` are addresses in host memory."""
    builder = interpreter.interpreter_builder
    with LOCK, patched(_patches()), np.errstate(all="ignore"):
        arguments = list(map(_argument, kinds, values))
        builder.set_grid_dim(*grid)
        for program in itertools.product(*map(range, grid)):
            builder.set_grid_idx(*program)
            kernel(*arguments)


def load_interpreted(kernel: Any, kinds: Sequence[Any]) -> Loaded:
    """The interpreter behind the calling convention of a compiled kernel."""

    def run(*arguments: Any) -> None:
        interpret(kernel, kinds, arguments[:3], arguments[9:])

    return run, None, None
