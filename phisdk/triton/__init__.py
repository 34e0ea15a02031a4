"""Triton kernels on phisdk's devices. Importing this imports neither Triton nor PyTorch."""

from __future__ import annotations


def activate() -> None:
    """Let `@triton.jit` kernels run on phi tensors, and through a C compiler on CPU tensors.

    Opening a device for PyTorch does this.
    """
    from phisdk.triton.activation import install

    install()
