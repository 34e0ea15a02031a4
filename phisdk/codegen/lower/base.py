"""What lowering a statement means, however a program's positions are visited."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import replace

from phisdk.codegen.lower.atomics import atomic_update, plain_update
from phisdk.codegen.lower.statements import Set
from phisdk.codegen.target import Target
from phisdk.core.shapes import Shape
from phisdk.ir.affine import ONE, contiguous_axis, slope
from phisdk.ir.builder import Builder
from phisdk.ir.expr import Expr, rewrite
from phisdk.ir.simplify import simplified
from phisdk.ir.statements import (
    Assign,
    Atomic,
    Block,
    Dot,
    Print,
    Reduce,
    Scan,
    Statement,
    Store,
)
from phisdk.ir.tiles import TRUE, Axis, axes_in, flat_index, select


class Lowering(Builder, ABC):
    def __init__(self, target: Target) -> None:
        super().__init__("s")
        self.target = target
        self.lacks_atomics = False

    @abstractmethod
    def each(
        self,
        shape: Shape,
        mask: Expr,
        body: Block,
        *,
        inner: Axis | None = None,
        in_order: bool = False,
    ) -> None:
        """Run `body` at each position. It may be skipped outside `mask`, but need not be.

        `inner` is the axis along which it writes contiguously, if that is not the last.
        """

    @abstractmethod
    def lower_reduce(self, statement: Reduce) -> None: ...

    @abstractmethod
    def lower_scan(self, statement: Scan) -> None: ...

    @abstractmethod
    def lower_dot(self, statement: Dot) -> None: ...

    def lowered(self, block: Block) -> Block:
        with self.into([]) as result:
            for statement in block:
                self.lower(statement)
        return result

    def lower(self, statement: Statement) -> None:
        match statement:
            case Assign():
                self.lower_assign(statement)
            case Store(shape, stores):
                inner = contiguous_axis(stores[0])
                self.each(shape, statement.mask, [Store((), stores)], inner=inner)
            case Atomic():
                self.lower_atomic(statement)
            case Reduce():
                self.lower_reduce(statement)
            case Scan():
                self.lower_scan(statement)
            case Dot():
                self.lower_dot(statement)
            case Print(shape):
                self.each(shape, TRUE, [replace(statement, shape=())], in_order=True)
            case _:
                self.block.append(statement.with_blocks(self.lowered))

    def lower_assign(self, statement: Assign) -> None:
        self.each(statement.shape, statement.mask, [Set.here(statement.target, statement.value)])

    def lower_atomic(self, statement: Atomic) -> None:
        is_native = max(statement.access.dtype.itemsize, 4) <= self.target.atomic_bytes
        self.lacks_atomics |= not (is_native or statement.exclusive)
        update = atomic_update if is_native and not statement.exclusive else plain_update
        with self.into([]) as body:
            update(self, statement)
        mask = TRUE if statement.result else statement.access.args[2]
        axes = axes_in(statement.shape)
        is_spread = bool(axes) and slope(statement.access.args[1], axes[-1]) is ONE
        self.each(statement.shape, mask, body, in_order=not (statement.exclusive and is_spread))


def padded(statement: Reduce | Scan) -> tuple[Expr, ...]:
    """The statement's values, with the combiner's identities outside its mask."""
    if statement.mask is TRUE:
        return statement.values
    pairs = zip(statement.values, statement.combiner.identities, strict=True)
    return tuple(select(statement.mask, value, identity) for value, identity in pairs)


def flattened(roots: Sequence[Expr]) -> tuple[Expr, ...]:
    """Give each `element` one index in place of its coordinates."""

    def change(node: Expr) -> Expr:
        if node.kind != "element" or len(node.args) < 2:
            return node
        return node.with_args([simplified(flat_index(node.args, node.value.shape))])

    return rewrite(roots, change)
