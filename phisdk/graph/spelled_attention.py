"""Attention written as two products and a softmax, and key heads that were repeated for it."""

from __future__ import annotations

import math
from typing import Any

from phisdk import ops
from phisdk.core.dtype import DataType
from phisdk.core.shapes import Shape
from phisdk.core.tensor import Tensor
from phisdk.graph.copies import is_plain_copy
from phisdk.graph.indexing import followed
from phisdk.graph.matching import Matcher, either_way, is_number
from phisdk.graph.program import Node, Value
from phisdk.ops import scalar as s

_ATTENTION = "scaled_dot_product_attention"
_BEFORE_SOFTMAX = ("matmul", "mul", "div", "copy")


def attention(matcher: Matcher, root: Node) -> list[Node] | None:
    weights, value, bias = root.inputs
    softmax = matcher.maker(_uncast(matcher, weights), "softmax", "safe_softmax")
    if not softmax or bias or not matcher.has_kernel(root, _ATTENTION):
        return None
    shape = softmax.outputs[0].meta.shape
    if softmax.ctx.attrs["dim"] != len(shape) - 1 or weights.meta.shape[-2:] != shape[-2:]:
        return None
    scores, mask, hides = _unmasked(matcher, _uncast(matcher, softmax.inputs[0]), shape)
    scores, scale = _uncast(matcher, scores), 1.0
    while (scaling := matcher.maker(scores, "mul", "div")) and len(scaling.reads) == 1:
        (scores,), factor = scaling.reads, next(filter(is_number, scaling.inputs), 0)
        if not factor or (scaling.name == "div" and not is_number(scaling.inputs[1])):
            return None
        scale *= factor if scaling.name == "mul" else 1 / factor
    product = matcher.maker(_uncast(matcher, scores), "matmul")
    if not product or product.inputs[2] or product.outputs[0].meta.shape[-2:] != shape[-2:]:
        return None
    query, key, _ = product.inputs
    batches = {math.prod(x.meta.shape[:-2]) for x in (query, key, value, weights)}
    alike = len({x.meta.dtype for x in (query, key, value, root.outputs[0])}) == 1
    plain = len(shape) > 1 and min(x.meta.ndim for x in (query, key, value)) > 1
    if not (alike and plain and batches == {math.prod(shape[:-2])} and 0 < scale < math.inf):
        return None
    options = shape[:-2], root.outputs[0].meta.shape, scale, hides, softmax.name == "safe_softmax"
    return matcher.replacement(root, _attend, query, key, value, mask, *options, needs=_ATTENTION)


def _uncast(matcher: Matcher, value: Value) -> Value:
    """Attention keeps its scores wide anyway."""
    while copy := matcher.maker(value, "copy"):
        source = copy.reads[0] if copy.reads else None
        target = copy.outputs[0].meta
        if not source or source.meta.shape != target.shape or not source.meta.dtype.is_float:
            break
        value = source
    return value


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
    batch, shape, scale, hides, safe = options
    query, key, value = (x.reshape(*batch, *x.shape[-2:]) for x in (query, key.mT, value))
    mask = ~mask if hides else mask
    out = ops.scaled_dot_product_attention(query, key, value, mask, False, scale)
    if mask is not None and not safe:
        # A plain softmax gives NaN for a row with nothing to attend to, and attention zeros.
        out = (out + ops.fused(_nan_if_all_hidden, mask, axes=(-1,))).astype(out.dtype)
    return out.reshape(shape)


def shared_heads(matcher: Matcher, root: Node) -> list[Node] | None:
    (query, key, value, mask), attrs = root.inputs, root.ctx.attrs
    key, value = _unrepeated(matcher, key), _unrepeated(matcher, value)
    if not (key and value and key.meta.shape[:2] == value.meta.shape[:2]):
        return None
    arguments = query, key, value, mask, attrs["is_causal"], attrs["scale"], True
    return matcher.replacement(root, ops.scaled_dot_product_attention, *arguments)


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
