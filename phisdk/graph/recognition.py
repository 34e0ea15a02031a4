"""Spelled-out forms of ops that a backend has one kernel for."""

from __future__ import annotations

from collections.abc import Callable

from phisdk import ops
from phisdk.dispatch.config import Mode
from phisdk.graph import spelled_attention
from phisdk.graph.matching import Matcher, either_way, is_number
from phisdk.graph.program import Node, Program, Value
from phisdk.graph.redundancy import drop_dead

Found = list[Node] | None


def recognise(program: Program, mode: Mode) -> Program:
    if not any(node.name in _RULES for node in program.nodes):
        return program
    matcher, nodes = Matcher(program, mode), []
    for node in program.nodes:
        rules = _RULES.get(node.name, ()) if matcher.can_replace(node) else ()
        nodes += next(filter(None, (rule(matcher, node) for rule in rules)), [node])
    return drop_dead(program.with_nodes(nodes))


def _rms_norm(matcher: Matcher, root: Node) -> Found:
    """x * rsqrt(mean(x ** 2) + eps)."""
    for x, scale in either_way(root):
        rsqrt = matcher.exact_maker(scale, "rsqrt")
        add = rsqrt and matcher.exact_maker(rsqrt.inputs[0], "add")
        for variance, eps in either_way(add) if add else ():
            mean = is_number(eps) and matcher.exact_maker(variance, "mean")
            square = mean and matcher.exact_maker(mean.inputs[0], "square", "mul", "pow")
            if not (mean and square and type(x) is Value and x.meta.ndim):
                continue
            squares = {"square": (x,), "mul": (x, x), "pow": (x, 2)}[square.name] == square.inputs
            by_row = mean.ctx.attrs["dim"] == (x.meta.ndim - 1,) and mean.ctx.attrs["keepdim"]
            alike = x.meta.dtype is scale.meta.dtype
            if squares and by_row and alike and matcher.has_kernel(root, "rms_norm"):
                arguments = x, x.meta.shape[-1:], None, eps
                return matcher.replacement(root, ops.rms_norm, *arguments, needs="rms_norm")
    return None


def _weighted_norm(matcher: Matcher, root: Node) -> Found:
    for normed, weight in either_way(root):
        norm = matcher.exact_maker(normed, "rms_norm")
        if norm and norm.inputs[1] is None and type(weight) is Value:
            shape, eps = norm.ctx.attrs["normalized_shape"], norm.ctx.attrs["eps"]
            if weight.meta.shape == shape and weight.meta.dtype is normed.meta.dtype:
                arguments = norm.inputs[0], shape, weight, eps
                return matcher.replacement(root, ops.rms_norm, *arguments, needs="rms_norm")
    return None


def _silu(matcher: Matcher, root: Node) -> Found:
    for x, gate in either_way(root):
        sigmoid = matcher.exact_maker(gate, "sigmoid")
        if sigmoid and sigmoid.inputs[0] == x:
            return matcher.replacement(root, ops.silu, x, needs="silu")
    return None


def _gated(matcher: Matcher, root: Node) -> Found:
    for active, up in either_way(root):
        gate = matcher.exact_maker(active, "silu", "gelu", "relu")
        alike = gate and type(up) is Value and up.meta.dtype is active.meta.dtype
        if gate and alike and matcher.has_kernel(root, "gated"):
            name = "gelu_tanh" if gate.ctx.attrs.get("approximate") == "tanh" else gate.name
            return matcher.replacement(root, ops.gated, gate.inputs[0], up, name, needs="gated")
    return None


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


_RULES: dict[str, tuple[Callable[[Matcher, Node], Found], ...]] = {
    "mul": (_rms_norm, _weighted_norm, _silu, _gated),
    "cat": (_rotary,),
    "native_layer_norm": (_layer_norm,),
    "matmul": (spelled_attention.attention,),
    "scaled_dot_product_attention": (spelled_attention.shared_heads,),
}
