"""A kernel's text and calling convention. No string from a user ever reaches the text."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass

from phisdk.codegen.c.dialect import CSyntax
from phisdk.codegen.c.library import TYPES, prelude
from phisdk.codegen.loops import Number, Operand
from phisdk.core.dtype import DataType


@dataclass(frozen=True)
class Signature:
    """A kernel takes a buffer for each tensor, then the scratch and late-error buffers if any.

    Its struct holds each tensor's offset and each number in 8 bytes, then the integers.
    """

    tensors: tuple[Operand, ...]
    numbers: tuple[Number, ...]
    integers: tuple[str, ...]
    wide: bool
    scratch: bool = False
    faults: bool = False

    @property
    def nbytes(self) -> int:
        """An upper bound on the size of all arguments."""
        words = 2 * len(self.tensors) + len(self.numbers) + 3
        return 8 * words + (8 if self.wide else 4) * len(self.integers)


def passed_as(dtype: DataType) -> DataType:
    return DataType.int64 if dtype.is_integer else dtype


class Source:
    """Collects the body of a kernel."""

    def __init__(self, syntax: CSyntax, signature: Signature) -> None:
        self.syntax, self.signature = syntax, signature
        self.declarations: list[str] = []
        self._lines: list[str] = []
        self._depth = 1

    def add(self, *lines: str) -> None:
        self._lines += ["  " * self._depth + line for line in lines if line]

    @contextmanager
    def block(self, head: str = "") -> Iterator[None]:
        self.add(f"{head} {{".lstrip())
        self._depth += 1
        yield
        self._depth -= 1
        self.add("}")

    @contextmanager
    def loop(self, counter: str, count: object, pragma: str = "") -> Iterator[None]:
        self.add(pragma)
        with self.block(f"for (idx {counter} = 0; {counter} < {count}; {counter}++)"):
            yield

    def coordinates(self, name: str, position: str, sizes: Sequence[str]) -> list[str]:
        """Declare the row-major coordinates of `position` within `sizes`."""
        names = [f"{name}{dim}" for dim in range(len(sizes))]
        self.add(f"idx {names[0]} = {position};")
        for coordinate, size in zip(names[:0:-1], sizes[:0:-1], strict=True):
            self.add(f"const idx {coordinate} = {names[0]} % {size}; {names[0]} /= {size};")
        return names

    def text(self) -> str:
        syntax, signature = self.syntax, self.signature
        tensors = [(x.name, TYPES[x.dtype]) for x in signature.tensors if x.dtype]
        buffers = [(f"{name}_memory", kind) for name, kind in tensors]
        buffers += [("scratch", "i64")] * signature.scratch + [("errors", "i32")] * signature.faults
        fields = [f"i64 {name};" for name, _ in tensors]
        opening = [f"{syntax.memory}{kind} *{x} = {x}_memory + a.{x};" for x, kind in tensors]
        for name, _, dtype in signature.numbers:
            passed = passed_as(dtype)
            fields.append(f"{TYPES[passed]} {name}[{8 // passed.itemsize}];")
            opening.append(f"const {TYPES[dtype]} {name} = a.{name}[0];")
        fields += [f"idx {name};" for name in signature.integers]
        opening += [f"const idx {name} = a.{name};" for name in signature.integers]
        body = "\n".join([*(f"  {line}" for line in opening), *self._lines])
        parameters = ", ".join(f"{syntax.memory}{kind} *{name}" for name, kind in buffers)
        parts = [
            *prelude(syntax, body),
            f"typedef {'i64' if signature.wide else 'i32'} idx;",
            f"typedef struct {{ {' '.join(fields)} }} Arguments;",
            *self.declarations,
            syntax.kernel.format(buffers=parameters, body=body),
        ]
        return "\n".join(parts) + "\n"


def offset(coordinates: Sequence[str], steps: Sequence[int | str], base: str = "") -> str:
    pairs = zip(coordinates, steps, strict=True)
    terms = [name if step == 1 else f"{name} * {step}" for name, step in pairs if step]
    return " + ".join([base, *terms] if base else terms) or "0"
