"""Compile what the rules can choose for each GPU, and read the machine code."""

import functools
import itertools
from typing import NamedTuple

import pytest

pytest.importorskip("triton")

import torch

import phisdk_kernels as kernels
from phisdk_kernels import A100, H100, MI300X, Spec, Window, inspect_plan

F32, F16, BF16 = torch.float32, torch.float16, torch.bfloat16
dense = Spec.dense


class Case(NamedTuple):
    name: str
    plan: object
    streams: bool = True  # its first kernel is aligned, so it must use 128-bit loads
    wgmma: bool = False


def every_setting(name, planner, **expected):
    for settings in planner().choice.problem.candidates(planner().machine):
        yield Case(f"{name} {tuple(settings)}", planner(settings=settings), **expected)


def matmuls(machine, dtype):
    def planner(m, n, k, flip_a=False, flip_b=True, tf32=False):
        a = dense((k, m), dtype).permute(1, 0) if flip_a else dense((m, k), dtype)
        b = dense((n, k), dtype).permute(1, 0) if flip_b else dense((k, n), dtype)
        specs = dense((m, n), dtype), a, b, dense((n,), dtype)
        return functools.partial(kernels.plan_matmul, machine, *specs, activation="gelu", tf32=tf32)

    half = dtype != F32
    yield from every_setting("linear", planner(4096, 4096, 4096), wgmma=half)
    yield from every_setting("transposed", planner(4096, 4096, 4112, True, False), wgmma=half)
    yield from every_setting("odd", planner(4097, 4097, 4097), streams=False, wgmma=half)
    yield from every_setting("vector along k", planner(1, 4096, 4096))
    yield from every_setting("vector along n", planner(1, 4096, 4096, flip_b=False))
    yield Case("split", planner(8, 256, 8192)(), wgmma=half)
    if not half:
        yield from every_setting("tf32", planner(4096, 4096, 4096, tf32=True), wgmma=True)
        yield from every_setting("odd tf32", planner(99, 99, 99, tf32=True), streams=False)
        for other in (torch.float64, torch.int64, torch.int8):
            square = dense((256, 256), other)
            yield Case(str(other), kernels.plan_matmul(machine, *[square] * 3), streams=False)


def attention_inputs(dtype, width, queries=1024, keys=1024, mask=None, ragged=False):
    q, k = dense((2, 8, queries, width), dtype), dense((2, 2, keys, width), dtype)
    offsets = dense((5,), torch.int64) if ragged else None
    return q, q, k, k, mask and dense((2, 1, queries, keys), mask), offsets, offsets


def attentions(machine, dtype):
    for width in (64, 128, 256):
        variants = {
            "causal": (attention_inputs(dtype, width), True),
            "boolean": (attention_inputs(dtype, width, mask=torch.bool), False),
            "additive": (attention_inputs(dtype, width, mask=dtype), False),
            "odd mask": (attention_inputs(dtype, width, keys=1023, mask=dtype), False),
            "ragged": (attention_inputs(dtype, width, ragged=True), False),
            "odd": (attention_inputs(dtype, width - 1), False),
        }
        for name, (specs, causal) in variants.items():
            if not kernels.heads_fit(*specs[1:4]):
                continue
            expected = {"streams": name != "odd", "wgmma": dtype != F32}
            planner = functools.partial(kernels.plan_attention, machine, *specs, causal=causal)
            yield from every_setting(f"{name} {width}", planner, **expected)
            q, _, k, *_ = specs
            plan = kernels.plan_attention_backward(machine, q, k, k, None, q, *specs, causal=causal)
            yield Case(f"{name} {width} backward", plan, **expected)
        plan = kernels.plan_attention(machine, *attention_inputs(dtype, width, 1, mask=torch.bool))
        yield Case(f"decoding {width}", plan, wgmma=dtype != F32)


def convolutions(machine, dtype):
    def nhwc(n, c, h, w):
        return dense((n, h, w, c), dtype).permute(0, 3, 1, 2)

    shapes = {"wide": (128, 1), "narrow": (48, 1), "stem": (3, 1), "depthwise": (128, 128)}
    for name, (channels, groups) in shapes.items():
        y, x = nhwc(8, 128, 28, 28), nhwc(8, channels, 56, 56)
        weight, window = nhwc(128, channels // groups, 3, 3), Window((2, 2), (1, 1), groups=groups)
        planner = functools.partial(kernels.plan_conv2d, machine, window=window)
        wgmma = dtype != F32 and groups == 1
        forward = functools.partial(planner, y, x, weight, dense((128,), dtype), activation="relu")
        yield from every_setting(name, forward, streams=name != "stem", wgmma=wgmma)
        backward = functools.partial(planner, x, y, weight, transposed=True)
        yield from every_setting(f"{name} transposed", backward, wgmma=wgmma)
        plan = kernels.plan_conv2d_weight_gradient(machine, weight, y, x, window=window)
        yield Case(f"{name} weight", plan, streams=groups == 1, wgmma=wgmma)


def rows(machine, dtype):
    """A width for each tile that the rules give, and rows that are not adjacent in memory."""
    stat, target, fault = dense((512,), F32), dense((512,), torch.int64), dense((), torch.int32)
    shapes = [dense((512, 2**power), dtype) for power in range(5, 16)]
    for x in [*shapes, *(dense((width, 512), dtype).permute(1, 0) for width in (32, 256))]:
        w, table = dense(x.shape[1:], dtype), dense((x.shape[1] // 2,), dtype)
        plans = {
            "softmax": kernels.plan_softmax(machine, x, x),
            "softmax backward": kernels.plan_softmax_backward(machine, x, x, x, log=True),
            "norm": kernels.plan_norm(machine, x, x, w, w, x, x, stat, stat, eps=1e-5),
            "norm backward": kernels.plan_norm_backward(machine, x, w, w, x, x, w, stat, stat, x),
            "loss": kernels.plan_cross_entropy(machine, stat, stat, stat, x, target, fault),
            "loss backward": kernels.plan_cross_entropy_backward(
                machine, x, stat, stat, stat, x, target, smoothing=0.1
            ),
            "rotary": kernels.plan_rotary(machine, x, x, table, table),
            "interleaved": kernels.plan_rotary(machine, x, x, table, table, interleaved=True),
        }
        yield from (Case(f"{name} {x.shape} {x.strides}", plan) for name, plan in plans.items())


def elementwise(machine, dtype):
    for x in (dense((512, 4096), dtype), dense((2**20, 4096), dtype)):
        yield Case(f"gated {x.shape}", kernels.plan_gated(machine, x, x, x))
        yield Case(f"gated backward {x.shape}", kernels.plan_gated_backward(machine, *[x] * 5))
    for state, aligned in itertools.product({dtype, F32}, (True, False)):
        plan = kernels.plan_adamw(machine, 9, 2**20, dtype, state, aligned=aligned)
        yield Case(f"adamw {state} {aligned}", plan, streams=aligned)


def faults(case):
    reports = inspect_plan(case.plan)
    found = [f"{r.name} needs {r.shared_bytes} shared bytes" for r in reports if not r.fits]
    if case.plan.machine.is_hopper:
        found += [f"{r.name} spills {r.spilled_bytes} bytes" for r in reports if r.spilled_bytes]
        if case.streams and not reports[0].wide_loads:
            found.append("no 128-bit loads")
        products = [r for r in reports if not r.name.endswith("_splits")]
        found += [f"{r.name} has no wgmma" for r in products if case.wgmma and not r.wgmma]
    return [f"{case.name}: {fault}" for fault in found]


FAMILIES = [matmuls, attentions, convolutions, rows, elementwise]


@pytest.mark.parametrize("family", FAMILIES)
def test_first_case_of_each_family(family):
    assert faults(next(family(H100, BF16))) == []


@pytest.mark.parametrize("machine", [A100, MI300X], ids=["sm_80", "gfx942"])
def test_other_targets(machine):
    assert faults(next(rows(machine, BF16))) == []


@pytest.mark.slow
@pytest.mark.timeout(3600)
@pytest.mark.parametrize("machine", [H100, A100, MI300X], ids=["sm_90", "sm_80", "gfx942"])
@pytest.mark.parametrize("dtype", [BF16, F16, F32], ids=["bf16", "fp16", "fp32"])
@pytest.mark.parametrize("family", FAMILIES)
def test_every_setting(family, dtype, machine):
    assert [fault for case in family(machine, dtype) for fault in faults(case)] == []


def test_a_real_spill_is_reported():
    square = dense((4096, 4096), F32)
    rule = kernels.plan_matmul(A100, square, square, square).choice.settings
    crowded = kernels.plan_matmul(A100, square, square, square, settings=rule._replace(warps=1))
    assert inspect_plan(crowded)[0].spilled_bytes > 0
