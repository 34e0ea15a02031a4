"""The order of the passes."""

from __future__ import annotations

from collections.abc import Container
from dataclasses import dataclass

from phisdk.dispatch.config import Mode
from phisdk.graph.batch_norm import fold_batch_norms
from phisdk.graph.copies import drop_copies, update_in_place
from phisdk.graph.folding import fold, settled_buffers
from phisdk.graph.fusion import fuse, fuses_whole
from phisdk.graph.inlining import inline
from phisdk.graph.layouts import choose_layouts
from phisdk.graph.onnx.partition import claim_for_onnx
from phisdk.graph.placement import Fallback, is_heavy, place
from phisdk.graph.program import Buffer, Node, Program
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


def optimize(recorded: Program, mode: Mode, foldable: Container[Buffer] = ()) -> Optimized:
    """`foldable` holds the results of the batch norms whose weights allow them to be folded."""
    program = fold_batch_norms(drop_common(drop_dead(recorded)), mode, foldable)
    program = drop_copies(update_in_place(recognise(program, mode)), mode)
    program = claim_for_onnx(program, mode)
    # Other decompositions are placed whole, since the host may have a kernel for them.
    program = drop_dead(inline(claim_ops(program, mode), mode, is_heavy))
    program, fallbacks = place(program, mode)
    settled = settled_buffers(program)

    def decomposes(node: Node) -> bool:
        return not fuses_whole(node) and not any(x.buffer in settled for x in node.made)

    program = drop_dead(inline(program, mode, decomposes))
    program = drop_copies(choose_layouts(program, mode), mode)
    program, recipes, folded = fold(program)
    return Optimized(recorded, fuse(program, mode), recipes, folded, fallbacks)
