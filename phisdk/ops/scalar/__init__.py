"""Scalar expressions. Ops write them as `s.exp(x) + 1`, after `from phisdk.ops import scalar as s`."""

from phisdk.ops.scalar.expansions import *  # noqa: F403
from phisdk.ops.scalar.expr import *  # noqa: F403
from phisdk.ops.scalar.formula import *  # noqa: F403
from phisdk.ops.scalar.functions import *  # noqa: F403
