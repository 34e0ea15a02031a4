"""Which matmul kernel runs, and with what tiles."""

import dataclasses
from typing import ClassVar, NamedTuple

import torch

from ..launch import Machine
from ..launch.spec import FLOATS, ceil_div, snug_block

MOST_SPLITS = 16
# Building two descriptors costs the host a few microseconds, which a product this large hides.
_PERSISTENT_FLOPS = 2**33
_VENDOR_FLOPS = 2**32
# A larger accumulator leaves an epilogue too few registers.
_LARGEST_FUSED_TILE = 128 * 128


class Tiling(NamedTuple):
    """`m` is 1 for the matrix-vector kernel."""

    m: int
    n: int
    k: int
    warps: int
    stages: int
    persistent: bool = False


# Each with its expected share of the tensor cores' peak. Hopper's wgmma needs 64 rows.
_HALF = {
    Tiling(128, 256, 64, 8, 3): 1.0,
    Tiling(128, 128, 64, 8, 3): 0.85,
    Tiling(64, 128, 64, 4, 4): 0.7,
    Tiling(64, 64, 64, 4, 4): 0.5,
    Tiling(64, 32, 128, 4, 4): 0.3,
}
_PERSISTENT = {Tiling(128, 256, 64, 8, 4, True): 1.1, Tiling(128, 128, 64, 4, 5, True): 0.95}
_TF32 = {Tiling(128, 128, 32, 8, 3): 1.0, Tiling(64, 64, 32, 4, 3): 0.6}
_FLOAT32 = {
    Tiling(128, 64, 16, 8, 3): 1.0,
    Tiling(64, 64, 16, 4, 3): 0.9,
    Tiling(16, 64, 32, 4, 3): 0.4,
}
# Loads of single elements hold an address each, so large tiles would spill.
_UNALIGNED = {Tiling(128, 64, 32, 8, 2): 1.0, Tiling(64, 32, 32, 4, 2): 0.5}
_PROCESSOR = {Tiling(128, 64, 128, 4, 1): 1.0, Tiling(16, 64, 128, 4, 1): 0.6}
_ALONG_K = (Tiling(1, 4, 1024, 4, 1), Tiling(1, 32, 128, 4, 1))
_ALONG_N = (Tiling(1, 32, 256, 8, 1), Tiling(1, 128, 64, 8, 1))
_ANY_DTYPE = Tiling(1, 32, 32, 4, 1)


def tf32_allowed() -> bool:
    """Follows both `torch.set_float32_matmul_precision` and the newer `fp32_precision`."""
    return torch.backends.cuda.matmul.fp32_precision == "tf32"


def fit_stages(machine: Machine, stages: int, bytes_per_stage: int, fixed_bytes: int = 0) -> int:
    """The deepest pipeline, up to `stages`, that the shared memory holds; 0 if none does."""
    if machine.backend == "hip":
        stages = min(stages, 2)
    return max(0, min(stages, (machine.shared_bytes - fixed_bytes) // bytes_per_stage))


def fitting(machine: Machine, tilings: dict[Tiling, float], itemsize: int) -> dict[Tiling, float]:
    fitted = {}
    for tiling, share in tilings.items():
        stages = fit_stages(machine, tiling.stages, (tiling.m + tiling.n) * tiling.k * itemsize)
        if stages >= 2:
            fitted[tiling._replace(stages=stages)] = share
    return fitted


def dot_tilings(
    machine: Machine, dtype: torch.dtype, tf32: bool, aligned: bool
) -> dict[Tiling, float]:
    if machine.is_processor:
        return _PROCESSOR
    if (dtype == torch.float32 and not tf32) or not machine.is_known_gpu:
        return fitting(machine, _FLOAT32, dtype.itemsize)
    tilings = _UNALIGNED if not aligned else _TF32 if tf32 else _HALF
    return fitting(machine, tilings, dtype.itemsize)


def quickest(machine: Machine, tilings: dict[Tiling, float], batch: int, m: int, n: int) -> Tiling:
    """The tiling whose last wave of programs should end first."""

    def duration(tiling: Tiling) -> float:
        tiles = batch * ceil_div(m, tiling.m) * ceil_div(n, tiling.n)
        return ceil_div(tiles, machine.processors) * tiling.m * tiling.n / tilings[tiling]

    return min(tilings, key=duration)


@dataclasses.dataclass(frozen=True)
class MatmulProblem:
    batch: int
    m: int
    n: int
    k: int
    dtype: torch.dtype
    a_transposed: bool = False  # its rows are adjacent in memory
    b_transposed: bool = True  # as a linear layer's weight is
    aligned: bool = True  # both operands allow 128-bit loads
    tf32: bool = False
    fused: bool = False  # it ends with an epilogue

    ROUNDED: ClassVar = ("batch", "m", "n", "k")

    @property
    def flops(self) -> int:
        return 2 * self.batch * self.m * self.n * self.k

    def _weighted(self, machine: Machine) -> dict[Tiling, float]:
        tilings = dot_tilings(machine, self.dtype, self.tf32, self.aligned)
        if self.fused:
            return {t: share for t, share in tilings.items() if t.m * t.n <= _LARGEST_FUSED_TILE}
        bulk = machine.is_hopper and self.aligned and self.batch == 1 and self.dtype.itemsize == 2
        return tilings | _PERSISTENT if bulk and self.flops >= _PERSISTENT_FLOPS else tilings

    def candidates(self, machine: Machine) -> list[Tiling]:
        if self.dtype not in FLOATS:
            return [_ANY_DTYPE]
        if self.m == 1:
            return list(_ALONG_K if self.b_transposed else _ALONG_N)
        return list(self._weighted(machine))

    def by_rule(self, machine: Machine) -> Tiling:
        vector = self.m == 1 or self.dtype not in FLOATS
        if machine.wants_large_tiles:
            m = 1 if vector else snug_block(self.m, 512)
            return Tiling(m, snug_block(self.n, 512), snug_block(self.k, 512), 4, 1)
        if vector:
            return self.candidates(machine)[0 if self.k > 256 else -1]
        return quickest(machine, self._weighted(machine), self.batch, self.m, self.n)

    def vendor_by_rule(self, machine: Machine) -> bool:
        """cuBLAS leads on large products, and far sooner where we have no tensor cores or wide
        loads. Below that its launch costs the host more than the kernel saves."""
        if self.m == 1 or self.dtype not in (*FLOATS, torch.float64):
            return False
        fast = self.aligned and (self.tf32 or self.dtype.itemsize == 2)
        return self.flops >= (_VENDOR_FLOPS if fast else _VENDOR_FLOPS // 64)

    def splits(self, machine: Machine, tiling: Tiling) -> int:
        """Divide a long k when the tiles alone would leave most multiprocessors idle."""
        tiles = self.batch * ceil_div(self.m, tiling.m) * ceil_div(self.n, tiling.n)
        worthwhile = self.k // (8 * tiling.k)  # a second launch costs about eight steps
        return max(1, min(machine.processors // max(tiles, 1), worthwhile, MOST_SPLITS))
