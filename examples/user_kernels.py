"""Triton kernels as a user would write them for a GPU. Nothing here knows of phisdk.

Run this file to check them against PyTorch on a device: `python examples/user_kernels.py cc`.
"""

import sys

import torch
import triton
import triton.language as tl


@triton.jit
def softmax_kernel(out, x, row_stride, width, BLOCK: tl.constexpr):
    row = tl.program_id(0)
    columns = tl.arange(0, BLOCK)
    inside = columns < width
    values = tl.load(x + row * row_stride + columns, mask=inside, other=-float("inf"))
    weights = tl.exp(values - tl.max(values, axis=0))
    tl.store(out + row * width + columns, weights / tl.sum(weights, axis=0), mask=inside)


def softmax(x):
    out, (rows, width) = torch.empty_like(x), x.shape
    softmax_kernel[(rows,)](out, x, x.stride(0), width, BLOCK=triton.next_power_of_2(width))
    return out


@triton.jit
def rms_norm_kernel(out, x, weight, row_stride, width, eps, BLOCK: tl.constexpr):
    row = tl.program_id(0)
    columns = tl.arange(0, BLOCK)
    inside = columns < width
    values = tl.load(x + row * row_stride + columns, mask=inside, other=0.0).to(tl.float32)
    scale = tl.rsqrt(tl.sum(values * values, axis=0) / width + eps)
    gain = tl.load(weight + columns, mask=inside, other=0.0)
    tl.store(out + row * width + columns, values * scale * gain, mask=inside)


def rms_norm(x, weight, eps=1e-6):
    out, (rows, width) = torch.empty_like(x), x.shape
    block = triton.next_power_of_2(width)
    rms_norm_kernel[(rows,)](out, x, weight, x.stride(0), width, eps, BLOCK=block)
    return out


@triton.jit
def matmul_kernel(
    out, a, b, m, n, k, a_row, a_step, b_step, b_column,
    BLOCK_M: tl.constexpr, BLOCK_N: tl.constexpr, BLOCK_K: tl.constexpr, GROUP: tl.constexpr,
):  # fmt: skip
    # Programs go down a group of tile rows before they move across, which suits a GPU's cache.
    per_group = GROUP * tl.cdiv(n, BLOCK_N)
    top = tl.program_id(0) // per_group * GROUP
    height = tl.minimum(tl.cdiv(m, BLOCK_M) - top, GROUP)
    within = tl.program_id(0) % per_group
    rows = (top + within % height) * BLOCK_M + tl.arange(0, BLOCK_M)
    columns = within // height * BLOCK_N + tl.arange(0, BLOCK_N)
    steps = tl.arange(0, BLOCK_K)

    # An edge tile wraps around, so that only the depth needs a mask.
    left = a + (rows % m)[:, None] * a_row + steps[None, :] * a_step
    right = b + steps[:, None] * b_step + (columns % n)[None, :] * b_column
    total = tl.zeros((BLOCK_M, BLOCK_N), tl.float32)
    for done in range(0, k, BLOCK_K):
        a_tile = tl.load(left, mask=steps[None, :] < k - done, other=0.0)
        b_tile = tl.load(right, mask=steps[:, None] < k - done, other=0.0)
        total = tl.dot(a_tile, b_tile, total)
        left += BLOCK_K * a_step
        right += BLOCK_K * b_step
    inside = (rows < m)[:, None] & (columns < n)[None, :]
    tl.store(out + rows[:, None] * n + columns[None, :], total, mask=inside)


def matmul(a, b, block_m=128, block_n=128, block_k=64):
    (m, k), n = a.shape, b.shape[1]
    out = a.new_empty(m, n)
    grid = (triton.cdiv(m, block_m) * triton.cdiv(n, block_n),)
    matmul_kernel[grid](out, a, b, m, n, k, *a.stride(), *b.stride(), block_m, block_n, block_k, 8)
    return out


@triton.jit
def attention_kernel(
    out, q, k, v, length, scale,
    CAUSAL: tl.constexpr, WIDTH: tl.constexpr, BLOCK_M: tl.constexpr, BLOCK_N: tl.constexpr,
):  # fmt: skip
    head = tl.program_id(1) * length * WIDTH
    rows = tl.program_id(0) * BLOCK_M + tl.arange(0, BLOCK_M)
    features = tl.arange(0, WIDTH)
    cells = head + rows[:, None] * WIDTH + features[None, :]
    query = tl.load(q + cells, mask=rows[:, None] < length, other=0.0)

    row_max = tl.full((BLOCK_M,), -float("inf"), tl.float32)
    row_sum = tl.zeros((BLOCK_M,), tl.float32)
    total = tl.zeros((BLOCK_M, WIDTH), tl.float32)
    end = tl.minimum(length, (tl.program_id(0) + 1) * BLOCK_M) if CAUSAL else length
    for start in range(0, end, BLOCK_N):
        keys = start + tl.arange(0, BLOCK_N)
        exists = keys < length
        key = tl.load(k + head + keys[None, :] * WIDTH + features[:, None], exists[None, :], 0.0)
        seen = exists[None, :] & (keys[None, :] <= rows[:, None]) if CAUSAL else exists[None, :]
        scores = tl.where(seen, tl.dot(query, key) * scale, -float("inf"))
        new_max = tl.maximum(row_max, tl.max(scores, 1))
        weights = tl.exp2(scores - new_max[:, None])
        decay = tl.exp2(row_max - new_max)
        value = tl.load(v + head + keys[:, None] * WIDTH + features[None, :], exists[:, None], 0.0)
        total = tl.dot(weights.to(value.dtype), value, total * decay[:, None])
        row_sum = row_sum * decay + tl.sum(weights, 1)
        row_max = new_max
    tl.store(out + cells, total / row_sum[:, None], mask=rows[:, None] < length)


def attention(q, k, v, causal=False, block_m=128, block_n=64):
    """On contiguous tensors of (batch, heads, length, width)."""
    out, (batch, heads, length, width) = torch.empty_like(q), q.shape
    scale = 1.4426950408889634 / width**0.5  # For exp2.
    grid = (triton.cdiv(length, block_m), batch * heads)
    attention_kernel[grid](out, q, k, v, length, scale, causal, width, block_m, block_n)
    return out


if __name__ == "__main__":
    import phisdk.torch

    device, F = phisdk.torch.device(sys.argv[1] if sys.argv[1:] else "cc"), torch.nn.functional
    for ours, theirs, shapes in [
        (softmax, lambda x: x.softmax(1), [(37, 781)]),
        (rms_norm, lambda x, w: F.rms_norm(x, w.shape, w, 1e-6), [(37, 781), (781,)]),
        (matmul, torch.matmul, [(150, 70), (70, 133)]),
        (attention, F.scaled_dot_product_attention, [(1, 2, 150, 32)] * 3),
    ]:
        inputs = [torch.randn(shape) for shape in shapes]
        result = ours(*(x.to(device) for x in inputs)).cpu()
        torch.testing.assert_close(result, theirs(*inputs), atol=1e-4, rtol=1e-4)
        print(f"{ours.__name__} matches PyTorch")
