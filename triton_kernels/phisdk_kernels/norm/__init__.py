"""Layer norm and RMS norm over the last axes, at any width."""

from .backward import plan_norm_backward
from .forward import plan_norm

__all__ = ["plan_norm", "plan_norm_backward"]
