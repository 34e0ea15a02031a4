"""Reading TTIR's text. Triton's Python bindings do not show all of an operation's attributes."""

from __future__ import annotations

import re
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import NamedTuple

from phisdk.core.dtype import DataType
from phisdk.core.shapes import Shape

_DTYPES = {
    "i1": DataType.bool, "i8": DataType.int8, "i16": DataType.int16, "i32": DataType.int32,
    "i64": DataType.int64, "index": DataType.int64, "f16": DataType.float16,
    "bf16": DataType.bfloat16, "f32": DataType.float32, "f64": DataType.float64,
}  # fmt: skip
_STRING = re.compile(r'"((?:[^"\\]|\\.)*)"')
_VALUE = re.compile(r"%[\w.$-]+(?:#\d+)?")
_TYPE = re.compile(r"(?:tensor<((?:\d+x)*)|\b|(?=!))((?:!tt\.ptr<)*)(index\b|b?f\d+\w*|i\d+\b)")
_OPERATION = re.compile(r"(?:(%[^=]*?) = )?([\w.$]+)(.*)")


class Type(NamedTuple):
    shape: Shape
    element: str
    """MLIR's name for a number's type: for a pointer, that of what it points to."""
    is_pointer: bool = False

    @property
    def dtype(self) -> DataType:
        """Of the numbers. The 8-bit floats are carried as their bits."""
        return _DTYPES.get(self.element, DataType.int8)


@dataclass
class BasicBlock:
    label: str = ""
    arguments: dict[str, Type] = field(default_factory=dict)
    operations: list[Operation] = field(default_factory=list)


@dataclass
class Operation:
    name: str
    results: list[str]
    text: str
    """All that follows the name, without strings, locations and regions."""
    strings: list[str]
    location: str = ""
    regions: list[list[BasicBlock]] = field(default_factory=list)

    @property
    def operands(self) -> list[str]:
        return _VALUE.findall(self.text)

    @property
    def type(self) -> Type:
        """The last type that it names, which is its result's."""
        return types_in(self.text.rpartition(" : ")[2])[-1]

    @property
    def keyword(self) -> str:
        """The word after the name, such as a comparison's predicate."""
        return self.text.split()[0].rstrip(",")

    def attribute(self, name: str) -> str:
        """Empty if there is none."""
        found = re.search(rf"\b{name} = (array<[^>]*>|[\w$-]+)", self.text)
        value = found[1] if found else ""
        return self.strings[int(value[1:])] if value.startswith("$") else value

    def integers(self, name: str) -> list[int]:
        return list(map(int, re.findall(r"-?\d+", self.attribute(name).partition(":")[2])))


class Module(NamedTuple):
    functions: dict[str, Operation]
    locations: dict[str, str]

    def source_line(self, location: str) -> str:
        """Where an operation came from, preferably outside Triton's own library."""
        places = list(self._places(location)) or ["an unknown line"]
        return next((x for x in places if "/triton/language/" not in x), places[0])

    def _places(self, location: str) -> Iterator[str]:
        for file, line, alias in re.findall(r'"([^"]*)":(\d+):\d+|(#loc\d*)', location):
            if alias:
                yield from self._places(self.locations.get(alias, ""))
            else:
                yield f"{_unescaped(file)}:{line}"


def types_in(text: str) -> list[Type]:
    return [
        Type(
            tuple(map(int, sizes.split("x")[:-1])),
            "i64" if depth.count("<") > 1 else element,
            bool(depth),
        )
        for sizes, depth, element in _TYPE.findall(text)
    ]


def parse(text: str) -> Module:
    top = Operation("", [], "", [], regions=[[BasicBlock()]])
    open_operations, locations = [top], {}
    for raw in map(str.strip, text.splitlines()):
        if raw.startswith("#"):
            alias, _, locations[alias] = raw.partition(" = ")
            continue
        strings: list[str] = []
        line, location = _bare(raw, strings)
        current = open_operations[-1]
        if not line:
            continue
        if line.startswith("^"):
            _start_block(current.regions[-1], line)
        elif line.startswith("}") and line.endswith("{"):
            current.regions.append([BasicBlock()])
        elif line.startswith("}"):
            current.text, current.location = current.text + line[1:], location
            open_operations.pop()
        else:
            operation = _operation(line, strings, location)
            current.regions[-1][-1].operations.append(operation)
            if line.endswith("{"):
                operation.regions.append([BasicBlock()])
                open_operations.append(operation)
    (module,) = top.regions[0][0].operations
    functions = module.regions[0][0].operations
    return Module({symbol_in(function): function for function in functions}, locations)


def symbol_in(operation: Operation) -> str:
    """The name of the function that an operation defines or calls."""
    name = operation.text.partition("@")[2].partition("(")[0]
    return operation.strings[int(name[1:])] if name.startswith("$") else name


def arguments_in(text: str) -> dict[str, Type]:
    pairs = re.findall(r"(%[\w.$-]+): ([^\s,)]+)", text)
    return {name: types_in(kind)[0] for name, kind in pairs}


def _unescaped(text: str) -> str:
    def byte(escape: re.Match[bytes]) -> bytes:
        return bytes.fromhex(escape[1].decode()) if len(escape[1]) == 2 else escape[1]

    return re.sub(rb"\\([0-9A-F]{2}|.)", byte, text.encode()).decode(errors="replace")


def _bare(line: str, strings: list[str]) -> tuple[str, str]:
    """The line with `$n` for each of `strings` and without locations, and its last location."""
    spelled = []

    def set_aside(found: re.Match[str]) -> str:
        spelled.append(found[0])
        strings.append(_unescaped(found[1]))
        return f"${len(strings) - 1}"

    line, location = _STRING.sub(set_aside, line).partition("//")[0], ""
    while (start := line.find(" loc(")) >= 0:
        end, depth = start + len(" loc("), 1
        while depth:
            depth += {"(": 1, ")": -1}.get(line[end], 0)
            end += 1
        line, location = line[:start] + line[end:], line[start:end]
    return line.strip(), re.sub(r"\$(\d+)", lambda found: spelled[int(found[1])], location)


def _start_block(region: list[BasicBlock], line: str) -> None:
    block = BasicBlock(re.split("[(:]", line)[0], arguments_in(line))
    if region[-1].operations:
        region.append(block)
    else:
        region[-1] = block


def _operation(line: str, strings: list[str], location: str) -> Operation:
    found = _OPERATION.fullmatch(line)
    assert found, line
    defined, name, text = found.groups("")
    results = []
    for value, count in re.findall(r"(%[\w.$-]+)(?::(\d+))?", defined):
        results += [f"{value}#{i}" for i in range(int(count))] if count else [value]
    name = strings[int(name[1:])] if name.startswith("$") else name
    return Operation(name, results, text.removesuffix("{"), strings, location)
