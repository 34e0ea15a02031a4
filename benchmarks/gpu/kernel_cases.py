"""Each kernel at a small, a large and an awkward shape. These are our Triton kernels alone."""

import functools
import importlib
import importlib.util
import math
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import torch
from torch.nn import functional as F
from torch.optim.adamw import adamw as torch_adamw
from trial import REFERENCE, Entry, Trial

from phisdk_kernels import functional as ours

Shape = tuple[int, ...]


class Family(NamedTuple):
    shapes: list[Shape]  # the first is the interpreter's
    inputs: Callable[..., tuple[torch.Tensor, ...]]  # from a maker of random tensors and a shape
    ours: Callable[..., torch.Tensor] | None
    eager: Callable[..., torch.Tensor]
    liger: Callable[..., torch.Tensor] | None = None  # takes Liger's functional module first
    flops: Callable[..., float] | None = None
    passes: float = 2  # over the bytes of the first input, at the least
    backward: bool = False


def _rotary(x, cos, sin):
    a, b = x.chunk(2, -1)
    return torch.cat((a * cos - b * sin, b * cos + a * sin), -1)


def _sdpa(q, k, v):
    return F.scaled_dot_product_attention(q, k, v, is_causal=q.shape[2] > 1, enable_gqa=True)


def _attention_inputs(random, batch, heads, queries, keys, width):
    return random(batch, heads, queries, width), *random(2, batch, heads // 4, keys, width)


def _convolution_inputs(random, images, size, channels):
    nhwc = random(images, size, size, channels), random(channels, 3, 3, channels)
    return tuple(x.permute(0, 3, 1, 2) for x in nhwc)


def _loss_inputs(random, rows, classes):
    logits = random(rows, classes)
    return logits, torch.randint(classes, (rows,), device=logits.device)


def _adamw_inputs(random, tensors, size):
    """Zero parameters, so that the result is the update itself."""
    gradients = random(tensors, size).float()
    steps = torch.zeros(tensors, device=gradients.device)
    return gradients, *gradients.new_zeros(3, tensors, size), steps


def _our_adamw(gradients, parameters, first, second, steps):
    ours.adamw(*map(list, (parameters, gradients, first, second)), step=1)
    return parameters


def _fused_adamw(gradients, parameters, first, second, steps):
    lists = map(list, (parameters, gradients, first, second, (), steps))
    settings = {"beta1": 0.9, "beta2": 0.999, "lr": 1e-3, "weight_decay": 1e-2, "eps": 1e-8}
    torch_adamw(*lists, fused=True, amsgrad=False, maximize=False, **settings)
    return parameters


_ROWS = [(5, 33), (16, 768), (16384, 4096), (1021, 50257)]
FAMILIES = {
    "copy": Family([(5, 33), (16384, 8192)], lambda r, *s: (r(*s),), None, torch.clone),
    "linear": Family(
        [(5, 33, 20), (1, 8192, 4096), (128, 3072, 768), (4096, 4096, 4096), (1021, 3001, 1531)],
        lambda r, m, n, k: (r(m, k), r(n, k), r(n)),
        ours.linear,
        F.linear,
        flops=lambda m, n, k: 2 * m * n * k,
    ),
    "attention": Family(
        [(1, 4, 9, 9, 16), (1, 32, 1, 8191, 128), (8, 12, 197, 197, 64), (2, 16, 4096, 4096, 128)],
        _attention_inputs,
        lambda q, k, v: ours.attention(q, k, v, causal=q.shape[2] > 1),
        _sdpa,
        flops=lambda *shape: (2 if shape[2] > 1 else 4) * math.prod(shape),
    ),
    "conv2d": Family(
        [(1, 5, 8), (1, 14, 256), (64, 56, 128), (7, 37, 72)],
        _convolution_inputs,
        functools.partial(ours.conv2d, padding=1),
        functools.partial(F.conv2d, padding=1),
        flops=lambda images, size, channels: 18 * images * (size * channels) ** 2,
    ),
    "softmax": Family(
        _ROWS,
        lambda r, *s: (r(*s),),
        ours.softmax,
        lambda x: x.softmax(-1),
        lambda liger, x: liger.liger_softmax(x),
    ),
    "layer_norm": Family(
        _ROWS,
        lambda r, m, n: (r(m, n), r(n), r(n)),
        ours.layer_norm,
        lambda x, weight, bias: F.layer_norm(x, weight.shape, weight, bias),
        lambda liger, *inputs: liger.liger_layer_norm(*inputs, 1e-5),
    ),
    "residual_rms_norm": Family(
        _ROWS,
        lambda r, m, n: (r(m, n), r(m, n), r(n)),
        lambda x, added, weight: ours.rms_norm(x, weight, residual=added),
        lambda x, added, weight: (F.rms_norm(s := x + added, weight.shape, weight, 1e-6), s),
        lambda liger, *inputs: liger.liger_fused_add_rms_norm(*inputs, 1e-6),
        passes=4,
    ),
    "swiglu": Family(
        _ROWS,
        lambda r, *s: (r(*s), r(*s)),
        ours.gated,
        lambda gate, up: F.silu(gate) * up,
        lambda liger, *inputs: liger.liger_swiglu(*inputs),
        passes=3,
    ),
    "rotary": Family(
        [(2, 5, 8), (32, 1, 128), (128, 4096, 128), (24, 1021, 80)],
        lambda r, heads, n, width: (r(heads, n, width), *r(2, n, width // 2)),
        ours.rotary,
        _rotary,
    ),
    "cross_entropy+backward": Family(
        [(5, 33), (16, 1000), (1024, 128256), (1021, 50257)],
        _loss_inputs,
        ours.cross_entropy,
        F.cross_entropy,
        lambda liger, *inputs: liger.liger_cross_entropy(*inputs),
        passes=3,
        backward=True,
    ),
    "adamw": Family(
        [(3, 33), (200, 768), (16, 2**22)], _adamw_inputs, _our_adamw, _fused_adamw, passes=7
    ),
}
FAMILIES["layer_norm+backward"] = FAMILIES["layer_norm"]._replace(passes=5, backward=True)
FAMILIES["attention+backward"] = FAMILIES["attention"]._replace(
    flops=lambda *shape: 3.5 * FAMILIES["attention"].flops(*shape), backward=True
)


def _function(family: Family, contender: str) -> Any:
    if contender == "inductor":
        # Built-ins share one frame, and past the limit they would quietly run eagerly.
        torch._dynamo.config.recompile_limit = 256
        return torch.compile(family.eager, dynamic=False)
    if contender == "liger":
        liger = importlib.import_module("liger_kernel.transformers.functional")
        return functools.partial(family.liger, liger)
    return family.ours if contender == "phisdk" else family.eager


def _build(name: str, shape: Shape, contender: str, device: str) -> Trial:
    def random(*size: int) -> torch.Tensor:
        values = torch.randn(size, dtype=torch.bfloat16, device=device)
        return values.float() if contender == REFERENCE else values

    family = FAMILIES[name]
    inputs, function = family.inputs(random, *shape), _function(family, contender)
    leaves = [x.requires_grad_() for x in inputs if family.backward and x.is_floating_point()]
    upstream = functools.cache(random)

    def call() -> torch.Tensor:
        result = function(*inputs)
        result = result[0] if isinstance(result, tuple) else result
        if family.backward:
            return torch.autograd.grad(result, leaves, upstream(*result.shape))[0]
        return result

    if family.backward:  # before a peer can replace the generator
        upstream(*family.eager(*inputs).shape)
    facts = {"bytes": family.passes * inputs[0].nbytes}
    trial = Trial(call, {"flops": family.flops(*shape)} if family.flops else facts)
    if contender == "flaggems":
        return trial._replace(context=importlib.import_module("flag_gems").use_gems)
    return trial


def entries(on_gpu: bool) -> Iterator[Entry]:
    def installed(module: str) -> bool:
        return on_gpu and importlib.util.find_spec(module) is not None

    for name, family in FAMILIES.items():
        enters = {
            REFERENCE: True,
            "eager": True,
            "phisdk": family.ours is not None,
            "inductor": on_gpu and name != "adamw",
            "liger": family.liger is not None and installed("liger_kernel"),
            "flaggems": installed("flag_gems"),
        }
        for shape in family.shapes[1:] if on_gpu else family.shapes[:1]:
            case = f"{name} {'x'.join(map(str, shape))}"
            for contender in filter(enters.get, enters):
                build = functools.partial(
                    _build, name, shape, contender, "cuda" if on_gpu else "cpu"
                )
                yield Entry("kernels", case, contender, build)
