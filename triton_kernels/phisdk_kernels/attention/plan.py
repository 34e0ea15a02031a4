"""From shapes and strides to the calls of attention, forward and backward."""

import math
from typing import Any

import torch

from ..indexing import slot_count
from ..launch import Buffer, Call, Machine, Plan, Scratch, Spec, Varying, cached_plan
from ..launch.choice import choose
from ..launch.spec import (
    Ints,
    allows_wide_loads,
    ceil_div,
    collapse,
    needs_64_bits,
    require_dense,
    require_dtype,
    require_floats,
    require_shape,
)
from .backward import attention_backward_keys, attention_backward_queries
from .forward import attention_forward, attention_merge_splits
from .rules import MOST_SPLITS, WIDEST_HEAD, AttentionProblem, AttentionTiling, heads_fit

_FEW_QUERIES = 16


@cached_plan
def plan_attention(
    machine: Machine,
    out: Spec,
    q: Spec,
    k: Spec,
    v: Spec,
    mask: Spec | None = None,
    q_offsets: Spec | None = None,
    k_offsets: Spec | None = None,
    *,
    causal: bool = False,
    scale: float | None = None,
    tf32: bool = False,
    unseen_is_nan: bool = False,
    settings: AttentionTiling | None = None,
) -> Plan:
    """`run(out, q, k, v, mask, q_offsets, k_offsets)`, as scaled_dot_product_attention.

    Tensors are (..., heads, length, width), and `q` may have a multiple of the others' heads.
    `mask` is boolean or added. With offsets, which rise from 0 to the length, that axis holds
    sequences end to end. A query that sees no key gives zeros, unless `unseen_is_nan`.
    """
    layout = _Layout(machine, out, q, k, v, mask, q_offsets, k_offsets, causal, scale, tf32)
    problem = layout.problem
    choice = choose(machine, problem, settings)
    tiling = choice.settings
    per_split = ceil_div(problem.keys, problem.splits(machine, tiling) * tiling.n) * tiling.n
    splits = ceil_div(problem.keys, per_split) if per_split else 1
    rows = problem.units * problem.group * problem.queries if out.numel else 0
    partial = None
    if splits > 1:
        widths = problem.padded_width, 1, 1
        partial = tuple(Scratch(torch.float32, rows * splits * width) for width in widths)
    views = layout.views(out=out, q=q, k=k, v=v, mask=layout.mask)
    shared, slots = layout.arguments(tiling), layout.query_slots(tiling) if rows else 0
    shared["unseen"] = math.nan if unseen_is_nan else 0.0
    calls = [
        Call(
            attention_forward, problem.units * splits * slots, **views, partial=partial,
            slots=Varying(slots), splits=Varying(splits) if partial else 1,
            keys_per_split=per_split if partial else 0, **shared,
        )
    ]  # fmt: skip
    if partial:
        own = {name: shared[name] for name in ("shape", "rate", "unseen", "GROUP", "WIDTH", "wide")}
        own |= {"splits": Varying(splits), "SPLITS": MOST_SPLITS}
        calls.append(Call(attention_merge_splits, rows, views["out"], partial, **own))
    return Plan(machine, layout.parameters(views), calls, choice=choice)


@cached_plan
def plan_attention_backward(
    machine: Machine,
    dq: Spec,
    dk: Spec,
    dv: Spec,
    dmask: Spec | None,
    dout: Spec,
    out: Spec,
    q: Spec,
    k: Spec,
    v: Spec,
    mask: Spec | None = None,
    q_offsets: Spec | None = None,
    k_offsets: Spec | None = None,
    *,
    causal: bool = False,
    scale: float | None = None,
    tf32: bool = False,
) -> Plan:
    """`run(dq, dk, dv, dmask, dout, out, q, k, v, mask, q_offsets, k_offsets)`.

    Gradients have the batch axes of `q`, and `dmask` the whole shape of the scores.
    """
    layout = _Layout(machine, out, q, k, v, mask, q_offsets, k_offsets, causal, scale, tf32)
    problem, batch = layout.problem, q.shape[:-3]
    require_floats(dq=dq, dk=dk, dv=dv, dmask=dmask)
    require_dtype(q.dtype, dout=dout)
    require_shape(q.shape, dq=dq)
    require_shape((*batch, *k.shape[-3:]), dk=dk)
    require_shape((*batch, *v.shape[-3:]), dv=dv)
    require_shape(out.shape, dout=dout)
    require_shape((*q.shape[:-1], problem.keys), dmask=dmask)
    if dmask and not mask:
        raise ValueError("dmask needs a mask")
    views = layout.views(
        dq=dq, dk=dk, dv=dv, dmask=dmask, dout=dout, out=out, q=q, k=k, v=v, mask=layout.mask
    )
    tiling, part = problem.backward_tiling(machine), problem.gradient_part(machine)
    statistics = tuple(Scratch(torch.float32, math.prod(q.shape[:-1])) for _ in range(3))
    shared = {"statistics": statistics, "scale": layout.scale, **layout.arguments(tiling)}

    def call(kernel: Any, slots: int, *without: str) -> Call:
        own = {name: view for name, view in views.items() if name not in without}
        grid = problem.units * slots, problem.padded_width // part
        return Call(kernel, grid, slots=Varying(slots), PART=part, **own, **shared)

    calls = [
        call(attention_backward_queries, layout.query_slots(tiling), "dk", "dv", "dmask"),
        call(attention_backward_keys, layout.slots(problem.keys, tiling), "dq", "out"),
    ]
    return Plan(machine, layout.parameters(views), calls)


def _validate(out: Spec, q: Spec, k: Spec, v: Spec) -> None:
    require_floats(out=out, q=q)
    require_dtype(q.dtype, k=k, v=v)
    shapes = f"q {q.shape}, k {k.shape} and v {v.shape}"
    if min(len(spec.shape) for spec in (q, k, v)) < 3:
        raise ValueError(f"attention takes tensors of (..., heads, length, width), not {shapes}")
    heads, key_heads = q.shape[-3], k.shape[-3]
    divides = heads % key_heads == 0 if key_heads and heads else heads == key_heads
    if not divides or q.shape[-1] != k.shape[-1] or k.shape[-3:-1] != v.shape[-3:-1]:
        raise ValueError(f"the heads, lengths or widths of {shapes} do not match")
    if not heads_fit(q, k, v):
        raise ValueError(
            f"a head may be at most {WIDEST_HEAD} wide, or half that in 16 bits unless its rows "
            f"are whole 128-bit words: {shapes}"
        )
    require_shape((*q.shape[:-1], v.shape[-1]), out=out)


def _ragged(q_offsets: Spec | None, k_offsets: Spec | None) -> tuple[Buffer, Buffer, int] | None:
    if not (q_offsets or k_offsets):
        return None
    if not (q_offsets and k_offsets and q_offsets.numel):
        raise ValueError("ragged attention needs offsets, from 0, for both queries and keys")
    require_dense(q_offsets.numel, q_offsets=q_offsets, k_offsets=k_offsets)
    if not {q_offsets.dtype, k_offsets.dtype} <= {torch.int32, torch.int64}:
        raise TypeError("offsets must be int32 or int64")
    return Buffer.of(q_offsets), Buffer.of(k_offsets), Varying(q_offsets.numel - 1)


def _mask_form(mask: Spec, group: int) -> str:
    if mask.strides[-2] == 0 and (group == 1 or mask.strides[-3] == 0):
        return "shared"
    return "aligned" if mask.shape[-2] >= _FEW_QUERIES and allows_wide_loads(mask) else "any"


class _Layout:
    """What forward and backward share: the checks, the problem and the kernels' arguments."""

    def __init__(
        self,
        machine: Machine,
        out: Spec,
        q: Spec,
        k: Spec,
        v: Spec,
        mask: Spec | None,
        q_offsets: Spec | None,
        k_offsets: Spec | None,
        causal: bool,
        scale: float | None,
        tf32: bool,
    ) -> None:
        _validate(out, q, k, v)
        self.ragged = _ragged(q_offsets, k_offsets)
        if mask and self.ragged:
            raise ValueError("ragged attention takes no mask")
        if mask and mask.dtype != torch.bool:
            require_floats(mask=mask)
        self.batch, (self.key_heads, keys) = q.shape[:-3], k.shape[-3:-1]
        self.mask = mask and mask.broadcast_to((*q.shape[:-1], keys), "mask")
        self.scale = max(q.shape[-1], 1) ** -0.5 if scale is None else float(scale)
        group = q.shape[-3] // self.key_heads if self.key_heads else 1
        self.problem = AttentionProblem(
            units=math.prod(self.batch) * self.key_heads,
            group=group,
            queries=q.shape[-2],
            keys=keys,
            width=max(q.shape[-1], v.shape[-1]),
            dtype=q.dtype,
            causal=causal,
            mask=mask and mask.dtype,
            mask_form=self.mask and _mask_form(self.mask, group),
            ragged=bool(self.ragged),
            aligned=all(map(allows_wide_loads, (q, k, v))),
            tf32=tf32 and q.dtype == torch.float32,
            narrowest=64 if machine.is_known_gpu else 16,
        )

    def views(self, **specs: Spec | None) -> dict[str, Any]:
        present = {
            name: spec.broadcast_to((*self.batch, *spec.shape[-3:]), name)
            for name, spec in specs.items()
            if spec
        }
        self.sizes, batches = collapse(self.batch, *(s.strides[:-3] for s in present.values()))
        self.wide = needs_64_bits(*present.values())
        views: dict[str, Any] = dict.fromkeys(specs)
        for (name, spec), batch in zip(present.items(), batches, strict=True):
            view: tuple[Any, ...] = (Buffer.of(spec), batch, *spec.strides[-3:], spec.shape[-1])
            views[name] = self._mask_view(*view) if name == "mask" else view
        return views

    def _mask_view(
        self, buffer: Buffer, batch: Ints, head: int, row: int, column: int, keys: int
    ) -> tuple[Any, ...]:
        """Decoding lengthens the mask with every token, which should not compile anew."""
        if self.problem.mask_form == "aligned":
            return buffer, batch, head, row, column, keys
        start = buffer, tuple(map(Varying, batch)), Varying(head)
        if self.problem.mask_form == "shared":
            return *start, column
        return *start, Varying(row), column, Varying(keys)

    def parameters(self, views: dict[str, Any]) -> list[Buffer | None]:
        offsets = self.ragged[:2] if self.ragged else (None, None)
        return [*(view and view[0] for view in views.values()), *offsets]

    def slots(self, rows: int, tiling: AttentionTiling) -> int:
        return (
            slot_count(rows, self.ragged[2], tiling.m) if self.ragged else ceil_div(rows, tiling.m)
        )

    def query_slots(self, tiling: AttentionTiling) -> int:
        return self.slots(self.problem.queries * self.problem.group, tiling)

    def arguments(self, tiling: AttentionTiling) -> dict[str, Any]:
        """After `views`. The scale joins the exponential's own factor where that is sound."""
        problem = self.problem
        early = problem.mask not in (None, torch.bool) or self.scale <= 0
        counts = map(Varying, (self.key_heads, problem.queries, problem.keys))
        return {
            "shape": (tuple(map(Varying, self.sizes)), *counts),
            "ragged": self.ragged,
            "prescale": self.scale if early else None,
            "rate": math.log2(math.e) * (1 if early else self.scale),
            "CAUSAL": problem.causal,
            "GROUP": problem.group,
            "PRECISION": "tf32" if problem.tf32 else "ieee",
            "WIDTH": problem.padded_width,
            "BLOCK_M": tiling.m,
            "BLOCK_N": tiling.n,
            "num_warps": tiling.warps,
            "num_stages": tiling.stages,
            "maxnreg": 255 if problem.dtype == torch.float32 else None,
            "wide": self.wide,
        }
