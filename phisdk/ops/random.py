"""Counter-based random numbers: a seed and a position give the same bits on every backend."""

from __future__ import annotations

import math
import operator
from typing import Any

from phisdk.core.dtype import DataType, Kind
from phisdk.core.locks import fork_safe_lock
from phisdk.core.place import Place
from phisdk.core.tensor import Tensor
from phisdk.dispatch.config import MODE
from phisdk.dispatch.context import KernelContext
from phisdk.dispatch.op import Result
from phisdk.dispatch.params import Ints, Scalar
from phisdk.dispatch.samples import TESTED, Sample
from phisdk.dispatch.tracing import TRACER
from phisdk.ops import scalar as s
from phisdk.ops._declare import FLOAT, REAL, formula_op, require, require_kind
from phisdk.ops.creation import empty
from phisdk.ops.scalar import Expr

_INT64 = DataType.int64
_RESOLVED = ("shape", "dtype", "place")
SIGNIFICANT_BITS = {"float64": 53, "float32": 24, "float16": 11, "bfloat16": 8}


def _signed(bits: int) -> int:
    return (bits + 2**63) % 2**64 - 2**63


class Generator:
    """A seed, and how many numbers have been drawn from it."""

    def __init__(self, seed: int = 0) -> None:
        self._lock = fork_safe_lock()
        self.manual_seed(seed)

    def manual_seed(self, seed: int, offset: int = 0) -> None:
        with self._lock:
            self.seed, self.offset = _signed(operator.index(seed)), offset

    def take(self, count: int) -> tuple[int, int]:
        """Reserve `count` numbers, and return the seed and the position of the first."""
        # A recorded program must draw afresh on each run.
        if MODE.get().tracing and (draw := getattr(TRACER.get(), "draw", None)):
            return draw(self, count)
        with self._lock:
            self.offset += count
            return self.seed, self.offset - count


_DEFAULT = Generator()


def manual_seed(seed: int) -> None:
    _DEFAULT.manual_seed(seed)


def _top(bits: Expr, count: int) -> Expr:
    """The top `count` bits, as a non-negative integer."""
    return (bits >> (64 - count)) & (2**count - 1)


def _mix(bits: Expr) -> Expr:
    """The finaliser of SplitMix64 (Steele, Lea and Flood, 2014)."""
    bits = (bits ^ _top(bits, 34)) * _signed(0xBF58476D1CE4E5B9)
    bits = (bits ^ _top(bits, 37)) * _signed(0x94D049BB133111EB)
    return bits ^ _top(bits, 33)


def _bits(ctx: KernelContext, seed: Expr, offset: Expr) -> Expr:
    position = s.index(tuple(range(ctx.outputs[0].ndim))) + offset.to(_INT64) + 1
    return _mix(_mix(seed.to(_INT64)) + position * _signed(0x9E3779B97F4A7C15))


def _fraction(bits: Expr, dtype: DataType) -> Expr:
    """In [0, 1), with no more bits than `dtype` holds, so that it never rounds up to 1."""
    count = SIGNIFICANT_BITS.get(dtype.name, 3)
    return _top(bits, count).to(dtype.compute) * 2.0**-count


def _uniform(ctx: KernelContext, seed: Expr, offset: Expr, low: Expr, high: Expr) -> Expr:
    low, high = low.to(ctx.dtype.compute), high.to(ctx.dtype.compute)
    value = (low + _fraction(_bits(ctx, seed, offset), ctx.dtype) * (high - low)).to(ctx.dtype)
    return s.where(value < high.to(ctx.dtype), value, low)


def _normal(ctx: KernelContext, seed: Expr, offset: Expr, mean: Expr, std: Expr) -> Expr:
    bits, dtype = _bits(ctx, seed, offset), ctx.dtype.compute
    radius = s.sqrt(-2 * s.log(1 - _fraction(bits, dtype)))
    return radius * s.cos(2 * math.pi * _fraction(_mix(bits), dtype)) * std + mean


def _integers(ctx: KernelContext, seed: Expr, offset: Expr, low: Expr, last: Expr) -> Expr:
    bits, low = _bits(ctx, seed, offset), low.to(_INT64)
    count = last.to(_INT64) - low + 1
    # A range of 2**63 or more wraps the count, and then holds at least half of all values.
    wide = s.where((bits >= low) & (bits <= last), bits, low + _top(_mix(bits), 63))
    return s.where(count > 0, low + s.fmod(_top(bits, 63), s.maximum(count, 1)), wide)


@formula_op(_uniform, resolved=_RESOLVED, samples=[Sample((3, 67), 7, 11, -1.0, 2.0, TESTED)])
def random_uniform(
    shape: Ints,
    seed: Scalar,
    offset: Scalar,
    low: Scalar,
    high: Scalar,
    dtype: DataType,
    place: Place | None = None,
) -> Result:
    """Uniform in [low, high): the numbers of `seed` from position `offset` on."""
    return Result(shape, require_kind(dtype, FLOAT))


@formula_op(_normal, resolved=_RESOLVED, samples=[Sample((3, 67), 7, 11, 1.0, 2.0, TESTED)])
def random_normal(
    shape: Ints,
    seed: Scalar,
    offset: Scalar,
    mean: Scalar,
    std: Scalar,
    dtype: DataType,
    place: Place | None = None,
) -> Result:
    """Normally distributed: the numbers of `seed` from position `offset` on."""
    return Result(shape, require_kind(dtype, FLOAT))


@formula_op(_integers, resolved=_RESOLVED, samples=[Sample((3, 67), 7, 11, 0, 9, TESTED)])
def random_integers(
    shape: Ints,
    seed: Scalar,
    offset: Scalar,
    low: Scalar,
    last: Scalar,
    dtype: DataType,
    place: Place | None = None,
) -> Result:
    """Integers from `low` to `last` inclusive: the numbers of `seed` from position `offset` on."""
    require(max(low.dtype.kind, last.dtype.kind) <= Kind.INTEGER, "the bounds must be integers")
    return Result(shape, require_kind(dtype, REAL))


def _draw(sampler: Any, out: Tensor, generator: Generator | None, *parameters: float) -> Tensor:
    position = (generator or _DEFAULT).take(out.numel)
    return sampler(out.shape, *position, *parameters, out.dtype, out=out)


def uniform_(
    x: Tensor, low: float = 0, high: float = 1, generator: Generator | None = None
) -> Tensor:
    """Fill `x` uniformly from [low, high)."""
    require(low <= high, f"uniform_ expects a [low, high) range, but found {low} > {high}")
    return _draw(random_uniform, x, generator, float(low), float(high))


def normal_(
    x: Tensor, mean: float = 0, std: float = 1, generator: Generator | None = None
) -> Tensor:
    """Fill `x` from a normal distribution."""
    require(std >= 0, f"normal_ expects std >= 0.0, but found std {std}")
    return _draw(random_normal, x, generator, float(mean), float(std))


def random_(x: Tensor, low: int, high: int, generator: Generator | None = None) -> Tensor:
    """Fill `x` with integers in [low, high)."""
    require(low < high, f"low ({low}) must be less than high ({high})")
    return _draw(random_integers, x, generator, low, high - 1)


def rand(
    shape: Any, dtype: Any = "float32", place: Any = None, generator: Generator | None = None
) -> Tensor:
    """Uniform in [0, 1)."""
    return uniform_(empty(shape, dtype, place), generator=generator)


def randn(
    shape: Any, dtype: Any = "float32", place: Any = None, generator: Generator | None = None
) -> Tensor:
    """Standard normal."""
    return normal_(empty(shape, dtype, place), generator=generator)


def randint(
    low: int,
    high: int,
    shape: Any,
    dtype: Any = "int64",
    place: Any = None,
    generator: Generator | None = None,
) -> Tensor:
    """Integers in [low, high)."""
    return random_(empty(shape, dtype, place), low, high, generator)
