"""Batch norm folded into the convolution before it, where the folded weights fit their dtype."""

from __future__ import annotations

from collections.abc import Container, Hashable, Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np

from phisdk import ops
from phisdk.core.host import borrow
from phisdk.core.tensor import Tensor
from phisdk.dispatch.config import Mode, config
from phisdk.graph.folding import Part, settled_buffers
from phisdk.graph.matching import Matcher
from phisdk.graph.program import Buffer, Node, Program
from phisdk.graph.redundancy import drop_dead
from phisdk.graph.scope import Recipe


class _Pair(NamedTuple):
    convolution: Node
    norm: Node

    @property
    def parameters(self) -> tuple[Any, ...]:
        """Weight and bias, then mean, variance, gain and shift. Those left out are None."""
        return (*self.convolution.inputs[1:], *self.norm.inputs[1:])


class Folds:
    """The pairs of one program that could be folded.

    Whether one may be depends on the values of its weights, so `check` is kept and made afresh
    like any transformed weight. It gives a bool on the host for each of `results`.
    """

    def __init__(self, program: Program, pairs: Sequence[_Pair]) -> None:
        self._pairs = pairs
        self.results = [pair.norm.outputs[0].buffer for pair in pairs]
        parameters = [x for pair in pairs for x in pair.parameters if x is not None]
        nodes = drop_dead(Program({}, program.nodes, parameters)).nodes
        read = {x.buffer for x in parameters} | {x.buffer for node in nodes for x in node.reads}
        weights = {name: x for name, x in program.inputs.items() if x.buffer in read}
        self._part = Part(Program(weights, nodes, parameters))
        options: Hashable = tuple(
            (pair.norm.ctx.attrs["eps"], *[x is None for x in pair.parameters]) for pair in pairs
        )
        self.check = Recipe(self._part.sources, self._part.key(options), self._verdicts)

    @classmethod
    def of(cls, program: Program, mode: Mode) -> Folds | None:
        if not _has_batch_norm(program):
            return None
        pairs = list(_pairs(program, Matcher(program, mode)))
        return cls(program, pairs) if pairs else None

    def _verdicts(self, *sources: Tensor) -> Tensor:
        values, verdicts = iter(self._part.run(sources)), []
        # These are not the user's ops, and they run once.
        with config(fallback="allow"):
            for pair in self._pairs:
                parameters: list[Any] = [x if x is None else next(values) for x in pair.parameters]
                verdicts.append(_fits(pair.norm.ctx.attrs["eps"], *parameters))
        return borrow(np.array([verdict.item() for verdict in verdicts]))


def fold_batch_norms(program: Program, mode: Mode, allowed: Container[Buffer]) -> Program:
    """Folds the batch norms whose results are `allowed`."""
    if not _has_batch_norm(program):
        return program
    matcher = Matcher(program, mode)
    replacements = {}
    for pair in _pairs(program, matcher):
        convolution, norm = pair
        if norm.outputs[0].buffer in allowed:
            function, attrs = convolution.ctx.op.function, tuple(convolution.ctx.attrs.items())
            arguments = function, attrs, norm.ctx.attrs["eps"], convolution.inputs[0]
            replacements[norm] = matcher.replacement(norm, _folded, *arguments, *pair.parameters)
    nodes = (x for node in program.nodes for x in replacements.get(node) or [node])
    return drop_dead(program.with_nodes(nodes))


def _has_batch_norm(program: Program) -> bool:
    return any(node.name == "batch_norm_inference" for node in program.nodes)


def _pairs(program: Program, matcher: Matcher) -> Iterator[_Pair]:
    constant = settled_buffers(program)
    for norm in program.nodes:
        if norm.name != "batch_norm_inference" or not matcher.can_replace(norm):
            continue
        convolution = matcher.exact_maker(norm.inputs[0], "conv2d", "conv3d")
        if convolution and convolution.inputs[1].meta.dtype is norm.outputs[0].meta.dtype:
            pair = _Pair(convolution, norm)
            if all(x is None or x.buffer in constant for x in pair.parameters):
                yield pair


def _scale_and_bias(eps: float, weight: Tensor, *rest: Any) -> tuple[Tensor, Tensor]:
    """What multiplies each filter, and the new bias. Neither is rounded to a narrow float yet."""
    wide: list[Any] = [t if t is None else t.astype(t.dtype.compute) for t in rest]
    bias, mean, var, gain, shift = wide
    scale = ops.rsqrt(var + eps) if gain is None else ops.rsqrt(var + eps) * gain
    bias = (-mean if bias is None else bias - mean) * scale
    return scale.view(-1, *(1,) * (weight.ndim - 1)), bias if shift is None else bias + shift


def _folded(convolve: Any, attrs: Any, eps: float, x: Tensor, weight: Tensor, *rest: Any) -> Any:
    scale, bias = _scale_and_bias(eps, weight, *rest)
    scaled = weight * scale
    return convolve(x, scaled.astype(weight.dtype), bias.astype(weight.dtype), **dict(attrs))


def _fits(eps: float, weight: Tensor, *rest: Any) -> Tensor:
    """Whether folding only rounds: nothing overflows, and no weight loses digits to underflow."""
    import ml_dtypes  # It can take several times as long to import as NumPy.

    limits = ml_dtypes.finfo(weight.dtype.numpy)
    smallest, largest = float(limits.smallest_normal), float(limits.max)
    scale, bias = _scale_and_bias(eps, weight, *rest)
    size = ops.abs(weight * scale)
    keeps_digits = (size >= smallest) | (weight == 0) | (scale == 0)
    return ops.all(keeps_digits & (size <= largest)) & ops.all(ops.abs(bias) <= largest)
