"""Batched, strided matrix products with a fused ending."""

from .plan import plan_matmul
from .rules import MatmulProblem, Tiling, tf32_allowed

__all__ = ["MatmulProblem", "Tiling", "plan_matmul", "tf32_allowed"]
