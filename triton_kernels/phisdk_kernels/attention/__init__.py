"""Flash attention: softmax(q @ k.T * scale + mask) @ v, without storing the scores."""

from .plan import plan_attention, plan_attention_backward
from .rules import AttentionProblem, AttentionTiling, heads_fit

__all__ = [
    "AttentionProblem",
    "AttentionTiling",
    "heads_fit",
    "plan_attention",
    "plan_attention_backward",
]
