"""Inputs and comparisons for the tests of the Triton kernels."""

import torch

FLOATS = [torch.float32, torch.float16, torch.bfloat16]
TOLERANCES = {
    torch.float64: 1e-12,
    torch.float32: 2e-5,
    torch.float16: 2e-3,
    torch.bfloat16: 1.6e-2,
}
_MARGIN = 64


def fenced(*shape, dtype=torch.float32, device="cpu"):
    """Random values with NaN on both sides, which a stray load would carry into the result."""
    values = torch.randn(shape)
    memory = torch.full((values.numel() + 2 * _MARGIN,), torch.nan, dtype=dtype, device=device)
    return memory[_MARGIN:-_MARGIN].view(shape).copy_(values).detach()


def fence_is_intact(tensor):
    memory = tensor.new_empty(0).set_(tensor.untyped_storage())
    return bool(memory[:_MARGIN].isnan().all() and memory[-_MARGIN:].isnan().all())


def exact(tensor):
    """A float64 copy on the CPU, for the reference."""
    if not isinstance(tensor, torch.Tensor):
        return tensor
    tensor = tensor.detach().cpu()
    return tensor.double() if tensor.is_floating_point() else tensor


def assert_close(actual, expected, slack=1):
    """Within the dtype's rounding of each value, or of the typical value."""
    tolerance = TOLERANCES[actual.dtype] * slack
    finite = expected[expected.isfinite()].double()
    typical = finite.square().mean().sqrt().item() if finite.numel() else 0
    torch.testing.assert_close(
        exact(actual), exact(expected), rtol=tolerance, atol=tolerance * typical, equal_nan=True
    )


def assert_same_function(ours, reference, *inputs, gradients=True, slack=1):
    """Values and gradients match those of `reference` in float64, and no input changes."""

    def leaf(x):
        differentiable = gradients and isinstance(x, torch.Tensor) and x.is_floating_point()
        return x.detach().requires_grad_() if differentiable else x

    def results(function, arguments):
        found = function(*arguments)
        return found if isinstance(found, tuple) else (found,)

    mine = [leaf(x) for x in inputs]
    theirs = [leaf(exact(x).clone() if isinstance(x, torch.Tensor) else x) for x in inputs]
    actual, expected = results(ours, mine), results(reference, theirs)
    for result, truth in zip(actual, expected, strict=True):
        assert_close(result, truth.detach(), slack)
    if gradients:
        upstream = [torch.randn(y.shape).to(y) for y in actual]
        torch.autograd.backward(actual, upstream)
        torch.autograd.backward(expected, [exact(dy) for dy in upstream])
    for x, truth in zip(mine, theirs, strict=True):
        if isinstance(x, torch.Tensor):
            torch.testing.assert_close(exact(x), truth.detach(), rtol=0, atol=0, equal_nan=True)
            if truth.grad is not None:
                assert_close(x.grad, truth.grad, 3 * slack)
