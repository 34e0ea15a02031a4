"""A whole op as scalar expressions: what one generated kernel runs."""

from __future__ import annotations

from dataclasses import dataclass

from phisdk.core.meta import TensorMeta
from phisdk.core.shapes import Shape, broadcast_strides
from phisdk.ir.expr import Expr


@dataclass(frozen=True)
class Formula:
    """`outputs` at every position of `shape`, to which the inputs broadcast.

    Reductions run over `axes`, may feed one another, and broadcast back along the axes. An output
    tensor has the whole shape, or one element for each row, with or without unit axes.
    """

    shape: Shape
    axes: Shape
    outputs: tuple[Expr, ...]

    @property
    def row_shape(self) -> Shape:
        """`shape`, with 1 at each reduced axis."""
        return tuple(1 if dim in self.axes else size for dim, size in enumerate(self.shape))

    def input_strides(self, meta: TensorMeta) -> Shape:
        return broadcast_strides(meta.shape, meta.strides, self.shape)

    def output_strides(self, meta: TensorMeta) -> Shape:
        """Strides over `shape`; zero along the axes for an output that has one element a row."""
        if meta.ndim == len(self.shape):
            return self.input_strides(meta)
        strides = iter(meta.strides)
        return tuple(0 if dim in self.axes else next(strides) for dim in range(len(self.shape)))
