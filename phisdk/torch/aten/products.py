"""Matrix and vector products."""

from __future__ import annotations

from typing import Any

from phisdk import ops
from phisdk.core.dtype import Kind
from phisdk.core.errors import DTypeError, InvalidArgumentError
from phisdk.core.tensor import Tensor
from phisdk.ops._declare import require
from phisdk.ops._overflow import fitting_arithmetic
from phisdk.torch.aten._arguments import finished, same_dtype, widened
from phisdk.torch.aten._table import decline_unless, lowers


def _check(a: Tensor, b: Tensor, ranks: tuple[int, int]) -> None:
    left, right = a.meta, b.meta
    if (left.ndim, right.ndim) != ranks or left.shape[:-2] != right.shape[:-2]:
        raise InvalidArgumentError(
            f"expected a {ranks[0]}-D and a {ranks[1]}-D tensor with the same batch size, "
            f"not shapes {list(left.shape)} and {list(right.shape)}"
        )
    if left.dtype is not right.dtype:
        raise DTypeError(f"expected the same dtype, but got {left.dtype} and {right.dtype}")


def _product(*ranks: int) -> Any:
    def product(a: Tensor, b: Tensor) -> Tensor:
        _check(a, b, (ranks[0], ranks[1]))
        return ops.matmul(a, b)

    return product


def _sum_of_product(*ranks: int) -> Any:
    def lowering(x: Tensor, a: Tensor, b: Tensor, *, beta: Any = 1, alpha: Any = 1) -> Tensor:
        _check(a, b, (ranks[0], ranks[1]))
        same_dtype(a, x)
        # `matmul` adds any bias but a row afterwards, which would round a narrow float twice.
        rounds_once = a.dtype.compute is a.dtype or (b.ndim > 1 and x.shape == b.shape[-1:])
        if beta == alpha == 1 and rounds_once:
            return ops.matmul(a, b, x)
        if a.dtype.kind < Kind.FLOAT:
            whole = all(type(scale) is int or scale in (0, 1) for scale in (alpha, beta))
            decline_unless(whole, "how a fraction scales integers depends on the op")
            beta, alpha = int(beta), int(alpha)
        beta, alpha = (fitting_arithmetic(scale, a.dtype) for scale in (beta, alpha))
        product = ops.matmul(widened(a), widened(b))
        x = x.expand(product.shape)
        # With a beta of zero, NaN in `x` must not show.
        total = ops.add(widened(x) * beta, product, alpha=alpha) if beta else product * alpha
        return finished(total, a.dtype)

    return lowering


lowers("mm")(_product(2, 2))
lowers("bmm")(_product(3, 3))
lowers("mv")(_product(2, 1))
dot = lowers("dot")(_product(1, 1))
addmm = lowers("addmm")(_sum_of_product(2, 2))
lowers("addmv")(_sum_of_product(2, 1))
lowers("baddbmm")(_sum_of_product(3, 3))


@lowers("vdot")
def vdot(a: Tensor, b: Tensor) -> Tensor:
    decline_unless(not a.dtype.is_complex, "the input is complex")
    return dot(a, b)


@lowers("addbmm")
def addbmm(x: Tensor, a: Tensor, b: Tensor, **scales: Any) -> Tensor:
    _check(a, b, (3, 3))
    require(a.shape[2] == b.shape[1], f"shapes {a.shape} and {b.shape} cannot be multiplied")
    return addmm(x, a.transpose(0, 1).flatten(1), b.flatten(0, 1), **scales)


@lowers("matmul")
def matmul(a: Tensor, b: Tensor) -> Tensor:
    same_dtype(a, b)
    return ops.matmul(a, b)


@lowers("linear")
def linear(x: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    same_dtype(x, weight, bias)
    require(weight.ndim <= 2, "the weight must be a matrix or a vector")
    return ops.matmul(x, weight.transpose(0, -1), bias)
