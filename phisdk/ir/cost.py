"""Rough costs of expressions, in simple vector instructions."""

from __future__ import annotations

import math

from phisdk.ir.expr import Expr
from phisdk.ir.statements import Block, Dot, For, Kernel, Loop

COSTLY = 8
"""From this cost on, writing a value to a tile and reading it back beats computing it again."""

_ASSUMED_TURNS = 16
_FREE = frozenset({"axis", "buffer", "const", "element", "load", "store", "bitcast", "argument"})
_INDEXING = frozenset({"add", "sub", "mul", "cast", "lt", "le", "bitwise_and"})
_SIMPLE = _INDEXING | {
    "neg", "abs", "eq", "ne", "where", "maximum", "minimum", "maxnum", "minnum", "floor", "ceil",
    "trunc", "round", "bitwise_or", "bitwise_xor", "bitwise_not", "bitwise_left_shift",
    "bitwise_right_shift", "unsigned_right_shift",
}  # fmt: skip


def own_cost(node: Expr) -> int:
    """Without its arguments. Index arithmetic counts for nothing, since it ends up in loops."""
    if node.kind in _FREE or (node.kind in _INDEXING and not node.args[0].dtype.is_float):
        return 0
    by_constant = node.kind in ("trunc_divide", "fmod", "pow") and node.args[1].kind == "const"
    if node.kind == "div" or (by_constant and not node.dtype.is_float):
        return COSTLY // 2
    return 1 if node.kind in _SIMPLE else COSTLY


def work_of(kernel: Kernel) -> int:
    """Roughly how many elements one program handles."""
    return _work(kernel.body)


def _work(block: Block) -> int:
    total = 0
    for statement in block:
        turns = _ASSUMED_TURNS if isinstance(statement, (For, Loop)) else 1
        size = math.prod(getattr(statement, "shape", ()))
        total += size // (32 if isinstance(statement, Dot) else 4) + 1
        total += turns * sum(map(_work, statement.blocks))
    return total
