"""Measure launch settings, and torch's vendor route, on this GPU. Nothing else ever searches."""

from .measure import tune
from .trials import usual_problems

__all__ = ["tune", "usual_problems"]
