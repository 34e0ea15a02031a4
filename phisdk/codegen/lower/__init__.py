"""From statements on tiles to statements on scalars, for a compiler that knows no tiles."""

from __future__ import annotations

from typing import NamedTuple

from phisdk.codegen.lower.barriers import insert_barriers
from phisdk.codegen.lower.base import flattened
from phisdk.codegen.lower.group import GroupLowering
from phisdk.codegen.lower.programs import LAUNCH_SCALARS, over_programs
from phisdk.codegen.lower.serial import SerialLowering
from phisdk.codegen.lower.statements import Features
from phisdk.codegen.lower.storage import Storage, allocate
from phisdk.codegen.target import Target
from phisdk.ir.statements import Block, Kernel, map_expressions
from phisdk.ir.tiles import Tile


class ScalarKernel(NamedTuple):
    """What one thread runs."""

    kernel: Kernel
    """The kernel on tiles that it came from."""
    scalars: tuple[Tile, ...]
    """The kernel's own scalar arguments, then those that describe the launch."""
    body: Block
    storage: Storage
    needs_one_item: bool
    """Whether it has atomics that the device lacks, so that its programs must take turns."""


def lower_tiles(kernel: Kernel, target: Target, features: Features) -> ScalarKernel:
    lowering: SerialLowering | GroupLowering
    if target.is_serial:
        lowering = SerialLowering(target, features, vectorizes=not kernel.is_tiny)
        body = map_expressions(lowering.lowered(kernel.body), flattened)
        body, storage = allocate(body, target.private_bytes)
    else:
        lowering = GroupLowering(target)
        body, private = lowering.distributed(lowering.lowered(kernel.body))
        body, storage = allocate(body, target.shared_bytes, per_thread=private)
        body = insert_barriers(body, {*storage.shared, *storage.workspace})
    body = over_programs(body, in_batches=target.is_serial or bool(storage.workspace))
    scalars = (*kernel.scalars, *LAUNCH_SCALARS)
    return ScalarKernel(kernel, scalars, body, storage, lowering.lacks_atomics)
