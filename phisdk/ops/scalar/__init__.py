"""Scalar expressions. Ops import this package as `s`, and write `s.exp(x) + 1`."""

from phisdk.ops.scalar.expansions import *  # noqa: F403
from phisdk.ops.scalar.expr import *  # noqa: F403
from phisdk.ops.scalar.formula import *  # noqa: F403
from phisdk.ops.scalar.functions import *  # noqa: F403
