"""The order of the passes."""

from __future__ import annotations

from dataclasses import dataclass

from phisdk.dispatch.config import Mode
from phisdk.graph.copies import drop_copies, update_in_place
from phisdk.graph.folding import fold
from phisdk.graph.fusion import fuse
from phisdk.graph.inlining import inline
from phisdk.graph.layouts import choose_layouts
from phisdk.graph.placement import Fallback, place
from phisdk.graph.program import Node, Program
from phisdk.graph.recognition import recognise
from phisdk.graph.redundancy import drop_common, drop_dead
from phisdk.graph.regions import claim_ops
from phisdk.graph.scope import Recipe


@dataclass(eq=False)
class Optimized:
    recorded: Program
    program: Program
    """Its inputs are the recorded ones, then one for each recipe."""
    recipes: dict[str, Recipe]
    folded: list[Node]
    """What the recipes run."""
    fallbacks: list[Fallback]


def optimize(recorded: Program, mode: Mode) -> Optimized:
    program = drop_common(drop_dead(recorded))
    program = drop_copies(update_in_place(recognise(program, mode)), mode)
    program = drop_dead(inline(claim_ops(program, mode), mode))
    placed, fallbacks = place(program, mode)
    if placed is not program:
        program = drop_dead(inline(placed, mode))
    program = drop_copies(choose_layouts(program, mode), mode)
    program, recipes, folded = fold(program)
    return Optimized(recorded, fuse(program, mode), recipes, folded, fallbacks)
