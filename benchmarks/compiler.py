"""Compiled kernels beside PyTorch's CPU kernels, in wall time on every core.

    python benchmarks/compiler.py [--place cc] [WORD ...]

`triton` rows run the kernels of examples/user_kernels.py, and `op` rows run PyTorch's own call on
the device. Each result is checked first. Run it on an idle machine.
"""

import argparse
import sys
import time
from functools import partial
from pathlib import Path

import torch
import torch.nn.functional as F
from suite.measure import check

import phisdk
import phisdk.torch

sys.path.append(str(Path(__file__).parents[1] / "examples"))
import user_kernels

ROUNDS, ROUND_SECONDS = 5, 0.05
SETTLING_SECONDS = 0.03
"""Idle threads spin for a while, and would take a core from the other contender."""


def channels_last(*shape):
    return torch.randn(shape).contiguous(memory_format=torch.channels_last)


def triton_cases():
    def rms_norm(x, weight):
        return F.rms_norm(x, weight.shape, weight, 1e-6)

    for shape in [(64, 1000), (1823, 781), (4099, 3000), (300, 50257)]:
        yield "softmax", user_kernels.softmax, partial(torch.softmax, dim=1), [shape]
        yield "rms_norm", user_kernels.rms_norm, rms_norm, [shape, shape[1:]]
    for m, k, n in [(250, 500, 380), (1000, 1000, 1000), (1500, 2100, 1900)]:
        yield "matmul", user_kernels.matmul, torch.matmul, [(m, k), (k, n)]
    for shape in [(2, 12, 250, 64), (1, 8, 1000, 64), (1, 4, 2000, 128)]:
        yield "attention", user_kernels.attention, F.scaled_dot_product_attention, [shape] * 3
        causal = partial(F.scaled_dot_product_attention, is_causal=True)
        yield "causal attention", partial(user_kernels.attention, causal=True), causal, [shape] * 3


def op_cases():
    large, image = (3001, 2001), partial(channels_last, 4, 64, 57, 57)
    convolve = partial(F.conv2d, padding=1)
    yield from [
        ("add", torch.add, [(4, 4), (4, 4)]),
        ("add", torch.add, [large, large]),
        ("gelu", F.gelu, [large]),
        ("transpose", lambda x: x.T.contiguous(), [large]),
        ("cat", lambda *xs: torch.cat(xs, 1), [large, large]),
        ("pad", lambda x: F.pad(x, (1, 2, 3, 4)), [large]),
        ("sum of rows", lambda x: x.sum(1), [large]),
        ("sum of columns", lambda x: x.sum(0), [large]),
        ("softmax", lambda x: x.softmax(1), [large]),
        ("layer_norm", lambda x: F.layer_norm(x, x.shape[1:]), [large]),
        ("cumsum", lambda x: x.cumsum(0), [(3_000_001,)]),
        ("sort", lambda x: x.sort()[0], [(1_000_003,)]),
        ("topk", lambda x: x.topk(50)[0], [(8, 50257)]),
        ("matmul", torch.matmul, [(1000, 1000), (1000, 1000)]),
        ("linear", F.linear, [(2047, 384), (1536, 384)]),
        ("linear", F.linear, [(15, 384), (1536, 384)]),
        ("linear", F.linear, [(1, 576), (49152, 576)]),
        ("attention", F.scaled_dot_product_attention, [(1, 8, 1000, 64)] * 3),
        ("attention", F.scaled_dot_product_attention, [(16, 12, 127, 32)] * 3),
        ("attention", F.scaled_dot_product_attention, [(1, 9, 1, 64), *[(1, 9, 700, 64)] * 2]),
        ("conv2d", convolve, [image, partial(channels_last, 64, 64, 3, 3)]),
        ("conv2d", convolve, [(4, 256, 14, 14), (256, 256, 3, 3)]),
        ("conv2d", partial(F.conv2d, stride=2, padding=3), [(1, 3, 224, 224), (64, 3, 7, 7)]),
        ("depthwise conv2d", partial(convolve, groups=64), [image, (64, 1, 3, 3)]),
    ]


def race(calls):
    """The best seconds of each warm call. They take turns, so that all meet the same noise."""
    best = [float("inf")] * len(calls)
    for _ in range(ROUNDS):
        for at, call in enumerate(calls):
            time.sleep(SETTLING_SECONDS)
            end = time.perf_counter() + ROUND_SECONDS
            while (start := time.perf_counter()) < end:
                call()
                best[at] = min(best[at], time.perf_counter() - start)
    return best


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("words", nargs="*", help="only the rows that have all of these")
    parser.add_argument("--place", default="cc")
    args = parser.parse_args()
    device = phisdk.torch.device(args.place)
    cases = [("triton", *case) for case in triton_cases()]
    cases += [("op", name, function, function, inputs) for name, function, inputs in op_cases()]
    print(f"| Case | Shapes | {args.place}, ms | PyTorch, ms | Ratio |\n|---|---|---|---|---|")
    for kind, name, ours, theirs, inputs in cases:
        if not all(word in f"{kind} {name}".split() for word in args.words):
            continue
        torch.manual_seed(0)
        plain = [x() if callable(x) else torch.randn(x) for x in inputs]
        moved = [x.to(device) for x in plain]
        check(ours(*moved), theirs(*plain))

        def on_device(ours=ours, moved=moved):
            ours(*moved)
            phisdk.synchronize(args.place)

        mine, peer = race([on_device, partial(theirs, *plain)])
        shapes = ", ".join(dict.fromkeys("x".join(map(str, x.shape)) for x in plain))
        times = f"{1e3 * mine:.3g} | {1e3 * peer:.3g} | {mine / peer:.2f}"
        print(f"| {kind} {name} | {shapes} | {times} |")


if __name__ == "__main__":
    with torch.no_grad(), phisdk.config(fallback="error"):
        main()
