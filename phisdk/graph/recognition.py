"""Spelled-out forms of ops that a backend has one kernel for."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Mapping
from functools import cache, partial

from phisdk import ops
from phisdk.core.tensor import Tensor
from phisdk.dispatch.config import Mode
from phisdk.dispatch.discovery import get_backend
from phisdk.dispatch.samples import Sample
from phisdk.graph import spelled_attention
from phisdk.graph.matching import Matcher, either_way
from phisdk.graph.patterns import PLUGIN_PATTERNS, Pattern
from phisdk.graph.program import Node, Program, Value
from phisdk.graph.redundancy import drop_dead
from phisdk.ops._declare import require

Found = list[Node] | None
Rule = Callable[[Matcher, Node], Found]
"""Gives the nodes that replace a node, or None."""


def recognise(program: Program, mode: Mode) -> Program:
    """A plugin's plain form may use the ops that a model spells, or those that we recognise."""
    places = {node.ctx.place for node in program.nodes}
    plugins = [x for x in PLUGIN_PATTERNS if any(get_backend(p).kernels(x.op) for p in places)]
    theirs = _by_last_op(plugins)
    for rules in (theirs, _own_rules(), theirs):
        program = _apply(rules, program, mode)
    return program


def _apply(rules: Mapping[str, list[Rule]], program: Program, mode: Mode) -> Program:
    if not any(node.name in rules for node in program.nodes):
        return program
    matcher, nodes = Matcher(program, mode), []
    for node in program.nodes:
        candidates = rules.get(node.name, ()) if matcher.can_replace(node) else ()
        nodes += next(filter(None, (rule(matcher, node) for rule in candidates)), [node])
    return drop_dead(program.with_nodes(nodes))


def _by_last_op(patterns: Iterable[Pattern]) -> dict[str, list[Rule]]:
    rules: dict[str, list[Rule]] = {}
    for pattern in patterns:
        rules.setdefault(pattern.outline.nodes[-1].name, []).append(pattern)
    return rules


def _require_one_dtype(*tensors: Tensor) -> None:
    require(len({x.dtype for x in tensors}) == 1, "a kernel would compute in another dtype")


def _rms_norm(square: Callable[[Tensor], Tensor]) -> Pattern:
    def plain(x: Tensor, eps: float) -> Tensor:
        require(x.ndim, "a scalar has no rows")
        return x * ops.rsqrt(ops.mean(square(x), -1, True) + eps)

    def replacement(x: Tensor, eps: float) -> Tensor:
        return ops.rms_norm(x, x.shape[-1:], None, eps)

    return Pattern(ops.rms_norm.op, plain, replacement, Sample((2, 3), 1e-6))


def _weighted_norm() -> Pattern:
    def plain(x: Tensor, weight: Tensor, eps: float) -> Tensor:
        _require_one_dtype(x, weight)
        return ops.rms_norm(x, weight.shape, None, eps) * weight

    def replacement(x: Tensor, weight: Tensor, eps: float) -> Tensor:
        return ops.rms_norm(x, weight.shape, weight, eps)

    return Pattern(ops.rms_norm.op, plain, replacement, Sample((2, 3), (3,), 1e-6))


def _silu() -> Pattern:
    def plain(x: Tensor) -> Tensor:
        return x * ops.sigmoid(x)

    return Pattern(ops.silu.op, plain, ops.silu, Sample((2, 3)), needs_own_kernel=False)


def _gated(name: str, activation: Callable[[Tensor], Tensor]) -> Pattern:
    def plain(gate: Tensor, up: Tensor) -> Tensor:
        _require_one_dtype(gate, up)
        return activation(gate) * up

    return Pattern(ops.gated.op, plain, partial(ops.gated, activation=name), Sample((3,), (3,)))


def _rotary(matcher: Matcher, root: Node) -> Found:
    """cat(a * cos - b * sin, b * cos + a * sin), where a and b are the halves of one tensor."""
    if len(root.inputs) != 2 or not matcher.has_kernel(root, "rotary"):
        return None
    ends = matcher.exact_maker(root.inputs[0], "sub"), matcher.exact_maker(root.inputs[1], "add")
    terms = [x for end in ends if end and end.inputs[2] is None for x in end.inputs[:2]]
    products = [product for x in terms if (product := matcher.exact_maker(x, "mul"))]
    if len(products) < 4 or any(len(product.reads) < 2 for product in products):
        return None
    last = {frozenset(product.reads) for product in products[2:]}
    for a, cos in either_way(products[0]):
        for b, sin in either_way(products[1]):
            meta = a.meta
            if not meta.ndim or root.ctx.attrs["dim"] not in (-1, meta.ndim - 1):
                continue
            beside = b == Value(a.buffer, meta, a.offset + meta.shape[-1] * meta.strides[-1])
            if beside and last == {frozenset([b, cos]), frozenset([a, sin])}:
                x = a.seen_as(meta.view((*meta.shape[:-1], 2 * meta.shape[-1]), meta.strides))
                if meta.dtype is root.outputs[0].meta.dtype:
                    return matcher.replacement(root, ops.rotary, x, cos, sin, needs="rotary")
    return None


def _layer_norm(matcher: Matcher, root: Node) -> Found:
    """Without a backward pass, nothing reads the statistics."""
    if any(matcher.uses[value.buffer] for value in root.outputs[1:]):
        return None
    (x, weight, bias), attrs = root.inputs, root.ctx.attrs
    arguments = x, attrs["normalized_shape"], weight, bias, attrs["eps"]
    return matcher.replacement(root, ops.layer_norm, *arguments, needs="layer_norm")


def _max_pool(matcher: Matcher, root: Node) -> Found:
    """Without a backward pass, nothing reads the positions."""
    name = root.name.removesuffix("_with_indices")
    if matcher.uses[root.outputs[1].buffer] or not matcher.has_kernel(root, name):
        return None
    arguments = root.inputs[0], *root.ctx.attrs.values()
    return matcher.replacement(root, getattr(ops, name), *arguments, needs=name)


@cache
def _own_rules() -> dict[str, list[Rule]]:
    activations = {name: getattr(ops, name) for name in ("silu", "gelu", "relu")}
    activations["gelu_tanh"] = partial(ops.gelu, approximate="tanh")
    patterns = [
        *map(_rms_norm, (ops.square, lambda x: x * x, lambda x: x**2)),
        _weighted_norm(),
        _silu(),
        *(_gated(name, activation) for name, activation in activations.items()),
    ]
    # These have too many spellings to list, or several results.
    return _by_last_op(patterns) | {
        "cat": [_rotary],
        "native_layer_norm": [_layer_norm],
        "max_pool2d_with_indices": [_max_pool],
        "max_pool3d_with_indices": [_max_pool],
        "matmul": [spelled_attention.attention],
        "scaled_dot_product_attention": [spelled_attention.shared_heads],
    }
