"""What the scheduler and the lowerings know of a device."""

from __future__ import annotations

from dataclasses import dataclass


@dataclass(frozen=True)
class Target:
    """One device, as far as generated code cares. The defaults suit a processor core."""

    toolchain: str = ""
    """Whatever a binary depends on besides its source: compiler, version, options and chip."""
    threads: int = 1
    """How many threads keep the device busy."""
    grain: int = 16384
    """The fewest elements worth a work item: thousands on a processor, 1 on a GPU."""
    vector_bytes: int = 16
    """The width of a vector register."""
    registers: int = 16
    """How many vector registers a thread may fill."""
    private_bytes: int = 128 << 10
    """How much a thread may keep in arrays of its own."""
    argument_bytes: int = 1024
    """The limit on a kernel's arguments."""
    group_size: int = 1
    """The threads of one work item: a power of two. Above 1 they share memory and barriers."""
    shared_bytes: int = 0
    """How much memory the threads of a work item may share."""
    atomic_bytes: int = 0
    """The widest atomic compare-and-swap: 0, 4 or 8."""
    compiles_tiles: bool = False
    """Whether the device's compiler takes tiles, as Triton does, and lays them out itself."""
    interpreted: bool = False
    """Whether time follows the number of statements that run, and not the size of their tiles."""

    @property
    def is_serial(self) -> bool:
        """Whether a program is one thread, which walks its tiles in loops."""
        return self.group_size == 1 and not self.compiles_tiles
