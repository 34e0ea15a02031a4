"""The state of one translation. Each operation's rule is in one of this package's other modules.

A value stays an expression of its coordinates for as long as it can. Only loads, reductions, dots
and what a loop carries are given tiles here.
"""

from __future__ import annotations

from collections.abc import Callable, Iterable, Sequence
from typing import Any, NamedTuple

from phisdk.core.dtype import DataType
from phisdk.core.errors import NoKernelError
from phisdk.core.shapes import Shape
from phisdk.ir.builder import Builder
from phisdk.ir.expr import Expr
from phisdk.ir.statements import Buffer, Kernel
from phisdk.ir.tiles import Tile, buffer, literal
from phisdk.triton.ttir.parser import Module, Operation, Type, arguments_in, parse

ERRORS = Buffer("errors", DataType.int32)
NO_OFFSET = literal(0, DataType.int64)


class Value(NamedTuple):
    type: Type
    expr: Expr
    """The number, or a pointer's offset from its base, in elements."""
    base: Expr = NO_OFFSET

    @property
    def shape(self) -> Shape:
        return self.type.shape

    def holding(self, expr: Expr) -> Value:
        return self._replace(expr=expr)


class Unsupported(Exception):
    """Raised by a rule. The translator adds the kernel's source line."""


Rule = Callable[..., Any]
"""`rule(translator, operation, *operands)` gives nothing, a `Value` or a list of them."""
RULES: dict[str, Rule] = {}


def rule(*names: str) -> Callable[[Rule], Rule]:
    def register(function: Rule) -> Rule:
        RULES.update(dict.fromkeys(names, function))
        return function

    return register


class Translation(NamedTuple):
    kernel: Kernel
    parameters: list[Buffer | Tile]
    """One for each of the Triton kernel's arguments that is not a constant."""
    assertions: dict[str, str]
    """For each scalar that must be given an error's code, that error's message."""
    reads_addresses: str
    """The source line, if any, that uses an integer from outside as an address."""


class Translator(Builder):
    def __init__(self, module: Module) -> None:
        super().__init__("v")
        self.module = module
        self.values: dict[str, Value] = {}
        self.assertions: dict[str, str] = {}
        self.lines: dict[str, str] = {}
        """The first source line of each kind of operation."""

    def run(self, operations: Iterable[Operation]) -> None:
        for operation in operations:
            if operation.name not in self.lines:
                self.lines[operation.name] = self.module.source_line(operation.location)
            try:
                if operation.name not in RULES:
                    raise Unsupported(f"the operation {operation.name} is not supported")
                has_header = operation.name in ("scf.for", "scf.while")
                operands = [] if has_header else self.read(operation.operands)
                made = RULES[operation.name](self, operation, *operands)
            except Unsupported as error:
                line = self.module.source_line(operation.location)
                raise NoKernelError(f"{line}: {error}") from None
            made = [made] if isinstance(made, Value) else made or []
            self.values.update(zip(operation.results, made, strict=True))

    def read(self, names: Iterable[str]) -> list[Value]:
        return [self.values[name] for name in names]

    def bind(self, names: Iterable[str], values: Sequence[Value]) -> None:
        self.values.update(zip(names, values, strict=True))

    def kept(self, value: Value) -> Value:
        """The same value, read from a tile."""
        is_tile = value.expr.kind == "element" and value.expr is value.expr.value.value
        if is_tile and value.expr.value.shape == value.shape:
            return value
        return value.holding(self.assign(value.expr, value.shape).value)


def translate(ttir: str, *, fuses_multiply_add: bool) -> Translation:
    module = parse(ttir)
    name, entry = next(item for item in module.functions.items() if "public" in item[1].text[:8])
    translator = Translator(module)
    parameters: list[Buffer | Tile] = []
    arguments = []
    for number, kind in enumerate(arguments_in(entry.text).values()):
        if kind.is_pointer:
            stored = DataType.int8 if kind.dtype is DataType.bool else kind.dtype
            parameters.append(Buffer(f"p{number}", stored))
            arguments.append(Value(kind, NO_OFFSET, buffer(f"p{number}")))
        else:
            scalar = Tile(f"p{number}", kind.dtype)
            parameters.append(scalar)
            arguments.append(Value(kind, scalar.value))
    RULES["tt.func"](translator, entry, *arguments)

    assertions = translator.assertions
    buffers = [x for x in parameters if isinstance(x, Buffer)] + [ERRORS] * bool(assertions)
    scalars = [x for x in parameters if isinstance(x, Tile)]
    scalars += [Tile(code, DataType.int32) for code in assertions]
    kernel = Kernel(
        name,
        tuple(buffers),
        tuple(scalars),
        translator.block,
        fuses_multiply_add=fuses_multiply_add,
    )
    lines = translator.lines
    reads_addresses = "" if "tt.ptr_to_int" in lines else lines.get("tt.int_to_ptr", "")
    return Translation(kernel, parameters, assertions, reads_addresses)
