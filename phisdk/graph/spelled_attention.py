"""Attention written as two products and a softmax, and key heads that were repeated for it."""

from __future__ import annotations

import math
from functools import partial
from typing import Any

from phisdk import ops
from phisdk.core.dtype import DataType, wider_types
from phisdk.core.shapes import Shape
from phisdk.core.tensor import Tensor
from phisdk.graph.copies import is_plain_copy
from phisdk.graph.indexing import followed
from phisdk.graph.matching import Matcher, either_way, is_number
from phisdk.graph.program import Node, Value
from phisdk.ops import scalar as s

_ATTENTION = "scaled_dot_product_attention"
_BEFORE_SOFTMAX = ("matmul", "mul", "div", "copy")
_MAX_SCALE = 2.0**16
"""A kernel may apply the scale at any step, and with a larger one the order would matter."""


def attention(matcher: Matcher, root: Node) -> list[Node] | None:
    """softmax(mask(scale * (query @ key))) @ value."""
    weights, value, bias = root.inputs
    dtype = root.outputs[0].meta.dtype
    if bias or not dtype.is_float or not matcher.has_kernel(root, _ATTENTION):
        return None
    softmax = matcher.maker(_uncast(matcher, weights, dtype), "softmax", "safe_softmax")
    if not softmax:
        return None
    shape = softmax.outputs[0].meta.shape
    if softmax.ctx.attrs["dim"] != len(shape) - 1 or weights.meta.shape[-2:] != shape[-2:]:
        return None
    scores, mask, hides = _unmasked(matcher, _uncast(matcher, softmax.inputs[0]), shape)
    if mask and mask.meta.dtype.is_float and not _holds(dtype.compute, mask.meta.dtype):
        return None
    scores, scale = _unscaled(matcher, _uncast(matcher, scores))
    product = matcher.maker(_uncast(matcher, scores), "matmul")
    if not product or product.inputs[2] or product.outputs[0].meta.shape[-2:] != shape[-2:]:
        return None
    query, key, _ = product.inputs
    batches = {math.prod(x.meta.shape[:-2]) for x in (query, key, value, weights)}
    alike = all(x.meta.dtype is dtype for x in (query, key, value))
    plain = len(shape) > 1 and min(x.meta.ndim for x in (query, key, value)) > 1
    if not (alike and plain and batches == {math.prod(shape[:-2])}):
        return None
    safe = softmax.name == "safe_softmax"
    arguments = query, key, value, mask, shape[:-2], root.outputs[0].meta.shape, scale, hides, safe
    attend = partial(matcher.replacement, root, _attend, *arguments, needs=_ATTENTION)
    # A kernel that does not take `as_written` declines it.
    return (None if safe else attend(True)) or attend(False)


def _holds(wide: DataType, narrow: DataType) -> bool:
    """Whether every value of the float type `narrow` is one of `wide`."""
    return narrow.is_float and (wide is narrow or wide in wider_types(narrow))


def _uncast(matcher: Matcher, value: Value, precision: DataType | None = None) -> Value:
    """`value` before the casts that lose nothing, or that round it no further than `precision`.

    Weights that are rounded to the dtype of the values lose only what any kernel's would.
    """
    while (copy := matcher.maker(value, "copy")) and copy.reads:
        source, target = copy.reads[0].meta, copy.outputs[0].meta
        harmless = _holds(target.dtype, source.dtype) or (
            precision and source.dtype.is_float and _holds(target.dtype, precision)
        )
        if source.shape != target.shape or not harmless:
            break
        value = copy.reads[0]
    return value


def _unscaled(matcher: Matcher, scores: Value) -> tuple[Value, float]:
    """The scores before they were multiplied or divided by numbers, and the total factor."""
    scale = 1.0
    while (node := matcher.maker(scores, "mul", "div")) and len(node.reads) == 1:
        is_product = node.name == "mul"
        number = next(filter(is_number, node.inputs), 0) if is_product else node.inputs[1]
        if not is_number(number) or number <= 0 or node.ctx.attrs.get("rounding_mode"):
            break
        total = scale * number if is_product else scale / number
        if not 1 / _MAX_SCALE <= total <= _MAX_SCALE:
            break
        scores, scale = node.reads[0], total
    return scores, scale


def _unmasked(matcher: Matcher, scores: Value, shape: Shape) -> tuple[Value, Value | None, bool]:
    """The scores, their mask, and whether that says what is hidden rather than what is seen."""
    node = matcher.maker(scores, "add", "masked_fill", "where")
    if node is None or node.outputs[0].meta.shape != shape:
        return scores, None, False
    if node.name == "add":
        for x, mask in either_way(node):
            is_float = type(mask) is Value and mask.meta.dtype.is_float
            if is_float and matcher.maker(x, *_BEFORE_SOFTMAX) and x.meta.shape == shape:
                return x, mask, False
        return scores, None, False
    hides = node.name == "masked_fill"
    x, mask, fill = node.inputs if hides else (node.inputs[1], node.inputs[0], node.inputs[2])
    both = type(x) is type(mask) is Value and x.meta.shape == shape
    return (
        (x, mask, hides)
        if both and is_number(fill) and fill == -math.inf
        else (scores, None, False)
    )


def _nan_if_all_hidden(mask: s.Expr) -> s.Expr:
    seen = s.amax(mask) if mask.dtype is DataType.bool else s.amax(mask).ne(-math.inf)
    return s.where(seen, 0.0, math.nan)


def _attend(query: Tensor, key: Tensor, value: Tensor, mask: Any, *options: Any) -> Tensor:
    batch, shape, scale, hides, safe, as_written = options
    query, key, value = (x.reshape(*batch, *x.shape[-2:]) for x in (query, key.mT, value))
    mask = ~mask if hides else mask
    if mask is not None and mask.dtype is DataType.bool:
        # A kernel may add -inf to a hidden score, which would leave the NaN of a stale key in it.
        seen = mask.expand(*mask.shape[:-2], *(mask.shape[-2:-1] or (1,)), key.shape[-2])
        key = ops.where(ops.any(seen, -2)[..., None], key, 0)
    out = ops.scaled_dot_product_attention(query, key, value, mask, False, scale, False, as_written)
    if mask is not None and not safe:
        # A plain softmax gives NaN for a row with nothing to attend to, and attention zeros.
        out = (out + ops.fused(_nan_if_all_hidden, mask, axes=(-1,))).astype(out.dtype)
    return out.reshape(shape)


def shared_heads(matcher: Matcher, root: Node) -> list[Node] | None:
    (query, key, value, mask), attrs = root.inputs, root.ctx.attrs
    key, value = _unrepeated(matcher, key), _unrepeated(matcher, value)
    if not (key and value and key.meta.shape[:2] == value.meta.shape[:2]):
        return None
    options = attrs["is_causal"], attrs["scale"], True, attrs["as_written"]
    function = ops.scaled_dot_product_attention
    return matcher.replacement(root, function, query, key, value, mask, *options)


def _unrepeated(matcher: Matcher, heads: Value) -> Value | None:
    """(batch, heads, length, width), if `heads` is a copy of that with each head repeated."""
    copy = matcher.maker(heads, "copy") if heads.meta.ndim == 4 else None
    if not copy or not is_plain_copy(copy) or copy.reads[0].meta.ndim != 5:
        return None
    (source,), (batch, count, *rest) = copy.reads, heads.meta.shape
    repeats = source.meta.shape[2]
    if not repeats or count % repeats:
        return None
    split = heads.seen_as(heads.meta.view((batch, count // repeats, repeats, *rest)))
    view = followed(split, copy.outputs[0], source)
    if view is None or view.meta.strides[2]:
        return None
    shape, strides = view.meta.shape, view.meta.strides
    return view.seen_as(view.meta.view(shape[:2] + shape[3:], strides[:2] + strides[3:]))
