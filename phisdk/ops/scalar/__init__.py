"""Scalar expressions. Ops import this package as `s`, and write `s.exp(x) + 1`."""

from phisdk.ir.expansions import *  # noqa: F403
from phisdk.ir.expr import *  # noqa: F403
from phisdk.ir.functions import *  # noqa: F403
from phisdk.ops.scalar.formula import *  # noqa: F403
