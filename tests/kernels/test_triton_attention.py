import itertools

import pytest

pytest.importorskip("triton")

import torch
from torch.nn import functional as F

from phisdk_kernels import H100, Spec, functional, machine_for, plan_attention
from support.kernel_checks import (
    FLOATS,
    assert_close,
    assert_same_function,
    exact,
    fence_is_intact,
    fenced,
)


def reference(q, k, v, mask=None, causal=False, scale=None):
    with torch.nn.attention.sdpa_kernel(torch.nn.attention.SDPBackend.MATH):
        return F.scaled_dot_product_attention(
            q, k, v, mask, 0, causal, scale=scale, enable_gqa=True
        )


def inputs(device, queries, keys, heads=(2, 2), widths=(16, 16), batch=(1,), dtype=torch.float32):
    shapes = (heads[0], queries, widths[0]), *((heads[1], keys, width) for width in widths)
    return [fenced(*batch, *shape, dtype=dtype, device=device) for shape in shapes]


@pytest.mark.parametrize("dtype", FLOATS)
@pytest.mark.parametrize("causal", [False, True])
def test_grouped_queries_across_tiles(device, dtype, causal):
    q, k, v = inputs(device, 67, 70, heads=(3, 1), dtype=dtype)
    assert_same_function(functional.attention, reference, q, k, v, None, causal, slack=2)


@pytest.mark.parametrize(
    "shape",
    [
        {"queries": 40, "keys": 5, "widths": (7, 70)},
        {"queries": 1, "keys": 1, "batch": (2, 2), "heads": (4, 2)},
        {"queries": 3, "keys": 40, "batch": ()},
        {"queries": 3, "keys": 0},
        {"queries": 0, "keys": 3},
    ],
    ids=str,
)
@pytest.mark.parametrize("causal", [False, True])
def test_awkward_shapes(device, shape, causal):
    q, k, v = inputs(device, **shape)
    assert_same_function(
        functional.attention, reference, q, k, v, None, causal, gradients=k.shape[-2] != 1
    )


def test_wide_unaligned_heads_are_padded(device):
    q, k, v = inputs(device, 5, 9, widths=(131, 20), dtype=torch.float16)
    assert_same_function(functional.attention, reference, q, k, v, slack=2)


@pytest.mark.parametrize("scale", [0.0, -0.3, 2.0])
def test_any_scale(device, scale):
    def scaled(q, k, v, mask, causal, scale):
        return reference(q * scale, k, v, mask, causal, 1.0)

    assert_same_function(functional.attention, scaled, *inputs(device, 5, 9), None, True, scale)


def test_strided_and_broadcast_inputs(device):
    q = fenced(2, 5, 4, 32, device=device).transpose(1, 2)[..., ::2]
    k, v = fenced(2, 1, 2, 16, 9, device=device).mT
    assert_same_function(functional.attention, reference, q, k, v)


@pytest.mark.parametrize("shape", [(2, 1, 1, 37), (5, 37), (2, 4, 5, 37)])
@pytest.mark.parametrize("boolean", [True, False])
def test_masks_with_a_hidden_row(device, shape, boolean):
    q, k, v = inputs(device, 5, 37, heads=(4, 2), batch=(2,))
    mask = fenced(*shape, device=device)
    mask[0] = -torch.inf
    assert_same_function(functional.attention, reference, q, k, v, mask > 0 if boolean else mask)


def test_causal_joins_a_learned_mask(device):
    def joined(q, k, v, mask, causal):
        return reference(q, k, v, mask + torch.full_like(mask, -torch.inf).triu(1))

    mask = fenced(40, 40, device=device)
    assert_same_function(functional.attention, joined, *inputs(device, 40, 40), mask, True)


def test_row_masked_by_the_lowest_float_is_uniform(device):
    mask = torch.zeros(3, 9, device=device)
    mask[1] = mask[2, 4:] = torch.finfo(torch.float32).min
    assert_same_function(functional.attention, reference, *inputs(device, 3, 9), mask)


@pytest.mark.parametrize("masked", [False, True])
def test_decoding_splits_the_keys(gpu_rules, masked):
    q, k, v = inputs(gpu_rules, 1, 800, heads=(4, 2), widths=(24, 24), dtype=torch.float16)
    mask = None
    if masked:
        mask = (torch.arange(800) > torch.tensor([500, 0, 800, 798])[:, None, None]).to(gpu_rules)
    out = fenced(*q.shape, dtype=q.dtype, device=gpu_rules)
    plan = plan_attention(machine_for(gpu_rules), *map(Spec.of, (out, q, k, v, mask)))
    plan.run(out, q, k, v, mask, None, None)
    assert plan.calls[-1].kernel.__name__ == "attention_merge_splits"
    assert_close(out, reference(*map(exact, (q, k, v, mask))))
    assert fence_is_intact(out)


def test_decoding_compiles_nothing_as_the_cache_grows():
    def binaries(keys):
        q, k = (Spec.dense((2, 8, n, 64), torch.float16) for n in (1, keys))
        plan = plan_attention(H100, q, q, k, k, Spec.dense((2, 1, 1, keys), torch.bool))
        return tuple(call.signature() for call in plan.calls)

    assert len(set(map(binaries, range(2, 1100, 7)))) == 2  # whole, then split


@pytest.mark.parametrize("causal", [False, True])
def test_ragged_sequences(device, causal):
    offsets, key_offsets = [0, 3, 3, 40, 42, 43], [0, 5, 7, 44, 44, 80]

    def one_by_one(q, k, v, *_):
        bounds = zip(itertools.pairwise(offsets), itertools.pairwise(key_offsets), strict=True)
        q, k, v = (x.transpose(0, 1) for x in (q, k, v))
        parts = [
            reference(q[:, a:b], k[:, c:d], v[:, c:d], None, causal) for (a, b), (c, d) in bounds
        ]
        return torch.cat(parts, 1).transpose(0, 1)

    q, k, v = (fenced(*s, 16, device=device) for s in [(43, 2), (80, 1), (80, 1)])
    assert_same_function(
        functional.ragged_attention, one_by_one, q, k, v, offsets, key_offsets, causal
    )


def test_bad_offsets_stay_inside_the_tensors(device):
    out, q = fenced(1, 20, 16, device=device), fenced(1, 20, 16, device=device)
    offsets = torch.tensor([-2, 22, 4, 2**40], device=device)
    tensors = out, q, q, q, None, offsets, offsets
    plan_attention(machine_for(device), *map(Spec.of, tensors)).run(*tensors)
    assert fence_is_intact(out)
    assert out.isfinite().all()


def test_bad_arguments_are_named():
    q = torch.ones(3, 2, 4)
    with pytest.raises(ValueError, match="do not match"):
        functional.attention(q, q[:2], q[:2])
    with pytest.raises(ValueError, match="mask has shape"):
        functional.attention(q, q, q, torch.ones(3))
    with pytest.raises(ValueError, match="at most 256"):
        functional.attention(*torch.ones(3, 1, 1, 300))
    with pytest.raises(ValueError, match="rise from 0 to 3"):
        functional.ragged_attention(q, q, q, [0, 4])
