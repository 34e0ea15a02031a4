"""Replacements that make the interpreter compute what a GPU does.

The interpreter holds bfloat16 and float8 values as unsigned integers and does integer arithmetic
on them. These decode with ml_dtypes, compute in float32 and round once.
"""

import ctypes
from collections.abc import Callable, Iterator
from typing import Any

import ml_dtypes
import numpy as np
import torch
import triton.language as tl
from triton.language.extra import libdevice
from triton.runtime.interpreter import (
    InterpreterBuilder,
    ReduceScanOpInterface,
    TensorHandle,
    _get_np_dtype,
    _ir,
    interpreter_semantic,
)

from . import Patch

_ENCODED: dict[str, Any] = {
    "bf16": ml_dtypes.bfloat16,
    "fp8e4nv": ml_dtypes.float8_e4m3fn,
    "fp8e5": ml_dtypes.float8_e5m2,
    "fp8e4b8": ml_dtypes.float8_e4m3fnuz,
    "fp8e5b16": ml_dtypes.float8_e5m2fnuz,
}

_SAME_NAME_IN_TORCH = (
    "abs acos acosh asin asinh atan atan2 atanh ceil copysign cos cosh erf erfc erfinv exp exp2 "
    "expm1 floor fmod hypot isinf isnan ldexp lgamma log log10 log1p log2 nextafter pow rsqrt "
    "signbit sin sinh sqrt tan tanh trunc"
)
_LIBDEVICE: dict[str, Callable[..., torch.Tensor]] = {
    **{name: getattr(torch, name) for name in _SAME_NAME_IN_TORCH.split()},
    "cyl_bessel_i0": torch.special.i0,
    "cyl_bessel_i1": torch.special.i1,
    "div_rn": torch.div,
    "erfcx": torch.special.erfcx,
    "nearbyint": torch.round,
    "rint": torch.round,
    "sqrt_rn": torch.sqrt,
}

_COMPARISONS = {np.equal, np.not_equal, np.less, np.less_equal, np.greater, np.greater_equal}

_stock_atomic = InterpreterBuilder.create_atomic_rmw
_stock_binary = InterpreterBuilder.binary_op
_stock_reduce = ReduceScanOpInterface.apply


def numpy_dtype(dtype: Any) -> Any:
    return _get_np_dtype(dtype)


def _values(handle: Any) -> Any:
    encoding = _ENCODED.get(handle.dtype.scalar.name)
    return handle.data if encoding is None else handle.data.view(encoding).astype(np.float32)


def _handle(values: Any, dtype: Any) -> Any:
    dtype = dtype.scalar
    encoding = _ENCODED.get(dtype.name)
    if encoding is None:
        return TensorHandle(values.astype(numpy_dtype(dtype), copy=False), dtype)
    if dtype.is_fp8():  # a GPU's conversion saturates
        largest = float(ml_dtypes.finfo(encoding).max)
        values = np.clip(values, -largest, largest)
    return TensorHandle(values.astype(encoding).view(numpy_dtype(dtype)), dtype)


def _binary(builder: Any, lhs: Any, rhs: Any, op: Any) -> Any:
    if op in _COMPARISONS:  # Triton gives these their operands' type, which a broadcast then keeps
        return TensorHandle(op(_values(lhs), _values(rhs)), tl.int1)
    if lhs.dtype.scalar.name not in _ENCODED:
        return _stock_binary(builder, lhs, rhs, op)
    return _handle(op(_values(lhs), _values(rhs)), lhs.dtype)


def _unary(builder: Any, arg: Any, op: Any) -> Any:
    return _handle(op(_values(arg)), arg.dtype)


def _cast(builder: Any, source: Any, dtype: Any, rounding: Any = None) -> Any:
    values = _values(source)
    result = _handle(values, dtype)
    if rounding == _ir.ROUNDING_MODE.RTZ:
        bits = result.data.view(f"u{result.data.itemsize}")
        bits -= np.abs(_values(result)) > np.abs(values)
    return result


def _fma(builder: Any, x: Any, y: Any, z: Any) -> Any:
    return _handle(np.multiply(_values(x), _values(y), dtype=np.float64) + _values(z), z.dtype)


def _clamp(builder: Any, x: Any, low: Any, high: Any, nans: Any) -> Any:
    drops = nans == _ir.PROPAGATE_NAN.NONE
    larger, smaller = (np.fmax, np.fmin) if drops else (np.maximum, np.minimum)
    return _handle(smaller(larger(_values(x), _values(low)), _values(high)), x.dtype)


def _dot(builder: Any, a: Any, b: Any, total: Any, *precision: Any) -> Any:
    wide = total.data.dtype
    product = _values(a).astype(wide, copy=False) @ _values(b).astype(wide, copy=False)
    return TensorHandle(product + total.data, total.dtype.scalar)


def _atomic(builder: Any, op: Any, pointers: Any, value: Any, mask: Any, *order: Any) -> Any:
    if value.dtype.scalar != tl.bfloat16 or op != _ir.ATOMIC_OP.FADD:
        return _stock_atomic(builder, op, pointers, value, mask, *order)
    before = np.zeros(value.data.shape, np.uint16)
    for lane in zip(*np.nonzero(mask.data), strict=True):
        cell = np.ctypeslib.as_array((ctypes.c_uint16 * 1).from_address(int(pointers.data[lane])))
        before[lane] = cell[0]
        cell.view(ml_dtypes.bfloat16)[:] += value.data[lane].view(ml_dtypes.bfloat16)
    return TensorHandle(before, tl.bfloat16)


def _reduce(operation: Any, inputs: Any) -> Any:
    if not isinstance(inputs, tuple):
        return _reduce(operation, (inputs,))[0]
    dtypes = [x.dtype for x in inputs]
    widened = tuple(x.to(tl.float32) if x.dtype.name in _ENCODED else x for x in inputs)
    return tuple(
        result.to(dtype) if dtype.name in _ENCODED else result
        for result, dtype in zip(_stock_reduce(operation, widened), dtypes, strict=True)
    )


def _through_torch(function: Callable[..., torch.Tensor], *arrays: Any) -> Any:
    return function(*(torch.from_numpy(np.array(array)) for array in arrays)).numpy()


def _library_function(name: str, function: Callable[..., torch.Tensor]) -> Callable[..., Any]:
    def call(*arguments: Any) -> Any:
        tensors = [interpreter_semantic.to_tensor(x) for x in arguments]
        if tensors[0].dtype.is_floating() and tensors[0].dtype.primitive_bitwidth < 32:
            raise TypeError(f"libdevice.{name} takes float32 or float64, not {tensors[0].dtype}")
        result = _through_torch(function, *(x.handle.data for x in tensors))
        dtype = tl.int1 if result.dtype == np.bool_ else tensors[0].dtype
        is_block = any(x.type.is_block() for x in tensors)
        kind = tl.block_type(dtype, list(result.shape)) if is_block else dtype
        return tl.tensor(_handle(result, dtype), kind)

    return call


def _constant(dtype: Any) -> Callable[[Any, float], Any]:
    return lambda builder, value: _handle(np.array([value]), dtype)


def _all_ones(builder: Any, dtype: Any) -> Any:
    """Triton 3.6 writes -1, which NumPy refuses for an unsigned type."""
    return TensorHandle(~np.zeros(1, numpy_dtype(dtype)), dtype.scalar)


def patches() -> Iterator[Patch]:
    methods = {
        "binary_op": _binary,
        "unary_op": _unary,
        "cast_impl": _cast,
        "create_fp_to_fp": _cast,
        "create_fma": _fma,
        "create_clampf": _clamp,
        "create_dot": _dot,
        "create_atomic_rmw": _atomic,
        "create_minnumf": lambda builder, x, y: _binary(builder, x, y, np.fmin),
        "create_maxnumf": lambda builder, x, y: _binary(builder, x, y, np.fmax),
        "create_erf": lambda builder, x: _handle(_through_torch(torch.erf, _values(x)), x.dtype),
        "get_all_ones_value": _all_ones,
        "get_bf16": _constant(tl.bfloat16),
        "get_fp8e4nv": _constant(tl.float8e4nv),
        "get_fp8e5": _constant(tl.float8e5),
    }
    yield from ((InterpreterBuilder, name, method) for name, method in methods.items())
    yield ReduceScanOpInterface, "apply", _reduce
    for name, function in _LIBDEVICE.items():
        yield libdevice, name, _library_function(name, function)
