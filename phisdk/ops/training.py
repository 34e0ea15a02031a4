"""The loss and the optimizer step that a device may have one kernel for."""

from __future__ import annotations

import math

from phisdk.core.dtype import DataType, Kind
from phisdk.core.errors import OutOfRangeError
from phisdk.core.shapes import Shape
from phisdk.core.tensor import Tensor
from phisdk.dispatch.context import KernelContext
from phisdk.dispatch.entry import op
from phisdk.dispatch.op import Result
from phisdk.dispatch.params import Input, Inputs, Scalar, Tensors
from phisdk.dispatch.samples import Data, Sample, indices
from phisdk.ops import reductions
from phisdk.ops import scalar as s
from phisdk.ops._declare import FLOAT, refuse_float8, require, require_kind
from phisdk.ops.fusion import fused
from phisdk.ops.indexing import gather
from phisdk.ops.scalar import Expr


def _check_loss(logits: Input, target: Input, smoothing: float) -> DataType:
    require_kind(target.dtype, [Kind.INTEGER], "the target")
    fits = logits.ndim == 2 and target.shape == logits.shape[:1]
    require(fits, f"expected (rows, classes) and a target for each row, not {logits} and {target}")
    require(0 <= smoothing <= 1, f"label_smoothing must be between 0 and 1, not {smoothing}")
    if target.numel and not logits.numel:
        raise OutOfRangeError("a target is out of bounds for 0 classes")
    return refuse_float8(require_kind(logits.dtype, FLOAT))


@op(
    output_count=3,
    fixed={"target": DataType.int64},
    samples=[Sample((5, 67), indices((5,), 67)), Sample((20, 3), indices((20,), 3), 1, 0.1)],
)
def cross_entropy_rows(
    logits: Input, target: Input, ignore_index: int = -100, label_smoothing: float = 0.0
) -> list[Result]:
    """Each row's loss, without ever storing the probabilities. An ignored row's is zero.

    Also returns what the backward pass needs: each row's peak, and sum(exp(logits - peak)).
    """
    dtype = _check_loss(logits, target, label_smoothing)
    return [Result(target.shape, dtype.compute, None, dtype)] * 3


def _class_or_first(target: Expr, ignored: Expr) -> Expr:
    return s.where(target.eq(ignored), 0, target)


def _row_losses(
    x: Expr, chosen: Expr, target: Expr, ignored: Expr, smoothing: Expr | None = None
) -> tuple[Expr, ...]:
    peak = s.where(s.amax(x).eq(-math.inf), 0, s.amax(x))
    total = s.sum(s.exp(x - peak))
    if smoothing is not None:
        chosen = chosen * (1 - smoothing) + s.sum(x) / s.size((1,)).to(peak.dtype) * smoothing
    loss = s.where(target.eq(ignored), 0, peak - chosen + s.log(total))
    return loss, s.where(s.isnan(total), total, peak), total


@cross_entropy_rows.op.decomposed
def _cross_entropy_rows(
    logits: Tensor, target: Tensor, ignore_index: int, label_smoothing: float
) -> tuple[Tensor, ...]:
    target = target.astype(DataType.int64)[:, None]
    chosen = gather(logits, 1, fused(_class_or_first, target, ignore_index))
    settings = [ignore_index, label_smoothing] if label_smoothing else [ignore_index]
    made = fused(_row_losses, logits, chosen, target, *settings, axes=(1,), outputs=3)
    return tuple(t.reshape(len(logits)) for t in made)


def _backward_sample(rows: int, classes: int, *options: float) -> Sample:
    statistics = Data((rows,), 4, 5), Data((rows,), 1, 9)
    return Sample((rows,), (rows, classes), indices((rows,), classes), *statistics, *options)


@op(
    fixed={"grad": None, "target": DataType.int64, "peak": None, "total": None},
    samples=[_backward_sample(5, 67), _backward_sample(20, 3, 1, 0.1)],
)
def cross_entropy_backward(
    grad: Input,
    logits: Input,
    target: Input,
    peak: Input,
    total: Input,
    ignore_index: int = -100,
    label_smoothing: float = 0.0,
) -> Result:
    """The gradient of the logits of `cross_entropy_rows`, from that of each row's loss."""
    dtype = _check_loss(logits, target, label_smoothing)
    for meta in (grad, peak, total):
        require(meta.shape == target.shape, f"expected a value for each row, not {meta}")
        require_kind(meta.dtype, FLOAT, "a gradient or statistic")
    return Result(logits.shape, dtype)


def _logit_gradient(
    x: Expr, grad: Expr, target: Expr, peak: Expr, total: Expr, ignored: Expr, smoothing: Expr
) -> Expr:
    wide = x.dtype.compute
    share = smoothing.to(wide)
    wanted = s.index((1,)).eq(target).to(wide) * (1 - share) + share / s.size((1,)).to(wide)
    gradient = (s.exp(x - peak) / total - wanted) * grad
    return s.where(target.eq(ignored), 0, gradient).to(x.dtype)


@cross_entropy_backward.op.decomposed
def _cross_entropy_backward(
    ctx: KernelContext, grad: Tensor, logits: Tensor, target: Tensor, *statistics: Tensor
) -> Tensor:
    columns = (t[:, None] for t in (grad, target.astype(DataType.int64), *statistics))
    return fused(_logit_gradient, logits, *columns, *ctx.attrs.values())


def cross_entropy(
    logits: Tensor,
    target: Tensor,
    ignore_index: int = -100,
    reduction: str = "mean",
    label_smoothing: float = 0.0,
) -> Tensor:
    """The loss of (rows, classes) logits against one class for each row."""
    known = reduction in ("none", "sum", "mean")
    require(known, f"cross_entropy: reduction is none, sum or mean, not {reduction!r}")
    loss = cross_entropy_rows(logits, target, ignore_index, label_smoothing)[0]
    if reduction != "none":
        loss = reductions.sum(loss)
    if reduction == "mean":
        loss = loss / reductions.sum(target.astype(DataType.int64) != ignore_index)
    return loss.astype(logits.dtype)


def _adamw_sample(*shapes: Shape) -> Sample:
    seconds = [Data(shape, 0.5, 2) for shape in shapes]
    steps = [Data((), 1, 9, DataType.float32)] * len(shapes)
    return Sample(*[list(shapes)] * 3, seconds, steps, 0.1, 0.8)


@op(
    output_count=0,
    mutates=("parameters", "firsts", "seconds"),
    fixed={"steps": None},
    samples=[_adamw_sample((3, 67), (5,))],
)
def adamw_(
    parameters: Inputs,
    grads: Inputs,
    firsts: Inputs,
    seconds: Inputs,
    steps: Inputs,
    lr: Scalar = 1e-3,
    beta1: float = 0.9,
    beta2: float = 0.999,
    eps: float = 1e-8,
    weight_decay: float = 1e-2,
) -> None:
    """One AdamW step for every parameter and its two moments. `steps` count from 1."""
    lists = parameters, grads, firsts, seconds, steps
    require(parameters and len(set(map(len, lists))) == 1, "expected lists of one non-zero length")
    require(0 <= beta1 < 1 and 0 <= beta2 < 1, f"betas lie in [0, 1), unlike {beta1} and {beta2}")
    require(eps >= 0 and weight_decay >= 0, "eps and weight_decay must not be negative")
    for *tensors, step in zip(*lists, strict=True):
        require(step.numel == 1, f"a step is one number, not {step}")
        for meta in tensors:
            require(meta.shape == tensors[0].shape, f"{meta} does not suit {tensors[0]}")
            refuse_float8(require_kind(meta.dtype, FLOAT))


def _adamw_step(x: Expr, grad: Expr, first: Expr, second: Expr, *rest: Expr) -> tuple[Expr, ...]:
    step, lr, log_beta1, log_beta2, eps, decay = (term.to(x.dtype.compute) for term in rest)
    # 1 - beta ** step, from logarithms: float32 holds too few digits of a beta near 1.
    mean = first - s.expm1(log_beta1) * (grad - first)
    square = second * s.exp(log_beta2) - s.expm1(log_beta2) * grad * grad
    spread = s.sqrt(square / -s.expm1(step * log_beta2)) + eps
    updated = x * (1 - lr * decay) + lr / s.expm1(step * log_beta1) * mean / spread
    return updated.to(x.dtype), mean.to(first.dtype), square.to(second.dtype)


@adamw_.op.decomposed
def _adamw(
    lr: Scalar, beta1: float, beta2: float, eps: float, weight_decay: float, **lists: Tensors
) -> None:
    logs = [math.log(beta) if beta else -math.inf for beta in (beta1, beta2)]
    for x, grad, first, second, step in zip(*lists.values(), strict=True):
        settings = step.reshape(()), lr, *logs, eps, weight_decay
        fused(_adamw_step, x, grad, first, second, *settings, outputs=3, out=(x, first, second))
