"""What every renderer needs: indented lines, and the names of the nodes computed so far."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections import ChainMap

from phisdk.codegen.linearize import Let
from phisdk.ir.expr import Expr
from phisdk.ir.statements import Block, Statement


class Writer(ABC):
    def __init__(self, indent: str) -> None:
        self.lines: list[str] = []
        self._indent, self._depth = indent, 0
        self._names: ChainMap[Expr, str] = ChainMap()

    @abstractmethod
    def spell(self, node: Expr) -> str:
        """One node, with `text` for its arguments."""

    @abstractmethod
    def let(self, name: str, node: Expr) -> str:
        """The line that names a node."""

    @abstractmethod
    def statement(self, statement: Statement) -> None: ...

    def text(self, node: Expr) -> str:
        return self._names.get(node) or self.spell(node)

    def write(self, *lines: str) -> None:
        self.lines += [self._indent * self._depth + line for line in lines if line]

    def block(self, block: Block) -> None:
        """Writes linearized statements, one level deeper."""
        self._depth += 1
        self._names = self._names.new_child()
        for statement in block:
            if isinstance(statement, Let):
                self.write(self.let(statement.name, statement.node))
                self._names[statement.node] = statement.name
            else:
                self.statement(statement)
        self._names = self._names.parents
        self._depth -= 1
