"""Scalar expressions: what an op does to one element, as a graph that printers walk."""

from __future__ import annotations

from collections.abc import Callable, Iterable
from functools import reduce
from typing import Any, ClassVar, TypeAlias

from phisdk.core.dtype import DEFAULTS, DataType, Kind, promote_types
from phisdk.core.errors import PhiError
from phisdk.core.host import host_number
from phisdk.core.locks import fork_safe_lock
from phisdk.core.meta import NUMBERS, TensorMeta
from phisdk.core.shapes import Shape
from phisdk.core.weak import WeakValues

Term: TypeAlias = "Expr | bool | int | float | complex"

COMPARISONS = frozenset({"lt", "le", "eq", "ne"})
REDUCTIONS = frozenset({"sum", "prod", "amax", "amin"})


def _operator(kind: str, *, swapped: bool = False) -> Callable[..., Expr]:
    if swapped:
        return lambda self, other: call(kind, other, self)
    return lambda self, *other: call(kind, self, *other)


class Expr:
    """One node. Equal nodes are one object, so common subexpressions merge by themselves.

    | `kind` | Meaning |
    |---|---|
    | `input` | this position's element of the tensor in slot `value`, in its stored dtype |
    | `number` | the Python number in slot `value`, passed at run time as `dtype` |
    | `const` | `value` |
    | `index` | this position's row-major offset within the dimensions `value` |
    | `size` | the number of elements in the dimensions `value` |
    | `cast` | `args[0]` as `dtype`; a cast to a narrow float rounds |
    | `checked` | `args[0]`; where `args[1]` is false, raises `value`, an error class and message |
    | one of `REDUCTIONS` | `args[0]` reduced over the formula's axes; NaN wins in amax and amin |
    | anything else | the op of that name, on `args` of one dtype that is never a narrow float |

    `where` alone has a bool first argument. A `weak` node is a number that has yet to meet a
    tensor; none is left in a finished formula.
    """

    __slots__ = ("__weakref__", "args", "dtype", "kind", "value", "weak")
    kind: str
    dtype: DataType
    args: tuple[Expr, ...]
    value: Any
    weak: bool
    _known: ClassVar[WeakValues[Expr]] = WeakValues()

    def __new__(
        cls,
        kind: str,
        dtype: DataType,
        args: tuple[Expr, ...] = (),
        value: Any = None,
        weak: bool = False,
    ) -> Expr:
        self = object.__new__(cls)
        self.kind, self.dtype, self.args, self.value, self.weak = kind, dtype, args, value, weak
        # repr tells 0.0 from -0.0, and makes NaN equal to itself.
        with _INTERNING:
            return cls._known.setdefault((kind, dtype, args, repr(value), weak), self)

    def to(self, dtype: DataType) -> Expr:
        if self.weak:
            wide = dtype.compute
            value = host_number(self.value, wide).item() if self.kind == "const" else self.value
            return Expr(self.kind, wide, (), value).to(dtype)
        return self if dtype is self.dtype else Expr("cast", dtype, (self,))

    def with_args(self, args: Iterable[Expr]) -> Expr:
        return Expr(self.kind, self.dtype, tuple(args), self.value, self.weak)

    def __bool__(self) -> bool:
        raise TypeError("an expression has no truth value; use `where`")

    def __repr__(self) -> str:
        if self.kind == "const":
            return repr(self.value)
        name = self.dtype if self.kind == "cast" else self.kind
        return f"{name}({', '.join(map(repr, self.args or [self.value]))})"

    __add__, __radd__ = _operator("add"), _operator("add", swapped=True)
    __sub__, __rsub__ = _operator("sub"), _operator("sub", swapped=True)
    __mul__, __rmul__ = _operator("mul"), _operator("mul", swapped=True)
    __truediv__, __rtruediv__ = _operator("div"), _operator("div", swapped=True)
    __and__, __or__ = _operator("bitwise_and"), _operator("bitwise_or")
    __xor__, __invert__ = _operator("bitwise_xor"), _operator("bitwise_not")
    __lshift__, __rshift__ = _operator("bitwise_left_shift"), _operator("bitwise_right_shift")
    __lt__, __gt__ = _operator("lt"), _operator("lt", swapped=True)
    __le__, __ge__ = _operator("le"), _operator("le", swapped=True)
    __neg__, __abs__ = _operator("neg"), _operator("abs")
    # `==` stays identity, for dictionaries.
    eq, ne = _operator("eq"), _operator("ne")


ScalarExpr: TypeAlias = Expr
"""In an op's signature: a number that takes no part in promotion."""

_INTERNING = fork_safe_lock()


def const(value: Term) -> Expr:
    if isinstance(value, Expr):
        return value
    return Expr("const", NUMBERS[type(value)].dtype, (), value, weak=True)


def load(slot: int, meta: TensorMeta) -> Expr:
    """The tensor or number in one of a call's input slots."""
    return Expr("number" if meta.is_number else "input", meta.dtype, (), slot, meta.is_number)


def index(dims: Shape) -> Expr:
    return Expr("index", DataType.int64, (), dims)


def size(dims: Shape) -> Expr:
    return Expr("size", DataType.int64, (), dims)


def call(kind: str, *terms: Term) -> Expr:
    """An intrinsic or a reduction, computed in the dtype that its arguments promote to."""
    args = _promoted(terms)
    dtype = DataType.bool if kind in COMPARISONS else args[0].dtype
    return Expr(kind, dtype.real if kind == "abs" else dtype, args)


def where(condition: Expr, chosen: Term, other: Term) -> Expr:
    args = _promoted([chosen, other])
    return Expr("where", args[0].dtype, (condition.to(DataType.bool), *args))


def checked(value: Term, ok: Expr, error: type[PhiError], message: str) -> Expr:
    """`value`. If `ok` is false anywhere, `error` is raised by the next wait for the device.

    A `where` around it does not switch the check off. Keep `message` free of sizes.
    """
    value = const(value)
    value = value.to(DEFAULTS[value.dtype.kind]) if value.weak else value
    return Expr("checked", value.dtype, (value, ok.to(DataType.bool)), (error, message))


def _promoted(terms: Iterable[Term]) -> tuple[Expr, ...]:
    args = [const(term) for term in terms]
    strong = [arg.dtype.compute for arg in args if not arg.weak]
    dtype = reduce(promote_types, strong, DataType.bool)
    kind = max((arg.dtype.kind for arg in args if arg.weak), default=Kind.BOOL)
    if kind > dtype.kind:
        dtype = promote_types(dtype, DEFAULTS[kind])
    return tuple(arg.to(dtype) for arg in args)


def walk(roots: Iterable[Expr]) -> list[Expr]:
    """Every node once, each after its arguments."""
    order: dict[Expr, None] = {}
    stack = [(root, False) for root in reversed(list(roots))]
    while stack:
        node, ready = stack.pop()
        if ready:
            order[node] = None
        elif node not in order:
            stack += [(node, True), *((arg, False) for arg in reversed(node.args))]
    return list(order)


def rewrite(roots: Iterable[Expr], change: Callable[[Expr], Expr]) -> tuple[Expr, ...]:
    """Apply `change` to every node, from the leaves up."""
    roots = tuple(roots)
    done: dict[Expr, Expr] = {}
    for node in walk(roots):
        done[node] = change(node.with_args(done[arg] for arg in node.args) if node.args else node)
    return tuple(done[root] for root in roots)
