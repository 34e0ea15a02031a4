"""A scalar kernel as C, or as a language like it."""

from __future__ import annotations

from phisdk.codegen.linearize import linearize
from phisdk.codegen.lower import ScalarKernel
from phisdk.codegen.lower import statements as low
from phisdk.codegen.lower.storage import ALIGNMENT
from phisdk.codegen.render import c_expressions
from phisdk.codegen.render.c_library import TYPES, prelude
from phisdk.codegen.render.c_syntax import CSyntax
from phisdk.codegen.render.writer import Writer
from phisdk.core.dtype import DataType
from phisdk.core.errors import NoKernelError
from phisdk.ir import statements as ir
from phisdk.ir.expr import Expr
from phisdk.ir.tiles import TRUE, Axis, Tile


def argument_fields(kernel: ScalarKernel) -> list[Tile]:
    """The members of the struct `a`: each buffer's offset in elements, and the scalars."""
    offsets = [Tile(buffer.name, DataType.int64) for buffer in kernel.kernel.buffers]
    return sorted([*offsets, *kernel.scalars], key=lambda field: -field.dtype.itemsize)


def render_c(scalar: ScalarKernel, syntax: CSyntax) -> str:
    kernel, memory = scalar.kernel, syntax.memory
    writer = _CWriter(scalar, syntax)
    writer.block(linearize(scalar.body))
    opening = [
        f"{memory}{TYPES[dtype]} *{name} = {name}_memory + a.{name};"
        for name, dtype in kernel.buffers
    ]
    opening += [f"const {TYPES[x.dtype]} {x.name} = a.{x.name};" for x in scalar.scalars]
    body = "\n".join([*(f"  {line}" for line in opening + writer.declarations()), *writer.lines])
    buffers = [f"{memory}{TYPES[dtype]} *{name}_memory" for name, dtype in kernel.buffers]
    if scalar.storage.workspace or not buffers:
        buffers.append(f"{memory}u8 *workspace")
    fields = " ".join(f"{TYPES[x.dtype]} {x.name};" for x in argument_fields(scalar))
    pointers = ", ".join(f"pointers[{i}]" for i in range(len(buffers)))
    preamble, *library = prelude(syntax, body)
    parts = [
        syntax.tiny * kernel.is_tiny,
        preamble,
        syntax.contract * kernel.fuses_multiply_add,
        *library,
        *writer.vector_types.values(),
        f"typedef struct {{ {fields} }} Arguments;",
        syntax.kernel.format(buffers=", ".join(buffers), pointers=pointers, body=body),
    ]
    return "\n".join(filter(None, parts)) + "\n"


def _held_as(dtype: DataType) -> str:
    """A truth value as wide as a float32 keeps their vectors the same length."""
    return "i32" if dtype is DataType.bool else TYPES[dtype]


def _quoted(text: str) -> str:
    plain = (chr(x) if chr(x).isalnum() and x < 128 else f"\\{x:03o}" for x in text.encode())
    return f'"{"".join(plain)}"'


class _CWriter(Writer):
    def __init__(self, kernel: ScalarKernel, syntax: CSyntax) -> None:
        super().__init__("  ")
        self.syntax, self.storage = syntax, kernel.storage
        self.buffers = dict(kernel.kernel.buffers)
        self.variables: dict[Tile, None] = {}
        self.vector_types: dict[str, str] = {}
        self.widest: dict[Tile, low.Vector] = {}

    def declarations(self) -> list[str]:
        storage, syntax = self.storage, self.syntax
        lines = [f"{syntax.shared}{TYPES[x.dtype]} {x.name}[{x.size}];" for x in storage.shared]
        lines += [f"{_held_as(x.dtype)} {x.name};" for x in self.variables]
        for tile in storage.private:
            name, kind = tile.name, TYPES[tile.dtype]
            if vector := self.widest.get(tile):  # Made of vectors, it has their alignment.
                lines.append(f"{self.vector(vector)} {name}_[{-(-tile.size // vector.lanes)}];")
                lines.append(f"{kind} *const {name} = ({kind} *){name}_;")
            else:
                lines.append(f"{kind} {name}[{tile.size}];")
        start = f"(((u64)workspace + {ALIGNMENT - 1}) & -(u64){ALIGNMENT})"
        for tile, offset in storage.workspace.items():
            pointer = f"{syntax.memory}{TYPES[tile.dtype]} *"
            address = f"{start} + (u64)item * {storage.workspace_bytes} + {offset}"
            lines.append(f"{pointer}const {tile.name} = ({pointer})({address});")
        return lines

    def let(self, name: str, node: Expr) -> str:
        return f"const {_held_as(node.dtype)} {name} = {self.spell(node)};"

    def spell(self, node: Expr) -> str:
        match node.kind:
            case "const":
                return c_expressions.literal(node.value, node.dtype)
            case "axis":
                return self.counter(node.value)
            case "buffer":
                return f"(i64){node.value}"
            case "element":
                return self.cell(node.value, *node.args)
            case "load":
                *_, mask, other = node.args
                loaded = f"*{self.address(node)}" + " != 0" * (node.dtype is DataType.bool)
                return (
                    loaded if mask is TRUE else f"{self.text(mask)} ? {loaded} : {self.text(other)}"
                )
        return c_expressions.intrinsic(node, list(map(self.text, node.args)), self.syntax)

    def counter(self, counter: Axis | Tile) -> str:
        return f"i{counter.position}" if isinstance(counter, Axis) else counter.name

    def cell(self, tile: Tile, index: Expr | None = None) -> str:
        return (
            f"{tile.name}[{self.text(index)}]" if index is not None and tile.size > 1 else tile.name
        )

    def address(self, access: Expr) -> str:
        base, offset = access.args[:2]
        pointer = base.value if base.kind == "buffer" else self.text(base)
        if self.buffers.get(pointer) is not access.dtype or access.value:
            qualifier = "volatile " * bool(access.value)
            pointer = f"({qualifier}{self.syntax.memory}{TYPES[access.dtype]} *){pointer}"
        return f"({pointer} + {self.text(offset)})"

    def vector(self, vector: low.Vector) -> str:
        scalar, lanes = TYPES[vector.dtype], vector.lanes
        name = f"{scalar}_by_{lanes}"
        if lanes > 1:
            sizes = {"lanes": lanes, "bytes": lanes * vector.dtype.itemsize}
            scalar = {"i32": "int", "i64": self.syntax.int64}.get(scalar, scalar)
            self.vector_types[name] = self.syntax.vector.format(scalar=scalar, name=name, **sizes)
        return name if lanes > 1 else scalar

    def vector_cell(self, cell: Expr, vector: low.Vector) -> str:
        tile = cell.value
        self.widest[tile] = max(vector, self.widest.get(tile, vector), key=lambda x: x.lanes)
        memory = self.syntax.memory * (tile in self.storage.workspace)
        return f"*({memory}{self.vector(vector)} *)&{self.cell(tile, *cell.args)}"

    def braces(self, head: str, body: ir.Block) -> None:
        self.write(f"{head} {{".lstrip())
        self.block(body)
        self.write("}")

    def statement(self, statement: ir.Statement) -> None:
        text, syntax = self.text, self.syntax
        match statement:
            case low.Set(tiles, indices, values):
                self.variables |= {tile: None for tile in tiles if tile.size == 1}
                for tile, index, value in zip(tiles, indices, values, strict=True):
                    self.write(f"{self.cell(tile, index)} = {text(value)};")
            case ir.Store(_, stores):
                for store in stores:
                    *_, mask, value = store.args
                    guard = f"if ({text(mask)}) " * (mask is not TRUE)
                    self.write(f"{guard}*{self.address(store)} = {text(value)};")
            case ir.For(counter, start, stop, step, body, simd):
                i = self.counter(counter)
                head = f"for ({TYPES[stop.dtype]} {i} = {text(start)}; {i} < {text(stop)}; "
                self.write(syntax.simd * simd)
                self.braces(f"{head}{i} += {text(step)})", body)
            case ir.Loop(body):
                self.braces("for (;;)", body)
            case ir.If(condition, then, otherwise):
                self.braces(f"if ({text(condition)})" * (condition is not TRUE), then)
                if otherwise:
                    self.braces("else", otherwise)
            case ir.Break():
                self.write("break;")
            case ir.Abort():
                self.write("return;")
            case ir.Barrier():
                self.write(syntax.barrier)
            case ir.Print():
                self.print(statement)
            case low.CompareAndSwap(seen, access, expected):
                self.variables[seen] = None
                words = {"expected": text(expected), "desired": text(access.args[3])}
                words |= {"address": self.address(access), "bits": str(8 * seen.dtype.itemsize)}
                self.write(f"{seen.name} = {syntax.compare_and_swap.format(**words)};")
            case low.Prefetch(access):
                self.write(syntax.prefetch.format(address=self.address(access)) + ";")
            case _:
                self.vector_statement(statement)

    def vector_statement(self, statement: ir.Statement) -> None:
        match statement:
            case low.ZeroVector(target):
                zeros = ", ".join("0" * target.lanes)
                self.write(f"{self.vector(target)} {target.name} = {{{zeros}}};")
            case low.LoadVector(target, cell):
                loaded = self.vector_cell(cell, target)
                self.write(f"const {self.vector(target)} {target.name} = {loaded};")
            case low.StoreVector(cell, source, accumulates):
                self.write(f"{self.vector_cell(cell, source)} {'+' * accumulates}= {source.name};")
            case low.MultiplyAdd(target, factor, source):
                self.write(f"{target.name} += {self.text(factor)} * {source.name};")
            case low.Shuffle(target, first, second, lanes):
                picked = ", ".join(map(str, lanes))
                made = self.syntax.shuffle.format(
                    first=first.name, second=second.name, lanes=picked
                )
                self.write(f"const {self.vector(target)} {target.name} = {made};")
            case _:
                raise NoKernelError(f"C has no {type(statement).__name__} statement")

    def print(self, statement: ir.Print) -> None:
        if not self.syntax.print_function:
            raise NoKernelError("this device cannot print")
        pattern, values = "", []
        for part in statement.parts:
            if isinstance(part, str):
                pattern += part.replace("%", "%%")
            elif part.dtype.is_float:
                pattern += "%f"
                values.append(self.text(part))
            else:
                length = "l" * self.syntax.int64.count("long")
                pattern += f"%{length}{'x' if statement.hexadecimal else 'd'}"
                values.append(f"(i64){self.text(part)}")
        arguments = ", ".join([_quoted(pattern + "\n"), *values])
        self.write(f"{self.syntax.print_function}({arguments});")
