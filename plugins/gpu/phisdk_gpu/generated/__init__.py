"""Kernels printed in Triton from the shared lowering."""
