"""Parts of a transformer that a device may have one kernel for."""

from __future__ import annotations

import itertools
from functools import partial

from phisdk.core.errors import DTypeError
from phisdk.core.meta import result_type
from phisdk.core.shapes import Shape, broadcast_strides
from phisdk.core.tensor import Tensor
from phisdk.core.variables import LoDTensor
from phisdk.dispatch.context import KernelContext
from phisdk.dispatch.entry import op
from phisdk.dispatch.op import Result
from phisdk.dispatch.params import Input, Ints
from phisdk.dispatch.samples import Data, Sample
from phisdk.ops import activations
from phisdk.ops._declare import FLOAT, pointwise, refuse_float8, require, require_kind
from phisdk.ops.attention import scaled_dot_product_attention
from phisdk.ops.creation import empty
from phisdk.ops.fusion import fused
from phisdk.ops.scalar import Expr


def _expression(function: object) -> partial[Expr]:
    return partial(function.op.declaration.__wrapped__)  # type: ignore[attr-defined]


_GATES = {
    **{name: _expression(getattr(activations, name)) for name in ("relu", "gelu", "silu")},
    "gelu_tanh": partial(_expression(activations.gelu), approximate="tanh"),
}


@pointwise(FLOAT, samples=[Sample((3, 67), (3, 67), name) for name in ("silu", "gelu_tanh")])
def gated(gate: Expr, up: Expr, activation: str = "silu") -> Expr:
    """activation(gate) * up, for relu, gelu, gelu_tanh or silu."""
    require(activation in _GATES, f"activation is one of {', '.join(_GATES)}, not {activation!r}")
    return _GATES[activation](gate) * up


def _table(*shape: int) -> Data:
    return Data(shape, -1, 1)


@op(
    fixed=dict.fromkeys(["cos", "sin"]),
    samples=[
        Sample((2, 3, 5, 12), _table(5, 6), _table(5, 6)),
        Sample((7, 66), _table(7, 33), _table(33), True),
    ],
)
def rotary(x: Input, cos: Input, sin: Input, interleaved: bool = False) -> Result:
    """Turn each pair (a, b) of the last dimension into (a cos - b sin, b cos + a sin).

    Pairs are the two halves of that dimension, or neighbours if `interleaved`. The tables
    broadcast to `x` with its last dimension halved.
    """
    require(x.ndim and x.shape[-1] % 2 == 0, f"expected an even last dimension, not {x}")
    for table in (cos, sin):
        require_kind(table.dtype, FLOAT, "a table")
        broadcast_strides(table.shape, table.strides, (*x.shape[:-1], x.shape[-1] // 2))
    return Result(x.shape, refuse_float8(require_kind(x.dtype, FLOAT)), x.like().strides)


def _turned(a: Expr, b: Expr, cos: Expr, sin: Expr) -> tuple[Expr, Expr]:
    return (a * cos - b * sin).to(a.dtype), (b * cos + a * sin).to(a.dtype)


@rotary.op.decomposed
def _rotary(ctx: KernelContext, x: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
    def pairs(t: Tensor) -> tuple[Tensor, Tensor]:
        half = t.shape[-1] // 2
        if ctx.attrs["interleaved"]:
            return t[..., ::2], t[..., 1::2]
        return t[..., :half], t[..., half:]

    out = empty(x.numel, x.dtype, x.place).as_strided(x.shape, x.meta.like().strides)
    fused(_turned, *pairs(x), cos, sin, outputs=2, out=pairs(out))
    return out


def _ragged_sample(query: Shape, key: Shape, *offsets: Shape, **options: object) -> Sample:
    return Sample(_table(*query), _table(*key), _table(*key), *offsets, **options)


@op(
    samples=[
        _ragged_sample((21, 2, 16), (21, 2, 16), (0, 3, 3, 21), (0, 3, 3, 21), is_causal=True),
        _ragged_sample((5, 4, 8), (9, 2, 8), (0, 1, 3, 5), (0, 7, 7, 9), scale=0.5),
    ]
)
def ragged_attention(
    query: Input,
    key: Input,
    value: Input,
    query_offsets: Ints,
    key_offsets: Ints,
    is_causal: bool = False,
    scale: float | None = None,
) -> Result:
    """Attention within each of several sequences that lie end to end, as (tokens, heads, width).

    Sequence s has the tokens from offsets[s] to offsets[s + 1]. Query heads may share key heads.
    """
    operands = query, key, value
    require(all(t.ndim == 3 for t in operands), "expected tensors of (tokens, heads, width)")
    require(len(query_offsets) == len(key_offsets), "queries and keys need as many sequences")
    for offsets, tokens in ((query_offsets, query.shape[0]), (key_offsets, key.shape[0])):
        rising = offsets[:1] == (0,) and offsets[-1] == tokens and list(offsets) == sorted(offsets)
        require(rising, f"offsets must rise from 0 to {tokens}")
    by_head = [t.view((t.shape[1], t.shape[0], t.shape[2])) for t in operands]
    scaled_dot_product_attention.op.declaration(*by_head, enable_gqa=True)
    return Result((*query.shape[:2], value.shape[2]), refuse_float8(result_type(operands)))


@ragged_attention.op.decomposed
def _ragged_attention(ctx: KernelContext, query: Tensor, key: Tensor, value: Tensor) -> Tensor:
    out, attrs = empty(ctx.outputs[0].shape, ctx.dtype, ctx.place), ctx.attrs
    attended, query, key, value = (t.transpose(0, 1) for t in (out, query, key, value))
    spans = (itertools.pairwise(attrs[name]) for name in ("query_offsets", "key_offsets"))
    for asking, seen in zip(*spans, strict=True):
        rows, keys = slice(*asking), slice(*seen)
        scaled_dot_product_attention(
            query[:, rows], key[:, keys], value[:, keys], None, attrs["is_causal"], attrs["scale"],
            enable_gqa=True, out=attended[:, rows],
        )  # fmt: skip
    return out


def sequence_attention(
    query: LoDTensor,
    key: LoDTensor,
    value: LoDTensor,
    is_causal: bool = False,
    scale: float | None = None,
) -> LoDTensor:
    """`ragged_attention` over the innermost sequences of each LoD."""
    if not all(isinstance(t, LoDTensor) for t in (query, key, value)):
        raise DTypeError("sequence_attention takes three LoDTensors")
    require(key.lod[-1] == value.lod[-1], "sequence_attention: key and value differ in LoD")
    tensors = query.tensor, key.tensor, value.tensor
    return query.with_tensor(
        ragged_attention(*tensors, query.lod[-1], key.lod[-1], is_causal, scale)
    )
