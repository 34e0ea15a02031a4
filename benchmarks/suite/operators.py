"""Every family of ops: small, large and strided, natively, through PyTorch and backward."""

from collections.abc import Callable, Iterator
from functools import partial
from types import SimpleNamespace
from typing import Any

import torch

import phisdk
import phisdk.torch
from suite.measure import Case, Figures, check, race

TORCH = SimpleNamespace(**vars(torch.nn.functional) | vars(torch))
TORCH.batch_norm, TORCH.embedding = torch.nn.functional.batch_norm, torch.nn.functional.embedding
TORCH.copy = torch.Tensor.to
TORCH.layer_norm, TORCH.rms_norm = torch.nn.functional.layer_norm, torch.nn.functional.rms_norm

# name: (its operands, the call). `m` is phisdk.ops or torch.
OPS: dict[str, tuple[str, Callable[..., Any]]] = {
    "add": ("matrix matrix", lambda m, x, y: m.add(x, y)),
    "add-row": ("matrix row", lambda m, x, y: m.add(x, y)),
    "add-bfloat16": ("narrow narrow", lambda m, x, y: m.add(x, y)),
    "mul-number": ("matrix", lambda m, x: m.mul(x, 0.5)),
    "addcdiv": ("matrix matrix positive", lambda m, x, y, z: m.addcdiv(x, y, z, value=0.1)),
    "pow": ("matrix", lambda m, x: m.pow(x, 3.0)),
    "lt": ("matrix matrix", lambda m, x, y: m.lt(x, y)),
    "where": ("mask matrix matrix", lambda m, c, x, y: m.where(c, x, y)),
    "exp": ("matrix", lambda m, x: m.exp(x)),
    "erfc": ("matrix", lambda m, x: m.erfc(x)),
    "relu": ("matrix", lambda m, x: m.relu(x)),
    "gelu": ("matrix", lambda m, x: m.gelu(x)),
    "silu": ("matrix", lambda m, x: m.silu(x)),
    "cast-float16": ("matrix", lambda m, x: m.copy(x, torch.float16)),
    "transpose": ("images", lambda m, x: x.transpose(1, 3).contiguous()),
    "sum": ("matrix", lambda m, x: m.sum(x)),
    "sum-columns": ("matrix", lambda m, x: m.sum(x, 0)),
    "amax": ("matrix", lambda m, x: m.amax(x, 1)),
    "argmax": ("matrix", lambda m, x: m.argmax(x, 1)),
    "var": ("matrix", lambda m, x: m.var(x, 1)),
    "cumsum": ("matrix", lambda m, x: m.cumsum(x, 1)),
    "sort": ("some", lambda m, x: m.sort(x)[0]),
    "topk": ("matrix", lambda m, x: m.topk(x, 3)[0]),
    "softmax": ("matrix", lambda m, x: m.softmax(x, -1)),
    "log_softmax": ("matrix", lambda m, x: m.log_softmax(x, -1)),
    "layer_norm": ("matrix row row", lambda m, x, w, b: m.layer_norm(x, w.shape, w, b)),
    "rms_norm": ("matrix row", lambda m, x, w: m.rms_norm(x, w.shape, w, 1e-6)),
    "batch_norm": ("images channels channels", lambda m, x, u, v: m.batch_norm(x, u, v)),
    "linear": ("some square row", lambda m, x, w, b: m.linear(x, w, b)),
    "bmm": ("heads heads", lambda m, x, y: m.matmul(x, y.mT)),
    "attention": ("heads heads heads", lambda m, *xs: m.scaled_dot_product_attention(*xs)),
    "conv2d": ("images filters", lambda m, x, w: m.conv2d(x, w, None, 1, 1)),
    "depthwise": ("images taps", lambda m, x, w: m.conv2d(x, w, None, 1, 1, 1, len(w))),
    "conv_transpose2d": ("images filters", lambda m, x, w: m.conv_transpose2d(x, w, None, 2)),
    "max_pool2d": ("images", lambda m, x: m.max_pool2d(x, 3, 2, 1)),
    "avg_pool2d": ("images", lambda m, x: m.avg_pool2d(x, 2)),
    "embedding": ("ids matrix", lambda m, i, w: m.embedding(i, w)),
    "gather": ("matrix positions", lambda m, x, i: m.gather(x, 1, i)),
    "scatter_add": ("matrix positions matrix", lambda m, x, i, y: m.scatter_add(x, 1, i, y)),
    "cat": ("matrix matrix", lambda m, x, y: m.cat([x, y], 1)),
    "pad": ("images", lambda m, x: m.pad(x, (1, 1, 2, 2))),
    "tril": ("matrix", lambda m, x: m.tril(x)),
    "random": ("matrix", lambda m, x: m.isfinite(m.randn_like(x))),
    "group_norm": ("images", lambda m, x: m.group_norm(x, 4)),
    "batch_stats": ("images", lambda m, x: m.batch_norm(x, None, None, training=True)),
    "cross_entropy": ("matrix ids", lambda m, x, i: m.cross_entropy(x, i)),
    "interpolate": ("images", lambda m, x: m.interpolate(x, scale_factor=2, mode="bilinear")),
}
BACKWARD = """gelu softmax layer_norm batch_stats linear attention conv2d depthwise max_pool2d
avg_pool2d embedding cross_entropy""".split()  # noqa: SIM905
NOT_NATIVE = ("random", "group_norm", "cross_entropy", "interpolate")


def operand(kind: str, size: str) -> torch.Tensor:
    """Large ones hold a few million elements, in sizes that are not powers of two."""
    rows, width, channels, side = (4, 4, 4, 6) if size == "small" else (3000, 1000, 48, 60)
    batch = 1 if size == "small" else 6
    shape = {
        "row": (width,),
        "ids": (rows,),
        "some": (max(rows // 15, 4), width),
        "square": (width, width),
        "heads": (batch, 4, 5 * side, channels),
        "images": (batch, channels, side, side),
        "channels": (channels,),
        "filters": (channels, channels, 3, 3),
        "taps": (channels, 1, 3, 3),
    }.get(kind, (rows, width))
    if kind in ("ids", "positions"):
        return torch.randint(width, shape)
    x = torch.rand(shape) + 0.5 if kind in ("positive", "channels") else torch.randn(shape)
    return x > 0 if kind == "mask" else x.bfloat16() if kind == "narrow" else x


def _strided(x: Any) -> Any:
    """The same values with the second dimension innermost: channels last, or transposed."""
    if x.ndim == 4:
        return x.permute(0, 2, 3, 1).contiguous().permute(0, 3, 1, 2)
    return x.mT.contiguous().mT if x.ndim == 2 else x


def _gradient(call: Callable[..., Any], m: Any, *operands: torch.Tensor) -> torch.Tensor:
    leaves = [x.requires_grad_() for x in operands if x.is_floating_point()]
    out = call(m, *operands)
    return torch.autograd.grad(out, leaves, out.detach().square())[0]


def _measure(name: str, size: str, interface: str, place: str) -> Figures:
    kinds, call = OPS[name]
    theirs = [operand(kind, size) for kind in kinds.split()]
    if interface == "native":
        wide = (x.float() if x.itemsize == 2 else x for x in theirs)
        ours = [phisdk.tensor(w.numpy(), place, x.dtype) for w, x in zip(wide, theirs, strict=True)]
    else:
        ours = [x.to(phisdk.torch.device(place)) for x in theirs]
    if size == "strided":
        ours, theirs = (list(map(_strided, xs)) for xs in (ours, theirs))
    if interface == "backward":
        call = partial(_gradient, call)
    run = partial(call, phisdk.ops if interface == "native" else TORCH, *ours)
    check(run(), call(TORCH, *theirs))
    return race({"phisdk": run, "torch": partial(call, TORCH, *theirs)}, place)


def cases(place: str) -> Iterator[Case]:
    for name in OPS:
        for size in ("small", "large", "strided"):
            interfaces = {
                "native": name not in NOT_NATIVE,
                "eager": place == "cpu",
                "backward": place == "cpu" and size == "large" and name in BACKWARD,
            }
            for interface in filter(interfaces.get, interfaces):
                goal = 3 if place == "cpu" and size != "small" else None
                measure = partial(_measure, name, size, interface, place)
                yield Case(f"op {name} {size} {interface} {place}", measure, goal)
