"""What matmul and convolution do with a finished tile: bias, activation, fused work, store.

A view is (pointer, batch strides, row stride, column stride), or (number,). An input's last two
strides are wrapped in tuples, empty where it broadcasts: Triton 3.6 mishandles None in a tuple.
An ending is (batch sizes, rows, columns, output view, bias view or (), operand views).
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import torch
import triton
import triton.language as tl

from .activations import activate, require_activation
from .indexing import offset_of
from .launch import Buffer, Scalar, Spec


class Epilogue(NamedTuple):
    """Elementwise work on the result before it is stored.

    `function` is a jitted `f(tile, values)`. `tile` is the accumulator, after bias and activation.
    `values[i]` is operand i in its own dtype: a tile that broadcasts against `tile` for a Spec,
    or a run-time number for a dtype. It returns the tile to store.
    """

    function: Any
    operands: tuple[Spec | torch.dtype, ...] = ()


@triton.jit
def _load(
    view: tl.tuple, sizes: tl.tuple, batch: tl.tensor, rows: tl.tensor, columns: tl.tensor,
    m: tl.tensor, n: tl.tensor,
) -> tl.tensor:  # fmt: skip
    if len(view) == 1:
        value = view[0]
    else:
        start = view[0] + offset_of(batch, sizes, view[1])
        if len(view[2]) == 0 and len(view[3]) == 0:
            value = tl.load(start)
        elif len(view[2]) == 0:
            value = tl.load(start + columns * view[3][0], columns < n, other=0)[None, :]
        elif len(view[3]) == 0:
            value = tl.load(start + rows * view[2][0], rows < m, other=0)[:, None]
        else:
            inside = (rows < m)[:, None] & (columns < n)[None, :]
            cells = start + (rows * view[2][0])[:, None] + (columns * view[3][0])[None, :]
            value = tl.load(cells, inside, other=0)
    return value


@triton.jit
def finish(
    tile: tl.tensor, ending: tl.tuple, batch: tl.tensor, rows: tl.tensor, columns: tl.tensor,
    ACTIVATION: tl.constexpr, FUNCTION: tl.constexpr,
) -> None:  # fmt: skip
    if len(ending[4]) > 0:
        bias = _load(ending[4], ending[0], batch, rows, columns, ending[1], ending[2])
        tile += bias.to(tile.dtype)
    if ACTIVATION is not None:
        tile = activate(tile, ACTIVATION)
    if FUNCTION is not None:
        values = ()  # type: tl.tuple
        for i in tl.static_range(len(ending[5])):
            value = _load(ending[5][i], ending[0], batch, rows, columns, ending[1], ending[2])
            values = values + (value,)  # noqa: RUF005 (Triton has no unpacking)
        tile = FUNCTION(tile, values)
    start = ending[3][0] + offset_of(batch, ending[0], ending[3][1])
    cells = start + (rows * ending[3][2])[:, None] + (columns * ending[3][3])[None, :]
    inside = (rows < ending[1])[:, None] & (columns < ending[2])[None, :]
    tl.store(cells, tile.to(cells.dtype.element_ty), inside)


class Ending:
    """The host's side of `finish`: its placeholders, and the tensors that share out's shape."""

    def __init__(
        self, out: Spec, bias: Spec | None, activation: str | None, epilogue: Epilogue | None
    ) -> None:
        if activation is not None:
            require_activation(activation)
        function, operands = epilogue or (None, ())
        self.out, self.bias = Buffer.of(out), Buffer.of(bias)
        self.operands: list[Buffer | Scalar] = []
        self.specs = {self.out: out}
        if bias and self.bias:
            self.specs[self.bias] = bias.broadcast_to(out.shape, "bias")
        for number, operand in enumerate(operands):
            if isinstance(operand, Spec):
                buffer = Buffer.of(operand)
                self.specs[buffer] = operand.broadcast_to(out.shape, f"operand {number}")
                self.operands.append(buffer)
            else:
                self.operands.append(Scalar(operand))
        self._constants = {"ACTIVATION": activation, "FUNCTION": function}

    def reshape(self, change: Callable[[Spec], Spec]) -> None:
        self.specs = {buffer: change(spec) for buffer, spec in self.specs.items()}

    def arguments(self, rows: int) -> dict[str, Any]:
        """Once the specs have the shape (*batch, rows, columns)."""

        def view(slot: Buffer | Scalar) -> tuple[Any, ...]:
            if isinstance(slot, Scalar):
                return (slot,)
            *batch, row, column = self.specs[slot].strides
            if slot is self.out:
                return slot, tuple(batch), row, column
            return slot, tuple(batch), (row,) if row else (), (column,) if column else ()

        *sizes, _, columns = self.specs[self.out].shape
        views = (
            view(self.out),
            view(self.bias) if self.bias else (),
            tuple(map(view, self.operands)),
        )
        return {"ending": (tuple(sizes), rows, columns, *views), **self._constants}
