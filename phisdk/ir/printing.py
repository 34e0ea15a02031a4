"""The IR as text, for people to read. Nothing parses it."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterator
from dataclasses import fields
from textwrap import indent
from typing import Any

from phisdk.ir import statements as ir
from phisdk.ir.expr import Expr, walk
from phisdk.ir.tiles import TRUE, Axis, Tile

_OPERATORS = {
    "add": "+", "sub": "-", "mul": "*", "div": "/", "lt": "<", "le": "<=", "eq": "==", "ne": "!=",
    "bitwise_and": "&", "bitwise_or": "|", "bitwise_xor": "^",
}  # fmt: skip


def format_kernel(kernel: ir.Kernel) -> str:
    parameters = [f"{name}: *{dtype}" for name, dtype in kernel.buffers]
    parameters += map(_declaration, kernel.scalars)
    body = indent(format_block(kernel.body), "  ")
    return f"kernel {kernel.name}({', '.join(parameters)}):\n{body}"


def format_block(block: ir.Block) -> str:
    """Statements on tiles, or the statements on scalars that they were lowered to."""
    return "\n".join(line for statement in block for line in _lines(statement))


def _declaration(tile: Tile) -> str:
    return f"{tile.name}: {tile.dtype}{list(tile.shape) or ''}"


def _lines(statement: ir.Statement) -> Iterator[str]:
    texts = _Texts(statement.expressions)
    yield from texts.definitions
    yield _heading(statement, texts) + ":" * bool(statement.blocks)
    for position, block in enumerate(statement.blocks):
        if position and block:
            yield "else:"
        yield from (f"  {line}" for inner in block for line in _lines(inner))


def _heading(statement: ir.Statement, text: _Texts) -> str:
    match statement:
        case ir.Assign(target, value, mask):
            guard = "" if mask is TRUE else f" if {text(mask)}"
            return f"{_declaration(target)} = {text(value)}{guard}"
        case ir.For(counter, start, stop, step, _, simd):
            return f"{'simd ' * simd}for {text(counter)} in range{text((start, stop, step))}"
        case ir.If(condition):
            return f"if {text(condition)}"
    shown = [
        f"{field.name}={text(value)}"
        for field in fields(statement)
        if field.name not in statement.block_names
        and (value := getattr(statement, field.name)) is not field.default
    ]
    return f"{type(statement).__name__}({', '.join(shown)})"


class _Texts:
    """Spells one statement's values. A node that it uses twice is defined once, as `%0`."""

    def __init__(self, roots: tuple[Expr, ...]) -> None:
        nodes = walk(roots)
        uses = Counter([*roots, *(arg for node in nodes for arg in node.args)])
        self.definitions: list[str] = []
        self.known: dict[Expr, str] = {}
        self.infix: set[Expr] = set()
        for node in nodes:
            spelled = self._spell(node)
            if uses[node] > 1 and node.args and node.kind != "element":
                self.known[node] = f"%{len(self.definitions)}"
                self.definitions.append(f"{self.known[node]} = {spelled}")
            else:
                self.known[node] = spelled
                if node.kind in _OPERATORS:
                    self.infix.add(node)

    def __call__(self, value: Any) -> str:
        match value:
            case Expr():
                return self.known[value]
            case Axis():
                return f"i{value.position}"
            case Tile():
                return value.name
            case ir.Combiner():
                return value.name or f"({', '.join(map(self, value.results))})"
            case (Expr() | Tile() as only,):
                return self(only)
            case tuple() if type(value) is tuple:
                return f"({', '.join(map(self, value))}{',' * (len(value) == 1)})"
        return str(getattr(value, "name", value))

    def _spell(self, node: Expr) -> str:
        args = [self.known[arg] for arg in node.args]
        if symbol := _OPERATORS.get(node.kind):
            operands = (f"({self(x)})" if x in self.infix else self(x) for x in node.args)
            return f" {symbol} ".join(operands)
        match node.kind:
            case "const" | "axis" | "buffer":
                return self(node.value)
            case "element":
                return self(node.value) + f"[{', '.join(args)}]" * bool(args)
            case "cast":
                return f"{node.dtype}({args[0]})"
            case "bitcast":
                return f"bitcast({args[0]}, {node.dtype})"
        return f"{node.kind}({', '.join(args) or node.value})"
