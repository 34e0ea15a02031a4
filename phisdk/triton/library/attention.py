"""Flash attention and its backward pass."""

from __future__ import annotations

import math
from typing import Any

import torch

from phisdk.core.dtype import DataType
from phisdk.dispatch.context import KernelContext
from phisdk.dispatch.kernel import Launch
from phisdk.triton.library import KERNEL_FLOATS
from phisdk.triton.library.binding import Uploaded, address_of, machine_of, spec
from phisdk.triton.library.products import Product, following_tf32, is_large_batch
from phisdk_kernels import Plan, Spec, heads_fit, plan_attention, plan_attention_backward


def heads_suit_the_tiles(ctx: KernelContext) -> bool:
    query, key, value, mask = ctx.inputs[-4:]
    same_heads = key.shape[-3:-2] == value.shape[-3:-2]
    narrow_mask = not mask or mask.dtype in (DataType.bool, *KERNEL_FLOATS)
    fits = heads_fit(*(spec(meta, ctx.dtype) for meta in (query, key, value)))
    tiny = is_large_batch(math.prod(query.shape[:-2]), query.shape[-2], *key.shape[-2:])
    return fits and same_heads and narrow_mask and not tiny


def _with_heads(ctx: KernelContext) -> list[Spec]:
    """The outputs and the inputs before the mask, each with at least three dimensions."""
    specs = [spec(meta, ctx.dtype) for meta in (*ctx.outputs, *ctx.inputs[:-1])]
    return [x if len(x.shape) > 2 else x.broadcast_to((1, *x.shape), "an input") for x in specs]


def _options(ctx: KernelContext, tf32: bool) -> dict[str, Any]:
    causal, scale = ctx.attrs["is_causal"], ctx.attrs["scale"]
    return {"mask": spec(ctx.inputs[-1]), "causal": causal, "scale": scale, "tf32": tf32}


def _forward(ctx: KernelContext, tf32: bool) -> Plan:
    out, query, key, value = _with_heads(ctx)
    query = query.broadcast_to((*out.shape[:-1], query.shape[-1]), "the query")
    options = _options(ctx, tf32) | {"unseen_is_nan": ctx.attrs["as_written"]}
    return plan_attention(machine_of(ctx), out, query, key, value, **options)


def _backward(ctx: KernelContext, tf32: bool) -> Plan:
    dq, dk, dv, dout, out, query, key, value = _with_heads(ctx)
    return plan_attention_backward(
        machine_of(ctx), dq, dk, dv, None, dout, out, query, key, value, **_options(ctx, tf32)
    )


def ragged_heads_fit_a_tile(ctx: KernelContext) -> bool:
    return heads_fit(*(spec(meta, ctx.dtype) for meta in ctx.inputs))


def ragged(ctx: KernelContext) -> Launch:
    machine, attrs = machine_of(ctx), ctx.attrs
    offsets = [Uploaded(ctx, attrs[name]) for name in ("query_offsets", "key_offsets")]
    out, q, k, v = (spec(meta).permute(1, 0, 2) for meta in (*ctx.outputs, *ctx.inputs))
    bounds = Spec.dense((len(attrs["query_offsets"]),), torch.int64)

    def launch(tf32: bool) -> Launch:
        run = plan_attention(
            machine, out, q, k, v, None, bounds, bounds,
            causal=attrs["is_causal"], scale=attrs["scale"], tf32=tf32,
        ).run  # fmt: skip
        return lambda *tensors: run(
            *(address_of(ctx, x) for x in tensors), None, *(x.address for x in offsets)
        )

    return following_tf32(ctx, launch)


FORWARD = Product(_forward, positions=(*range(5), None, None))
BACKWARD = Product(_backward, positions=(0, 1, 2, None, *range(3, 9), None, None))
