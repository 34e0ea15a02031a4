"""The patterns that compiled programs recognise, with places at which a test may alter them.

Every dimension that a pattern reduces or splits has the size of its neighbour, so that a change of
axis or a transposition still gives a valid program.
"""

import math
from collections.abc import Callable
from typing import NamedTuple

import torch
import torch.nn.functional as F

N = 4
CHANGES = {
    "through float16": lambda x: x.half().to(x.dtype),
    "through bfloat16": lambda x: x.bfloat16().to(x.dtype),
    "through float64": lambda x: x.double().to(x.dtype),
    "through int32": lambda x: x.nan_to_num(0, 0, 0).clamp(-99, 99).int().to(x.dtype),
    "transposed": lambda x: x.mT if x.ndim > 1 and x.shape[-1] == x.shape[-2] else x.flip(-1),
    "reshaped": lambda x: x.mT.reshape(x.shape) if x.ndim > 1 else x[:1],
    "first row repeated": lambda x: x[:1].expand(x.shape),
    "negated": lambda x: x * -1,
    "written to": lambda x: x.clone().add_(1),
    "read twice": None,
}


class Mutation:
    """`chosen` maps the name of a place in a pattern to what happens there."""

    def __init__(self, chosen):
        self.chosen, self.offered, self.also_returned = chosen, {}, []

    def value(self, name, x):
        self.offered[name] = list(CHANGES)
        change = self.chosen.get(name)
        if change == "read twice":
            self.also_returned.append(x)
        return CHANGES[change](x) if CHANGES.get(change) else x

    def option(self, name, usual, *others):
        self.offered[name] = list(others)
        return self.chosen.get(name, usual)


def attention(m, q, k, v, bias):
    scores = m.value("product", q @ k.mT)
    scaling = m.option("scaling", "mul", "none", "div", "floor", "trunc", "inverse", "zero", "huge")
    if scaling in ("floor", "trunc"):
        scores = torch.div(scores, 2, rounding_mode=scaling)
    elif scaling == "inverse":
        scores = 2 / scores
    elif scaling == "div":
        scores = scores / 2
    elif scaling == "huge":
        scores = scores * 2.0**127 * 2.0**-127
    elif scaling != "none":
        scores = scores * (0.5 if scaling == "mul" else 0)
    scores = m.value("scaled", scores)
    mask = m.option("mask", "none", "add", "alpha", "float64", "keys", "rows", "causal", "finite")
    hidden = torch.ones(N, N, dtype=torch.bool, device=q.device).triu(1)
    if mask in ("add", "alpha"):
        scores = torch.add(scores, bias, alpha=1 if mask == "add" else 2)
    elif mask == "float64":
        scores = scores + (bias.double() - 2.0**200)
    elif mask != "none":
        hidden = {"keys": hidden[1], "rows": hidden[1, :, None]}.get(mask, hidden)
        scores = scores.masked_fill(hidden, -3.0 if mask == "finite" else -math.inf)
    weights = m.value("masked", scores).softmax(m.option("axis", -1, -2, 0))
    return m.value("weights", weights).to(v.dtype) @ v


def shared_heads(m, q, k, v):
    def repeated(name, x):
        axis = m.option(f"{name} axis", 2, 1)
        x = x.unsqueeze(axis).expand(1, 2, 2, N, N)
        return m.value(name, x.reshape(1, 4, N, N))

    return F.scaled_dot_product_attention(q, repeated("key", k), repeated("value", v))


def rms_norm(m, x, weight):
    squares = m.value("squares", m.value("base", x).pow(m.option("power", 2, 4, 2.0)))
    mean = squares.mean(m.option("axis", -1, 0, (0, 1)), m.option("keepdim", True, False))
    total = torch.add(m.value("mean", mean), m.option("eps", 0.25, 0), alpha=m.option("a", 1, 2))
    normed = m.value("input", x) * m.value("scale", torch.rsqrt(m.value("total", total)))
    return m.value("normed", normed) * (weight[:, None] if m.option("rows", 0, 1) else weight)


def gated(m, gate, up):
    name = m.option("activation", "spelled", "silu", "relu", "gelu", "tanh")
    if name == "spelled":
        active = m.value("factor", gate) * m.value("sigmoid", gate.sigmoid())
    else:
        # PyTorch's CPU kernels disagree among themselves on the GELU of an infinity.
        gate = gate.clamp(-99, 99) if name in ("gelu", "tanh") else gate
        active = F.gelu(gate, approximate=name) if name == "tanh" else getattr(F, name)(gate)
    return m.value("active", active) * m.value("up", up)


def rotary(m, x, cos, sin):
    halves = x.chunk(2, -1)
    a, b = halves[::-1] if m.option("swapped", 0, 1) else halves
    left = torch.sub(m.value("a cos", a * cos), b * sin, alpha=m.option("alpha", 1, 2, -1))
    first, second = (sin, cos) if m.option("tables swapped", 0, 1) else (cos, sin)
    right = m.value("b", b) * first + m.value("a sin", a * m.value("sin", second))
    return torch.cat([m.value("left", left), right], m.option("axis", -1, 0))


def layer_norm(m, x, weight, bias):
    shape = m.option("shape", (N,), (N, N))
    results = torch.native_layer_norm(x, shape, weight.expand(shape), bias.expand(shape), 0.25)
    if m.option("statistics", 0, 1):
        m.also_returned.append(results[2])
    return m.value("normed", results[0])


def batch_norm(m, x, weight, bias, mean, var, gain, shift):
    weight = m.value("weight", weight)
    if m.option("unbatched", 0, 1):
        x = x[0]
    convolve = F.conv_transpose2d if m.option("transposed", 0, 1) else F.conv2d
    y = convolve(x, weight, bias if m.option("bias", 1, 0) else None)
    affine = (gain, shift) if m.option("affine", 1, 0) else ()
    return F.batch_norm(m.value("convolved", y), mean, var.abs() / 1024, *affine, eps=2.0**-16)


class Pattern(NamedTuple):
    function: Callable
    shapes: list
    becomes: str
    """The op that a compiled program launches for it."""
    weight_count: int = 0
    """How many of the last inputs are weights."""
    finite: tuple = ()
    """The inputs that are never given NaN or an infinity."""


_ATTENTION = "scaled_dot_product_attention"
PATTERNS = {
    "attention": Pattern(attention, [*[(2, N, N)] * 3, (N, N)], _ATTENTION),
    "shared heads": Pattern(shared_heads, [(1, 4, N, N), *[(1, 2, N, N)] * 2], _ATTENTION),
    "rms norm": Pattern(rms_norm, [(N, N), (N,)], "rms_norm"),
    "gated": Pattern(gated, [(N, N)] * 2, "gated"),
    "rotary": Pattern(rotary, [(N, 2 * N), (N, N), (N, N)], "rotary"),
    "layer norm": Pattern(layer_norm, [(N, N), (N,), (N,)], "layer_norm"),
    # With an infinite gain, PyTorch's own result depends on the layout of the input.
    "batch norm": Pattern(batch_norm, [(1, N, N, N), (N, N, 1, 1), *[(N,)] * 5], "conv2d", 6, (5,)),
}
