"""From shapes and strides to the calls of one matrix product."""

import dataclasses
import math
from typing import Any

import torch
import triton.language as tl

from ..epilogue import Ending, Epilogue
from ..launch import Buffer, Call, Machine, Plan, Scratch, Spec, Tiles, Varying, cached_plan
from ..launch.choice import choose
from ..launch.spec import FLOATS, allows_wide_loads, ceil_div, collapse, needs_64_bits
from . import kernels
from .rules import MOST_SPLITS, MatmulProblem, Tiling

_TOTALS = {torch.float32: tl.float32, torch.float64: tl.float64, torch.int64: tl.int64}
_INTEGERS = (torch.int8, torch.uint8, torch.int16, torch.int32, torch.int64)
_SUM_COLUMNS = 128


@cached_plan
def plan_matmul(
    machine: Machine,
    out: Spec,
    a: Spec,
    b: Spec,
    bias: Spec | None = None,
    *,
    activation: str | None = None,
    epilogue: Epilogue | None = None,
    tf32: bool = False,
    settings: Tiling | None = None,
) -> Plan:
    """`run(out, a, b, bias, *operands)` writes `epilogue(activation(a @ b + bias))`.

    `a` is (..., m, k) and `b` (..., k, n). Their batch axes, and all of `bias`, broadcast to
    `out`. Any strides will do. `out` may have another dtype, and must not overlap `a` or `b`.
    """
    _validate(out, a, b, activation)
    ending = Ending(out, bias, activation, epilogue)
    product = _Product(ending, a, b, out.shape)
    problem = product.problem(tf32 and a.dtype == torch.float32, fused=epilogue is not None)
    choice = choose(machine, problem, settings)
    parameters = (ending.out, *product.buffers, ending.bias, *ending.operands)

    def with_pointers(tiling: Tiling) -> Plan:
        return Plan(machine, parameters, product.calls(machine, problem, tiling), choice=choice)

    def without_alignment() -> Plan:
        return with_pointers(dataclasses.replace(problem, aligned=False).by_rule(machine))

    if not choice.settings.persistent:
        return with_pointers(choice.settings)
    if product.wide:  # a descriptor's coordinates have 32 bits
        return with_pointers(choice.settings._replace(warps=8, stages=3, persistent=False))
    calls = [product.persistent_call(machine, problem, choice.settings)]
    return Plan(machine, parameters, calls, unaligned=without_alignment, choice=choice)


def _validate(out: Spec, a: Spec, b: Spec, activation: str | None) -> None:
    if min(len(a.shape), len(b.shape), len(out.shape)) < 2 or a.shape[-1] != b.shape[-2]:
        raise ValueError(f"cannot multiply matrices of shapes {a.shape} and {b.shape}")
    if out.shape[-2:] != (a.shape[-2], b.shape[-1]):
        raise ValueError(f"the product of {a.shape} and {b.shape} cannot fill {out.shape}")
    if a.dtype != b.dtype:
        raise TypeError(f"matmul needs one dtype for both operands, not {a.dtype} and {b.dtype}")
    if a.dtype not in (*FLOATS, torch.float64, *(() if activation else _INTEGERS)):
        raise TypeError(
            f"matmul{' with an activation' if activation else ''} cannot take {a.dtype}"
        )


def _transposed(spec: Spec) -> Spec:
    rank = len(spec.shape)
    return spec.permute(*range(rank - 2), rank - 1, rank - 2)


def _allows_wide_loads(spec: Spec) -> bool:
    if spec.strides[-1] != 1:
        spec = _transposed(spec)
    rows_apart = spec.shape[-2] == 1 or spec.strides[-2] >= spec.shape[-1]  # for a descriptor
    return rows_apart and allows_wide_loads(spec)


def sum_splits(
    partial: Scratch, batch: int, m: int, n: int, splits: int, ending: dict[str, Any]
) -> Call:
    return Call(
        kernels.matmul_sum_splits, batch * m * ceil_div(n, _SUM_COLUMNS), partial, m, n,
        Varying(splits), SPLITS=MOST_SPLITS, BLOCK_N=_SUM_COLUMNS, **ending,
    )  # fmt: skip


class _Product:
    """The operands in their simplest form: few batch axes, and a lone row rather than column."""

    def __init__(self, ending: Ending, a: Spec, b: Spec, shape: tuple[int, ...]) -> None:
        self.ending = ending
        self.buffers = self.a_buffer, self.b_buffer = Buffer.of(a), Buffer.of(b)
        self.a = a.broadcast_to((*shape[:-2], *a.shape[-2:]), "a")
        self.b = b.broadcast_to((*shape[:-2], *b.shape[-2:]), "b")
        self.wide = needs_64_bits(a, b, *ending.specs.values())
        self._merge_batch_axes()
        if self.b.shape[-1] == 1 and self.a.shape[-2] > 1:
            self.a, self.b = _transposed(self.b), _transposed(self.a)
            self.a_buffer, self.b_buffer = self.b_buffer, self.a_buffer
            ending.reshape(_transposed)

    def _merge_batch_axes(self) -> None:
        """Those that `b` broadcasts over join the rows, as a linear layer's do."""
        specs = [self.a, *self.ending.specs.values()]
        shape, b_shape = self.a.shape[:-1], self.b.shape[-2:]
        b_strides = (*self.b.strides[:-2], 0)  # b is the same for every row
        sizes, (b_strides, *strides) = collapse(shape, b_strides, *(s.strides[:-1] for s in specs))
        if b_strides[-1] != 0:  # so the last axis left is a batch of single rows
            sizes, b_strides, strides = (*sizes, 1), (*b_strides, 0), [(*s, 0) for s in strides]
        if len(sizes) == 1:
            sizes, b_strides, strides = (1, *sizes), (0, *b_strides), [(0, *s) for s in strides]
        self.b = Spec((*sizes[:-1], *b_shape), b_strides[:-1] + self.b.strides[-2:], self.b.dtype)
        self.a, *merged = (
            Spec((*sizes, spec.shape[-1]), (*own, spec.strides[-1]), spec.dtype)
            for spec, own in zip(specs, strides, strict=True)
        )
        self.ending.specs = dict(zip(self.ending.specs, merged, strict=True))

    def problem(self, tf32: bool, fused: bool) -> MatmulProblem:
        a, b = self.a, self.b
        return MatmulProblem(
            math.prod(a.shape[:-2]),
            a.shape[-2],
            b.shape[-1],
            a.shape[-1],
            a.dtype,
            a_transposed=a.strides[-2] == 1 != a.strides[-1],
            b_transposed=b.strides[-2] == 1 != b.strides[-1],
            aligned=_allows_wide_loads(a) and _allows_wide_loads(b),
            tf32=tf32,
            fused=fused,
        )

    def _rows(self, problem: MatmulProblem) -> int:
        """The row count only affects the code where rows are adjacent in memory."""
        specs = (self.a, *self.ending.specs.values())
        matters = problem.m == 1 or any(spec.strides[-2] == 1 for spec in specs)
        return problem.m if matters else Varying(problem.m)

    def calls(self, machine: Machine, problem: MatmulProblem, tiling: Tiling) -> list[Call]:
        batch, m, n, k = problem.batch, self._rows(problem), problem.n, problem.k
        k_per_split = ceil_div(k, problem.splits(machine, tiling) * tiling.k) * tiling.k
        splits = ceil_div(k, k_per_split) if k else 1
        wider = torch.float64 if problem.dtype.is_floating_point else torch.int64
        total = torch.float32 if problem.dtype in FLOATS else wider
        partial = Scratch(total, batch * splits * m * n) if splits > 1 else None
        shared: dict[str, Any] = {"wide": self.wide, **self.ending.arguments(m)}
        if tiling.m == 1:
            kernel, own = kernels.matmul_vector, {"TOTAL": _TOTALS[total]}
        else:
            precision = "tf32" if problem.tf32 else "ieee"
            own = {"PRECISION": precision, "BLOCK_M": tiling.m, "EVEN_K": k % tiling.k == 0}
            kernel = kernels.matmul_tiled
        a, b = (
            (buffer, spec.strides[:-2], *spec.strides[-2:])
            for buffer, spec in ((self.a_buffer, self.a), (self.b_buffer, self.b))
        )
        programs = batch * splits * ceil_div(m, tiling.m) * ceil_div(n, tiling.n)
        split_count = Varying(splits) if partial else 1
        first = Call(
            kernel, programs, a, b, partial, self.a.shape[:-2], m, n, k, split_count, k_per_split,
            BLOCK_N=tiling.n, BLOCK_K=tiling.k, num_warps=tiling.warps, num_stages=tiling.stages,
            **own, **shared,
        )  # fmt: skip
        return [first, sum_splits(partial, batch, m, n, splits, shared)] if partial else [first]

    def persistent_call(self, machine: Machine, problem: MatmulProblem, tiling: Tiling) -> Call:
        def tiles(buffer: Buffer, spec: Spec, block: tuple[int, int], transposed: bool) -> Tiles:
            order = -1 if transposed else 1
            return Tiles(
                buffer, spec.shape[-2:][::order], spec.strides[-2:][::order], block[::order]
            )

        m, n = self._rows(problem), problem.n
        programs = min(machine.processors, ceil_div(m, tiling.m) * ceil_div(n, tiling.n))
        return Call(
            kernels.matmul_persistent, programs,
            tiles(self.a_buffer, self.a, (tiling.m, tiling.k), problem.a_transposed),
            tiles(self.b_buffer, self.b, (tiling.k, tiling.n), problem.b_transposed),
            m, n, problem.k, PROGRAMS=machine.processors,
            A_TRANSPOSED=problem.a_transposed, B_TRANSPOSED=problem.b_transposed,
            BLOCK_M=tiling.m, BLOCK_N=tiling.n, BLOCK_K=tiling.k,
            num_warps=tiling.warps, num_stages=tiling.stages, **self.ending.arguments(m),
        )  # fmt: skip
