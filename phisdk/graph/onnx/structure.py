"""A graph split into its structure and its sizes, so that one engine can serve many shapes.

Every shape is translated on its own. Where two translations have one structure, the sizes in
which they differ become symbols. An engine is only ever run on a graph that it describes exactly.
"""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple, TypeAlias

from phisdk.core.dtype import DataType
from phisdk.graph.onnx.builder import CONSTANT, INPUT, NUMBER, SIZES, WEIGHT, OnnxNode

Size: TypeAlias = int | bytes
"""A dimension, an entry of a `SIZES` leaf, or the bytes of a `NUMBER` leaf."""
SymbolicSizes: TypeAlias = tuple[Size | str, ...]
"""A symbol is a string. Positions that share one are equal in every run."""


class Entry(NamedTuple):
    """A node without its sizes. `inputs` are positions of earlier entries."""

    op_type: str
    domain: str
    inputs: tuple[int, ...]
    attributes: tuple[tuple[str, Any], ...]
    dtype: DataType
    size_count: int
    fixed: tuple[int, ...]
    """The values of a constant, or the shape of a weight."""


class Structure(NamedTuple):
    entries: tuple[Entry, ...]
    outputs: tuple[int, ...]

    def split(self, sizes: Sequence[Any]) -> Iterator[tuple[Entry, tuple[Any, ...]]]:
        """Each entry with its own sizes."""
        start = 0
        for entry in self.entries:
            yield entry, tuple(sizes[start : start + entry.size_count])
            start += entry.size_count


class Flattened(NamedTuple):
    structure: Structure
    sizes: tuple[Size, ...]
    sources: dict[int, Any]
    """For each input and weight among the entries, what it reads."""


def flatten(outputs: Sequence[OnnxNode]) -> Flattened:
    """The nodes that `outputs` need and no others, each after its inputs."""
    positions: dict[OnnxNode, int] = {}
    entries: list[Entry] = []
    sizes: list[Size] = []
    sources = {}
    stack = list(reversed(outputs))
    while stack:
        node = stack[-1]
        if waiting := [x for x in node.inputs if x not in positions]:
            stack += reversed(waiting)
            continue
        if stack.pop() in positions:
            continue
        if node.op_type in (INPUT, WEIGHT):
            sources[len(entries)] = node.content
        own, fixed = _sizes_of(node)
        inputs = tuple([positions[x] for x in node.inputs])
        attributes = tuple(node.attributes.items())
        positions[node] = len(entries)
        entries.append(
            Entry(node.op_type, node.domain, inputs, attributes, node.dtype, len(own), fixed)
        )
        sizes += own
    structure = Structure(tuple(entries), tuple(positions[node] for node in outputs))
    return Flattened(structure, tuple(sizes), sources)


def _sizes_of(node: OnnxNode) -> tuple[Sequence[Size], tuple[int, ...]]:
    """Those that may vary, and those that may not."""
    if node.op_type == NUMBER:
        return [node.content.tobytes()], ()
    if node.op_type == SIZES:
        return node.content, ()
    if node.op_type == CONSTANT:
        return (), node.content
    return ((), node.shape) if node.op_type == WEIGHT else (node.shape, ())


def generalized(known: SymbolicSizes, sizes: Sequence[Size]) -> SymbolicSizes:
    """The most specific sizes that cover both. Equal to `known` if that already covers `sizes`."""
    symbols: dict[tuple[Size | str, Size], str] = {}
    return tuple(
        old if old == new else symbols.setdefault((old, new), f"s{len(symbols)}")
        for old, new in zip(known, sizes, strict=True)
    )


def all_symbolic(sizes: Sequence[Size]) -> SymbolicSizes:
    """A symbol for every dimension. Numbers stay as they are until they change."""
    distinct = [size if isinstance(size, bytes) else f"#{at}" for at, size in enumerate(sizes)]
    return generalized(tuple(distinct), sizes)
