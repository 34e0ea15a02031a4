"""Flash attention: softmax(q @ k.T * scale + mask) @ v, without storing the scores."""

from .plan import plan_attention, plan_attention_backward
from .rules import WIDEST_HEAD, AttentionProblem, AttentionTiling

__all__ = [
    "WIDEST_HEAD",
    "AttentionProblem",
    "AttentionTiling",
    "plan_attention",
    "plan_attention_backward",
]
