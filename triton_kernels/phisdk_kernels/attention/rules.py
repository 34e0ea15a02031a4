"""The tiles of the attention kernels, and when the keys are split."""

import dataclasses
from typing import ClassVar, NamedTuple

import torch

from ..launch import Machine, Spec
from ..launch.spec import allows_wide_loads, ceil_div, power_of_two, snug_block
from ..matmul.rules import fit_stages

WIDEST_HEAD = 256
MOST_SPLITS = 32
_LEAST_KEYS_PER_SPLIT = 256
_VENDOR_LENGTH = 1024


class AttentionTiling(NamedTuple):
    """A program holds `m` rows of one side, and walks the other `n` at a time."""

    m: int
    n: int
    warps: int
    stages: int


_T = AttentionTiling
# By padded head width, largest first. Hopper's wgmma needs 64 rows, and gives four warps to each.
_HALF = {
    64: (_T(128, 64, 4, 3), _T(64, 64, 4, 3)),
    128: (_T(128, 64, 8, 3), _T(64, 64, 4, 3)),
    256: (_T(64, 32, 8, 2),),
}
_HALF_BACKWARD = {64: _T(64, 64, 4, 2), 128: _T(64, 32, 4, 2), 256: _T(64, 16, 4, 1)}
# Loads of single elements hold an address each.
_ANY_MASK = {64: _T(64, 32, 4, 3), 128: _T(64, 16, 4, 3), 256: _T(64, 16, 4, 1)}
_UNALIGNED = {64: _T(64, 32, 4, 1), 128: _T(64, 16, 8, 1)}
_FLOAT32 = {64: _T(32, 32, 8, 2), 128: _T(16, 16, 8, 2), 256: _T(16, 16, 8, 2)}
# Few sizes, since each is another binary.
_PROCESSOR_ROWS = (1, 4, 16, 64)


def heads_fit(*operands: Spec) -> bool:
    """The widest 16-bit tiles leave no registers for the addresses of single elements."""
    width = max(spec.shape[-1] for spec in operands)
    narrow = operands[0].dtype.itemsize == 2 and not all(map(allows_wide_loads, operands))
    return width <= (WIDEST_HEAD // 2 if narrow else WIDEST_HEAD)


@dataclasses.dataclass(frozen=True)
class AttentionProblem:
    units: int  # key heads in the whole batch
    group: int  # query heads for each
    queries: int
    keys: int
    width: int
    dtype: torch.dtype
    causal: bool = False
    mask: torch.dtype | None = None
    mask_form: str | None = None  # "shared" by a head's rows, "aligned" for wide loads, or "any"
    ragged: bool = False
    aligned: bool = True  # q, k and v allow 128-bit loads
    tf32: bool = False
    narrowest: int = 64  # heads are padded to this width, which tensor cores want

    ROUNDED: ClassVar = ("units", "queries", "keys")

    @property
    def padded_width(self) -> int:
        return power_of_two(self.width, least=self.narrowest)

    def _tiles(self, tiling: AttentionTiling) -> int:
        return self.units * ceil_div(self.queries * self.group, tiling.m)

    def _fitted(self, machine: Machine, tiling: AttentionTiling, held: int) -> AttentionTiling:
        """`held` tiles of m rows stay in shared memory beside the pipeline's."""
        row = self.padded_width * self.dtype.itemsize
        mask = tiling.m * tiling.n * self.mask.itemsize if self.mask else 0
        stages = fit_stages(
            machine, tiling.stages, 2 * tiling.n * row + mask, held * tiling.m * row
        )
        return tiling._replace(stages=max(stages, 1))

    def _narrow(self) -> AttentionTiling | None:
        if self.dtype == torch.float32:
            return _FLOAT32[self.padded_width if self.aligned else WIDEST_HEAD]
        if not self.aligned:
            return _UNALIGNED[self.padded_width]
        return _ANY_MASK[self.padded_width] if self.mask_form == "any" else None

    def _plain(self) -> AttentionTiling:
        """For a GPU that may have neither tensor cores nor much shared memory."""
        return _FLOAT32[max(self.padded_width, 64)]._replace(warps=4, stages=1)

    def candidates(self, machine: Machine) -> list[AttentionTiling]:
        narrow = self._narrow()
        tilings = [narrow] if narrow else _HALF[self.padded_width][-1 if self.mask else 0 :]
        return [self._fitted(machine, tiling, held=1) for tiling in tilings]

    def by_rule(self, machine: Machine) -> AttentionTiling:
        if machine.wants_large_tiles:
            return _T(snug_block(self.queries * self.group, 512), snug_block(self.keys, 512), 4, 1)
        if machine.is_processor:
            rows = self.queries * self.group
            return _T(next(m for m in _PROCESSOR_ROWS if m >= min(rows, 64)), 64, 4, 1)
        if not machine.is_known_gpu:
            return self._plain()
        largest, *_ = tilings = self.candidates(machine)
        full = self.queries * self.group >= largest.m and self._tiles(largest) >= machine.processors
        return largest if full else tilings[-1]

    def backward_tiling(self, machine: Machine) -> AttentionTiling:
        if machine.wants_large_tiles:
            block = snug_block(max(self.queries * self.group, self.keys), 512)
            return _T(block, block, 4, 1)
        if machine.is_processor:
            return _T(64, 64, 4, 1)
        if not machine.is_known_gpu:
            return self._plain()
        tiling = self._narrow() or _HALF_BACKWARD[self.padded_width]
        wide_and_added = self.mask != torch.bool and self.padded_width > 64
        if self.mask and (wide_and_added or self.dtype == torch.float32):
            tiling = tiling._replace(n=16)  # a tile of the mask takes the registers left
        if self.mask_form == "any" and not machine.is_hopper:
            tiling = tiling._replace(n=16)  # without wgmma, operands take them
        return self._fitted(machine, tiling, held=2)

    def gradient_part(self, machine: Machine) -> int:
        """The columns of a gradient that one program sums."""
        if self.padded_width < WIDEST_HEAD or machine.wants_large_tiles or machine.is_processor:
            return self.padded_width
        return 128 if self.aligned else 32

    def vendor_by_rule(self, machine: Machine) -> bool:
        """Published figures put cuDNN ahead of Triton on long sequences on Hopper, and our float32
        tiles do without tensor cores."""
        length = min(self.queries, self.keys)
        if self.ragged or not self.aligned:
            return False
        if self.dtype == torch.float32:
            return length >= _VENDOR_LENGTH // 4
        return machine.is_hopper and length >= _VENDOR_LENGTH and not self.mask

    def splits(self, machine: Machine, tiling: AttentionTiling) -> int:
        """Divide the keys when a few queries would leave most multiprocessors idle."""
        if self.ragged or self.causal or machine.wants_large_tiles:
            return 1
        idle = 2 * machine.processors // max(self._tiles(tiling), 1)
        return max(1, min(idle, self.keys // _LEAST_KEYS_PER_SPLIT, MOST_SPLITS))
