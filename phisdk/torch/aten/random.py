"""Random numbers, all drawn from the counter-based generator that the caller passes."""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import Any

from phisdk import ops
from phisdk.core.dtype import DataType
from phisdk.core.shapes import broadcast_shapes
from phisdk.core.tensor import Tensor
from phisdk.ops import scalar as s
from phisdk.ops._declare import FLOAT, require, require_kind
from phisdk.ops._overflow import fitting
from phisdk.ops.random import SIGNIFICANT_BITS
from phisdk.ops.scalar import Expr
from phisdk.torch.aten._arguments import Sizes, floats_only, not_bool, widened
from phisdk.torch.aten._table import Lowering, lowers
from phisdk.torch.aten.aliasing import view_as_real
from phisdk.torch.aten.creation import empty, empty_like, factory_options
from phisdk.torch.aten.searching import searchsorted


def _fills(names: str, functional: str) -> Callable[[Lowering], Lowering]:
    """Register a lowering that fills its argument, and the forms that fill a new tensor like it."""

    def register(fill: Lowering) -> Lowering:
        @lowers(functional)
        def like(x: Tensor, *args: Any, generator: Any = None, **options: Any) -> Tensor:
            return fill(empty_like(x, **options), *args, generator=generator)

        return lowers(names)(fill)

    return register


def _expect(ok: Tensor | bool, message: str) -> None:
    if isinstance(ok, Tensor):
        ops.assert_all(ok, message)
    else:
        require(ok, message)


def _pairs(x: Tensor) -> Tensor:
    """A complex tensor as its real and imaginary parts, which are drawn independently."""
    return view_as_real(x) if x.dtype.is_complex else x


@_fills("uniform_", "uniform rand_like rand_like.generator")
def uniform_(x: Tensor, low: float = 0, high: float = 1, *, generator: Any = None) -> Tensor:
    parts = _pairs(x)
    for bound in (low, high, high - low):
        fitting(bound, require_kind(parts.dtype, FLOAT))
    ops.uniform_(parts, low, high, generator)
    return x


@_fills("normal_", "normal_functional randn_like randn_like.generator")
def normal_(x: Tensor, mean: float = 0, std: float = 1, *, generator: Any = None) -> Tensor:
    ops.normal_(_pairs(x), mean, std * math.sqrt(0.5) if x.dtype.is_complex else std, generator)
    return x


@lowers("rand rand.generator")
def rand(shape: Sizes, *, generator: Any = None, **options: Any) -> Tensor:
    return uniform_(empty(shape, **options), generator=generator)


@lowers("normal.float_float")
def normal(
    mean: float, std: float, shape: Sizes, *, generator: Any = None, **options: Any
) -> Tensor:
    return normal_(empty(shape, **options), mean, std, generator=generator)


lowers("randn randn.generator")(lambda shape, **options: normal(0, 1, shape, **options))


@lowers("normal.Tensor_float normal.float_Tensor normal.Tensor_Tensor")
def normal_around(mean: Any, std: Any = 1.0, *, generator: Any = None) -> Tensor:
    tensors = [t for t in (mean, std) if isinstance(t, Tensor)]
    _expect(std >= 0, "normal expects all elements of std >= 0.0")
    out = ops.empty(
        broadcast_shapes(*(t.shape for t in tensors)), tensors[0].dtype, tensors[0].place
    )
    return ops.add(normal_(out, generator=generator) * std, mean, out=out)


def _past_largest(dtype: DataType) -> int:
    """One more than the largest integer up to which `dtype` holds them all."""
    return (2 ** SIGNIFICANT_BITS[dtype.name] if dtype.is_float else dtype.limits[1]) + 1


@_fills(
    "random_ random_.to random_.from",
    "random random.to random.from randint_like randint_like.low_dtype randint_like.generator "
    "randint_like.low_generator_dtype",
)
def random_(x: Tensor, *bounds: Any, generator: Any = None) -> Tensor:
    low, high = (0, *bounds, None)[len(bounds) == 2 :][:2]
    high = _past_largest(x.dtype) if high is None else high
    if not x.dtype.is_float:
        least, most = x.dtype.limits
        require(
            least <= low and high - 1 <= most, f"[{low}, {high}) is out of bounds for {x.dtype}"
        )
    return ops.random_(x, fitting(low, x.dtype), fitting(high - 1, x.dtype) + 1, generator)


@lowers("randint randint.generator randint.low randint.low_generator")
def randint(*arguments: Any, generator: Any = None, **options: Any) -> Tensor:
    out = ops.empty(arguments[-1], *factory_options(DataType.int64, **options))
    return random_(out, *arguments[:-1], generator=generator)


@lowers("randperm randperm.generator")
def randperm(count: int, *, generator: Any = None, **options: Any) -> Tensor:
    dtype, place = factory_options(DataType.int64, **options)
    require(0 <= count <= _past_largest(dtype), f"{dtype} cannot count to {count}")
    return ops.argsort(ops.randint(0, 2**62, count, DataType.int64, place, generator)).astype(dtype)


def _fractions(x: Tensor, generator: Any) -> Tensor:
    """Uniform in [0, 1) for each element of `x`, and never a narrow float."""
    wide = DataType.float64 if x.dtype is DataType.float64 else DataType.float32
    return ops.uniform_(ops.empty_like(x, wide), 0, 1, generator)


@_fills("bernoulli_.float bernoulli_.Tensor", "bernoulli.p bernoulli.Tensor")
def bernoulli_(x: Tensor, p: Any = 0.5, *, generator: Any = None) -> Tensor:
    if isinstance(p, Tensor):
        floats_only(p)
    _expect((p >= 0) & (p <= 1), "bernoulli expects probabilities in [0, 1]")
    return ops.lt(_fractions(x, generator), p, out=x)


@lowers("bernoulli")
def bernoulli(p: Tensor, *, generator: Any = None) -> Tensor:
    floats_only(p)
    return bernoulli_(ops.empty(p.shape, p.dtype, p.place), p, generator=generator)


def _waiting_time(fraction: Expr) -> Expr:
    """Exponential with rate 1, and never zero."""
    return -s.log1p(-s.maximum(fraction, 2.0 ** -(SIGNIFICANT_BITS[fraction.dtype.name] + 1)))


def _exponential(fraction: Expr, rate: Expr) -> Expr:
    return _waiting_time(fraction) / rate


def _geometric(fraction: Expr, rate: Expr) -> Expr:
    return s.floor(_waiting_time(fraction) / rate) + 1


def _cauchy(fraction: Expr, median: Expr, sigma: Expr) -> Expr:
    return median + sigma * s.call("tan", math.pi * (fraction - 0.5))


@_fills("exponential_", "exponential")
def exponential_(x: Tensor, rate: float = 1, *, generator: Any = None) -> Tensor:
    require(rate > 0, f"exponential_ expects lambda > 0.0, but found lambda={rate}")
    return ops.fused(_exponential, _fractions(x, generator), rate, out=x)


@_fills("geometric_", "geometric")
def geometric_(x: Tensor, p: float, *, generator: Any = None) -> Tensor:
    not_bool(x.dtype)
    require(0 < p < 1, f"geometric_ expects p to be in (0, 1), but got p={p}")
    return ops.copy_(x, ops.fused(_geometric, _fractions(x, generator), -math.log1p(-p)))


@_fills("cauchy_", "cauchy")
def cauchy_(x: Tensor, median: float = 0, sigma: float = 1, *, generator: Any = None) -> Tensor:
    require(sigma > 0, f"cauchy_ expects sigma > 0.0, but found sigma={sigma}")
    return ops.fused(_cauchy, _fractions(x, generator), median, sigma, out=x)


@_fills("log_normal_", "log_normal")
def log_normal_(x: Tensor, mean: float = 1, std: float = 2, *, generator: Any = None) -> Tensor:
    require(std > 0, f"log_normal_ expects std > 0.0, but found std={std}")
    return ops.exp(ops.normal_(ops.empty_like(x, x.dtype.compute), mean, std, generator), out=x)


def _dropped(x: Expr, fraction: Expr, p: Expr, scale: Expr) -> tuple[Expr, Expr]:
    kept = fraction >= p
    return (x * kept.to(x.dtype.compute) * scale).to(x.dtype), kept


@lowers("native_dropout")
def dropout(x: Tensor, p: float, train: bool | None, *, generator: Any = None) -> Any:
    if train is False:
        return ops.copy(x), ops.ones_like(x, DataType.bool)
    require(0 <= p <= 1, f"dropout probability has to be between 0 and 1, but got {p}")
    require_kind(_pairs(x).dtype, FLOAT)
    scale = 1 / (1 - p) if p < 1 else 0.0
    return ops.fused(_dropped, x, _fractions(x, generator), p, scale, outputs=2)


def _is_distribution(weight: Expr) -> Expr:
    return s.amin((weight >= 0) & (weight < math.inf)) & s.amax(weight > 0)


def _race(weight: Expr, fraction: Expr) -> Expr:
    return s.log(weight) - s.log(_waiting_time(fraction))


@lowers("multinomial")
def multinomial(
    weights: Tensor, count: int, replacement: bool = False, *, generator: Any = None
) -> Tensor:
    require(weights.ndim in (1, 2), "prob_dist must be 1 or 2 dim")
    require_kind(weights.dtype, FLOAT, "the probabilities")
    classes = weights.shape[-1]
    require(
        count > 0 and classes and (replacement or count <= classes),
        f"cannot draw {count} of {classes}",
    )
    sound = ops.fused(_is_distribution, weights, axes=(-1,))
    ops.assert_all(
        sound, "multinomial: probabilities must be finite, not negative and not all zero"
    )
    if count == 1 or not replacement:
        # The first to arrive, where each class waits an exponential time at the rate of its weight.
        scores = ops.fused(_race, weights, _fractions(weights, generator))
        return (
            ops.argmax(scores, -1, True) if count == 1 else ops.topk(scores, count)[1].contiguous()
        )
    ends = ops.cumsum(widened(weights), -1)
    draws = ops.rand((*weights.shape[:-1], count), ends.dtype, ends.place, generator)
    found = searchsorted(ends / ends[..., -1:], draws, right=True)
    # Unsound weights must not also give a bad index, whose error would hide the true one.
    return ops.clamp(found, None, classes - 1)
