"""Fresh random tensors for each kind of problem, so that tuning never sees a user's data."""

import functools
import itertools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from .. import vendor
from ..attention import AttentionProblem, plan_attention
from ..convolution import ConvolutionProblem, plan_conv2d
from ..launch import Plan
from ..matmul import MatmulProblem, plan_matmul


class Trial(NamedTuple):
    planner: Callable[..., Plan]
    inputs: tuple[Tensor | None, ...]  # what follows `out` in the plan's `run`
    out: Tensor
    vendor: Callable[[Tensor], None]  # fills the `out` that it is given


def usual_problems(dtype: torch.dtype) -> list[Any]:
    """The layers of transformers about as wide as BERT-base, and as a 1B and an 8B Llama."""
    problems: list[Any] = []
    for width, tokens in itertools.product((1024, 2048, 4096), (1, 16, 128, 1024, 8192)):
        layers = (width, width), (4 * width, width), (width, 4 * width)
        problems += [MatmulProblem(1, tokens, n, k, dtype) for n, k in layers]
    for width, length in itertools.product((64, 128), (512, 2048, 8192)):
        problems.append(AttentionProblem(8, 4, length, length, width, dtype, causal=True))
    return problems


def trial_for(problem: Any, device: torch.device) -> Trial:
    generator = torch.Generator(device).manual_seed(0)  # the global one is the user's

    def random(*shape: int) -> Tensor:
        padded = *shape[:-1], shape[-1] if problem.aligned else shape[-1] | 1
        values = torch.randn(padded, dtype=problem.dtype, device=device, generator=generator)
        return values[..., : shape[-1]]

    return _TRIALS[type(problem)](problem, random)


def _matmul(problem: MatmulProblem, random: Callable[..., Tensor]) -> Trial:
    def matrix(rows: int, columns: int, transposed: bool) -> Tensor:
        if transposed:
            return random(problem.batch, columns, rows).mT
        return random(problem.batch, rows, columns)

    a = matrix(problem.m, problem.k, problem.a_transposed)
    b = matrix(problem.k, problem.n, problem.b_transposed)
    out = a.new_empty(problem.batch, problem.m, problem.n)
    return Trial(plan_matmul, (a, b, None), out, lambda out: vendor.matmul(out, a, b))


def _attention(problem: AttentionProblem, random: Callable[..., Tensor]) -> Trial:
    q = random(1, problem.units * problem.group, problem.queries, problem.width)
    k, v = (random(1, problem.units, problem.keys, problem.width) for _ in range(2))
    mask = None
    if problem.mask:
        rows = 1 if problem.mask_form == "shared" else problem.queries
        mask = torch.ones(1, 1, rows, problem.keys, dtype=problem.mask, device=q.device)

    def by_vendor(out: Tensor) -> None:
        given = None if problem.causal else mask  # torch takes only one, and this hides nothing
        options = {"is_causal": problem.causal, "enable_gqa": problem.group > 1}
        vendor.attention(out, q, k, v, given, **options)

    planner = functools.partial(plan_attention, causal=problem.causal)
    return Trial(planner, (q, k, v, mask, None, None), q.new_empty(q.shape), by_vendor)


def _convolution(problem: ConvolutionProblem, random: Callable[..., Tensor]) -> Trial:
    def channels_last(count: int, channels: int, size: Sequence[int]) -> Tensor:
        return random(count, *size, channels).permute(0, 3, 1, 2)

    window, sides = problem.window, (problem.filters, problem.channels)
    outer, inner = sides[::-1] if problem.transposed else sides
    x = channels_last(problem.images, window.groups * problem.channels, problem.size)
    weight = channels_last(window.groups * outer, inner, problem.taps)
    out = channels_last(problem.images, window.groups * problem.filters, problem.result_size)
    options: dict[str, Any] = {"window": window, "transposed": problem.transposed}
    return Trial(
        functools.partial(plan_conv2d, **options),
        (x, weight, None),
        torch.empty_like(out),
        functools.partial(vendor.convolution, x=x, weight=weight, tf32=problem.tf32, **options),
    )


_TRIALS: dict[type, Callable[..., Trial]] = {
    MatmulProblem: _matmul,
    AttentionProblem: _attention,
    ConvolutionProblem: _convolution,
}
