"""The declaration of an op. Dispatch, docs, the support table and conformance derive from it."""

from __future__ import annotations

import difflib
import inspect
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any, NamedTuple, TypeVar

from phisdk.core.dtype import DataType
from phisdk.core.errors import InvalidArgumentError
from phisdk.core.shapes import Shape
from phisdk.dispatch.params import Param, Role
from phisdk.dispatch.samples import Sample

if TYPE_CHECKING:
    from phisdk.dispatch.context import KernelContext

_F = TypeVar("_F", bound=Callable[..., Any])

OPS: dict[str, Op] = {}


class Result(NamedTuple):
    """One output, as inference describes it."""

    shape: Shape
    dtype: DataType
    strides: Shape | None = None
    key: DataType | None = None
    """On the first output: the dtype that selects the kernel, where that is not `dtype`."""


@dataclass(eq=False, repr=False)
class Op:
    name: str
    declaration: Callable[..., Any]
    """Takes metas and attributes, validates them and returns `Result`s."""
    decomposition: Callable[..., Any] | None = None
    """The op in terms of other ops. It may not read data, nor branch on a number's value."""
    output_count: int = 1
    """With none, the op returns its first mutated argument."""
    composite: bool = False
    """The declaration is the decomposition, and outputs are inferred by tracing it."""
    formula: Callable[[KernelContext], Any] | None = None
    """The op as scalar expressions, which one generated kernel can run."""
    primitive: bool = False
    extras: tuple[str, ...] = ()
    """Arguments that a primitive decomposes away when they are not at their defaults."""
    pointwise: bool = False
    """Inputs broadcast to the output, and each element depends only on its own position."""
    rows: Callable[[KernelContext], Shape] | None = None
    """The working axes. Dense kernels see them merged into the last of two dimensions."""
    flat: tuple[str, ...] = ()
    """Those inputs and outputs ("out0", ...) of a `rows` op that are one row, or one per row."""
    resolved: tuple[str, ...] = ()
    """Attributes that the outputs already reflect, so that a kernel need not take them."""
    fixed: Mapping[str, DataType | None] = field(default_factory=dict)
    """Inputs that are not promoted: cast to the given dtype, or left alone for None."""
    number_checks: Mapping[str, Callable[[Any, DataType], Any]] = field(default_factory=dict)
    """Inputs whose value is checked against the call's dtype whenever it is a Python number."""
    mutates: tuple[str, ...] = ()
    weights: tuple[str, ...] = ()
    """Inputs whose transformed copies are worth keeping between calls."""
    metadata_only: tuple[str, ...] = ()
    computes: bool = True
    """False for copies and creation, which `force_fallback=["*"]` leaves alone."""
    initializes: bool = True
    """False when allocating the outputs is all there is to do."""
    samples: Sequence[Sample] = ()
    rewrites: list[tuple[Callable[[KernelContext], Any], Callable[..., Any]]] = field(
        default_factory=list
    )

    def __post_init__(self) -> None:
        parameters = inspect.signature(self.declaration).parameters.values()
        self.params = tuple(map(Param.parse, parameters))
        self.inputs = tuple(p for p in self.params if p.role is not Role.ATTRIBUTE)
        self.attrs = tuple(p for p in self.params if p.role is Role.ATTRIBUTE)
        self.doc = inspect.getdoc(self.declaration) or ""
        self.plans: dict[Any, Callable[..., Any]] = {}
        self.function: Callable[..., Any]

    def decomposed(self, function: _F) -> _F:
        self.decomposition = function
        return function

    def rewrite(self, when: Callable[[KernelContext], Any]) -> Callable[[_F], _F]:
        """Restate some calls in a normal form before selection, so that no kernel meets them."""

        def register(function: _F) -> _F:
            self.rewrites.append((when, function))
            return function

        return register

    def __repr__(self) -> str:
        return self.name


def find_op(op: Any) -> Op:
    """The declaration behind `ops.add` or the name "add"."""
    found = OPS.get(op.strip().lower()) if isinstance(op, str) else getattr(op, "op", op)
    if not isinstance(found, Op):
        name = op if isinstance(op, str) else getattr(op, "__name__", repr(op))
        close = difflib.get_close_matches(name.strip().lower(), OPS)
        hint = f"; did you mean {' or '.join(close)}?" if close else ""
        raise InvalidArgumentError(f"{name!r} is not an op that kernels implement{hint}")
    return found
