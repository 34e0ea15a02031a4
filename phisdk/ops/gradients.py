"""The backward passes of softmax, the norms and embedding."""

from __future__ import annotations

from phisdk.core.dtype import DataType, Kind
from phisdk.core.meta import result_type
from phisdk.core.shapes import Shape
from phisdk.core.tensor import Tensor
from phisdk.dispatch.context import KernelContext
from phisdk.dispatch.entry import op
from phisdk.dispatch.op import Result
from phisdk.dispatch.params import Dim, Input, Ints
from phisdk.dispatch.samples import Data, Sample, indices
from phisdk.ops import scalar as s
from phisdk.ops._declare import FLOAT, INEXACT, formula_op, require, require_kind
from phisdk.ops.creation import zero_, zeros
from phisdk.ops.fusion import fused
from phisdk.ops.indexing import index_add_
from phisdk.ops.normalization import layer_norm
from phisdk.ops.scalar import Expr


def _one_axis(ctx: KernelContext) -> Shape:
    return (ctx.attrs["dim"],)


def _like(grad: Input, y: Input) -> Result:
    require(grad.shape == y.shape, f"expected a gradient of shape {list(y.shape)}, not {grad}")
    return Result(y.shape, require_kind(result_type([grad, y]), FLOAT))


def _rows(low: float, high: float) -> list[Sample]:
    return [
        Sample(shape, Data(shape, low, high), dim) for shape, dim in [((3, 67), 1), ((5, 3, 4), 0)]
    ]


@formula_op(lambda ctx, grad, y: y * (grad - s.sum(grad * y)), _one_axis, samples=_rows(0, 0.1))
def softmax_backward(grad: Input, y: Input, dim: Dim = -1) -> Result:
    """The gradient of the input of the `softmax` that gave `y`."""
    return _like(grad, y)


@formula_op(lambda ctx, grad, y: grad - s.exp(y) * s.sum(grad), _one_axis, samples=_rows(-6, -2))
def log_softmax_backward(grad: Input, y: Input, dim: Dim = -1) -> Result:
    """The gradient of the input of the `log_softmax` that gave `y`."""
    return _like(grad, y)


def _norm_sample(shape: Shape, centred: bool, weighted: bool) -> Sample:
    rows = (*shape[:-1], 1)
    mean = Data(rows, -1, 1) if centred else None
    weight = Data(shape[-1:], -1, 1) if weighted else None
    return Sample(
        Data(shape, -1, 1), Data(shape, -2, 2), shape[-1], mean, Data(rows, 0.5, 1), weight
    )


@op(
    output_count=3,
    fixed=dict.fromkeys(["mean", "rstd"]),
    samples=[
        _norm_sample((3, 67), True, True),
        _norm_sample((2, 5, 9), True, False),
        _norm_sample((7, 20), False, True),
    ],
)
def norm_backward(
    grad: Input,
    x: Input,
    normalized_shape: Ints,
    mean: Input | None,
    rstd: Input,
    weight: Input | None = None,
) -> list[Result]:
    """The gradients of `layer_norm`'s input, weight and bias; without `mean`, of `rms_norm`'s."""
    out = layer_norm.op.declaration(x, normalized_shape, weight)
    _like(grad, x)
    rows = x.shape[: -len(normalized_shape)] + (1,) * len(normalized_shape)
    for meta in filter(None, (mean, rstd)):
        require(meta.shape == rows, f"expected statistics of shape {list(rows)}, not {meta}")
    return [out, *[Result(normalized_shape, (weight or x).dtype)] * 2]


def _input_gradient(
    grad: Expr, x: Expr, weight: Expr, rstd: Expr, count: Expr, mean: Expr | None = None
) -> Expr:
    grad, scaled = grad * weight, (x if mean is None else x - mean) * rstd
    free = grad - scaled * (s.sum(grad * scaled) / count)
    return ((free if mean is None else free - s.sum(grad) / count) * rstd).to(x.dtype)


def _affine_gradients(grad: Expr, x: Expr, mean: Expr, rstd: Expr) -> tuple[Expr, Expr]:
    return s.sum(grad * (x - mean) * rstd), s.sum(grad)


@norm_backward.op.decomposed
def _norm_backward(
    ctx: KernelContext, grad: Tensor, x: Tensor, mean: Tensor | None, rstd: Tensor, weight: Tensor
) -> tuple[Tensor, ...]:
    row = ctx.outputs[1]
    lead = x.ndim - row.ndim
    operands = (1 if weight is None else weight, rstd, row.numel, *([] if mean is None else [mean]))
    dx = fused(_input_gradient, grad, x, *operands, axes=tuple(range(lead, x.ndim)))
    centre, rows = 0 if mean is None else mean, tuple(range(lead + 1))
    affine = fused(_affine_gradients, grad[None], x, centre, rstd, axes=rows, outputs=2)
    return dx, *(t.reshape(row.shape) for t in affine)


@op(
    fixed={"index": DataType.int64},
    samples=[Sample((2, 9, 67), indices((2, 9), 5), 5), Sample((20, 3), indices((20,), 4), 4, 1)],
)
def embedding_backward(grad: Input, index: Input, rows: int, padding_idx: int = -1) -> Result:
    """The gradient of an embedding's weight, of `rows` rows. That of `padding_idx` is zero."""
    require_kind(index.dtype, [Kind.INTEGER], "the index")
    require(grad.ndim and grad.shape[:-1] == index.shape, f"{grad} does not suit the index {index}")
    return Result((rows, grad.shape[-1]), require_kind(grad.dtype, INEXACT))


@embedding_backward.op.decomposed
def _embedding_backward(grad: Tensor, index: Tensor, rows: int, padding_idx: int) -> Tensor:
    out = zeros((rows, grad.shape[-1]), grad.dtype.compute, grad.place)
    index_add_(out, 0, index.reshape(-1), grad.astype(out.dtype).reshape(index.numel, out.shape[1]))
    if 0 <= padding_idx < rows:
        zero_(out[padding_idx])
    return out
