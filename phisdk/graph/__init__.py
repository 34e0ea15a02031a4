"""Whole programs: recording, fusion, placement and execution."""

from phisdk.graph.executable import Executable
from phisdk.graph.explanation import Explanation, explain
from phisdk.graph.functions import compile
from phisdk.graph.program import MAX_OPS, Node, Program, Value
from phisdk.graph.recording import record
from phisdk.graph.scope import Scope

__all__ = [
    "MAX_OPS", "Executable", "Explanation", "Node", "Program", "Scope", "Value", "compile",
    "explain", "record",
]  # fmt: skip
