"""Shorthands for declaring ops that are formulas."""

from __future__ import annotations

import functools
import inspect
from collections.abc import Callable, Iterable, Sequence
from typing import Any

from phisdk.core.dtype import FLOAT8, DataType, Kind
from phisdk.core.errors import DTypeError, InvalidArgumentError
from phisdk.core.layout import DataLayout
from phisdk.core.meta import TensorMeta, result_type
from phisdk.core.shapes import (
    Shape,
    broadcast_shapes,
    broadcast_strides,
    memory_order,
    strides_in_order,
)
from phisdk.core.tensor import Tensor
from phisdk.dispatch.context import KernelContext
from phisdk.dispatch.entry import OpFunction, op
from phisdk.dispatch.op import Result
from phisdk.dispatch.params import REQUIRED, Param, Role
from phisdk.dispatch.samples import Data, Sample
from phisdk.ops._stepwise import stepwise
from phisdk.ops.scalar import Expr, Formula, load

Declarer = Callable[[Callable[..., Any]], OpFunction]

ANY_KIND = tuple(Kind)
NUMERIC = (Kind.INTEGER, Kind.FLOAT, Kind.COMPLEX)
REAL = (Kind.BOOL, Kind.INTEGER, Kind.FLOAT)
REAL_NUMERIC = (Kind.INTEGER, Kind.FLOAT)
BITS = (Kind.BOOL, Kind.INTEGER)
INEXACT = (Kind.FLOAT, Kind.COMPLEX)
FLOAT = (Kind.FLOAT,)


def require(condition: object, message: str) -> None:
    if not condition:
        raise InvalidArgumentError(message)


def require_body(body: Any, operands: int) -> None:
    try:
        inspect.signature(body).bind(*range(operands))
    except (TypeError, ValueError):
        raise DTypeError(f"the body must be a function of {operands} expressions") from None


def require_kind(dtype: DataType, kinds: Sequence[Kind], what: str = "its input") -> DataType:
    if dtype.kind not in kinds:
        wanted = " or ".join(kind.name.lower() for kind in kinds)
        raise DTypeError(f"{what} must be {wanted}, not {dtype}")
    return dtype


def refuse_float8(dtype: DataType) -> DataType:
    if dtype in FLOAT8:
        raise DTypeError(f"it does not compute in {dtype}; cast to a wider float first")
    return dtype


def as_float(dtype: DataType) -> DataType:
    return dtype if dtype.kind >= Kind.FLOAT else DataType.float32


def result_strides(shape: Shape, operands: Iterable[TensorMeta]) -> Shape | None:
    """The order in memory that PyTorch gives an elementwise result."""
    metas = [meta for meta in operands if meta.ndim]
    if all(meta.is_contiguous and meta.shape == shape for meta in metas):
        return None
    strides = [broadcast_strides(meta.shape, meta.strides, shape) for meta in metas]
    return strides_in_order(shape, memory_order(shape, *strides))


@functools.lru_cache(4096)
def suggested_layout(meta: TensorMeta) -> DataLayout:
    """NHWC if the strides grow in that order, as PyTorch decides it. Unit dimensions count too."""
    if meta.ndim not in (4, 5) or not meta.numel or not meta.strides[1]:
        return DataLayout.NCHW
    least = meta.strides[1]
    for dim in (1, *range(meta.ndim - 1, 1, -1), 0):
        if meta.strides[dim] < least or (dim == 0 and least == meta.strides[1]):
            return DataLayout.NCHW
        least = meta.strides[dim] * meta.shape[dim]
    return DataLayout.NHWC


def formula_op(
    body: Callable[..., Any],
    axes: Callable[[KernelContext], Shape] | None = None,
    **options: Any,
) -> Declarer:
    """An op with a formula: `body(ctx, *inputs)` gives an expression for each output.

    With `axes`, the formula spans the first input and may reduce; without, it spans the output.
    """

    def formula(ctx: KernelContext) -> Formula:
        made = body(ctx, *(meta and load(slot, meta) for slot, meta in enumerate(ctx.inputs)))
        pairs = zip(made if type(made) is tuple else (made,), ctx.result_dtypes, strict=False)
        outputs = tuple(expr.to(dtype) for expr, dtype in pairs)
        if axes is None:
            return Formula(ctx.outputs[0].shape, (), outputs)
        shape = ctx.inputs[0].shape
        return Formula(shape, axes(ctx) if shape else (), outputs)

    defaults: dict[str, Any] = {"formula": formula, "decomposition": stepwise, "rows": axes}
    return op(**defaults | options)


def pointwise(
    kinds: Sequence[Kind] = ANY_KIND,
    *,
    floats: bool | Callable[[dict[str, Any]], bool] = False,
    returns: Callable[[DataType], DataType] | None = None,
    domain: tuple[float, float] = (-4, 4),
    samples: Sequence[Sample] = (),
    **options: Any,
) -> Declarer:
    """Declare an op by its scalar expression, whose `Expr` arguments broadcast and promote.

    The promoted dtype must be of `kinds`; with `floats`, integers become float32 first.
    `returns` maps it to the result's dtype.
    """

    def declare(body: Callable[..., Expr]) -> OpFunction:
        params = [Param.parse(p) for p in inspect.signature(body).parameters.values()]
        operands = [param.name for param in params if param.role is Role.OPERAND]
        fixed = options.get("fixed", {})

        @functools.wraps(body)
        def infer(**arguments: Any) -> Result:
            metas = {name: arguments[name] for name in operands if arguments[name]}
            dtype = result_type(meta for name, meta in metas.items() if name not in fixed)
            to_float = floats(arguments) if callable(floats) else floats
            dtype = require_kind(as_float(dtype) if to_float else dtype, kinds)
            shape = broadcast_shapes(*(meta.shape for meta in metas.values()))
            # The body checks its own attributes.
            terms = {n: load(0, v) for n, v in arguments.items() if isinstance(v, TensorMeta)}
            evaluate(arguments | terms, dtype)
            result = returns(dtype) if returns else dtype
            return Result(shape, result, result_strides(shape, metas.values()), dtype)

        def evaluate(arguments: dict[str, Any], dtype: DataType) -> Expr:
            for name in operands:
                if (term := arguments[name]) is not None and name not in fixed:
                    # Arithmetic keeps a number's full precision, and a comparison does not.
                    exact = term.weak and returns is None
                    arguments[name] = term.to(dtype.compute if exact else dtype).to(dtype.compute)
            return body(**arguments)

        count = sum(p.default is REQUIRED for p in params if p.name in operands)
        return formula_op(
            lambda ctx, *inputs: evaluate(ctx.arguments(inputs), ctx.dtype),
            pointwise=True,
            samples=samples or _pointwise_samples(count, domain),
            **options,
        )(infer)

    return declare


def _pointwise_samples(count: int, domain: tuple[float, float]) -> list[Sample]:
    mixed: list[Shape] = [(2, 1, 67), (3, 1), (67,)]
    shapes: list[list[Shape]] = [[(3, 5)] * count, mixed[:count], [()] * count]
    samples = [Sample(*(Data(shape, *domain) for shape in group)) for group in shapes]
    return samples + [Sample(Data((7,), *domain), 2)] * (count == 2)


def in_place(function: Callable[..., Tensor]) -> Callable[..., Tensor]:
    """The form of an op that writes into its first argument."""

    def update(x: Tensor, *args: Any, **kwargs: Any) -> Tensor:
        return function(x, *args, out=x, **kwargs)

    update.__name__ = update.__qualname__ = f"{function.__name__}_"
    update.__module__ = "phisdk.ops"
    return update


def per_dim(values: Shape, rank: int, name: str, minimum: int = 1) -> Shape:
    """A window attribute, given once or for each of `rank` dimensions."""
    require(
        len(values) in (1, rank) and min(values) >= minimum,
        f"{name} must be one or {rank} integers of at least {minimum}, not {values}",
    )
    return values * (rank // len(values))
