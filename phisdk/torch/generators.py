"""Random streams: each device's own, and those behind a `torch.Generator`."""

from __future__ import annotations

import struct
import zlib
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch

from phisdk.core.errors import InvalidArgumentError
from phisdk.core.locks import fork_safe_lock
from phisdk.core.place import Place
from phisdk.core.weak import WeakValues
from phisdk.ops.random import Generator
from phisdk.torch import _private, builtin_types
from phisdk.torch.devices import TYPE, device_of, place_of

_STATE = struct.Struct("<qq")
_MAX_SEED = 2**63 - 1


class PhiGenerator(torch.Generator):
    """What `torch.Generator(device)` gives for a phi device. To PyTorch's C++ it is a CPU one."""

    def __new__(cls, device: Any) -> PhiGenerator:
        return super().__new__(cls)

    def __init__(self, device: Any) -> None:
        self._device = device_of(place_of(device))
        self.stream = Generator(super().initial_seed())
        _PHI_GENERATORS.setdefault(_private.identity(self), self)

    @property
    def device(self) -> torch.device:
        return self._device

    def manual_seed(self, seed: int) -> PhiGenerator:
        super().manual_seed(seed)
        self.stream.manual_seed(seed)
        return self

    def seed(self) -> int:
        return self.manual_seed(super().seed()).initial_seed()

    def initial_seed(self) -> int:
        return self.stream.seed % 2**64

    def get_offset(self) -> int:
        return self.stream.offset

    def set_offset(self, offset: int) -> PhiGenerator:
        self.stream.manual_seed(self.stream.seed, offset)
        return self

    def get_state(self) -> torch.Tensor:
        state = _STATE.pack(*self.stream.take(0))
        return torch.tensor(list(state), dtype=torch.uint8, device="cpu")

    def set_state(self, state: torch.Tensor) -> PhiGenerator:
        if state.dtype != torch.uint8 or state.shape != (_STATE.size,):
            raise InvalidArgumentError(
                f"the random state of a {TYPE} device is {_STATE.size} bytes, not a {state.dtype} "
                f"tensor of shape {list(state.shape)}"
            )
        self.stream.manual_seed(*_STATE.unpack(bytes(state.tolist())))
        return self

    def clone_state(self) -> PhiGenerator:
        return PhiGenerator(self.device).set_state(self.get_state())

    def __reduce__(self) -> tuple[Any, ...]:
        return PhiGenerator, (self.device,), self.get_state()

    def __setstate__(self, state: Any) -> None:
        self.set_state(state)


def _is_ours(device: Any = None, *rest: Any, **options: Any) -> bool:
    return device is not None and torch.device(device).type == TYPE


def install() -> None:
    builtin_types.specialize(torch.Generator, PhiGenerator, _is_ours)
    _private.break_graphs_at(PhiGenerator)


_PHI_GENERATORS: WeakValues[PhiGenerator] = WeakValues()
DEFAULTS: dict[Place, PhiGenerator] = {}
_BORROWING = fork_safe_lock()


def add_default(place: Place) -> None:
    """A new device starts from the seed last given to `torch.manual_seed`."""
    DEFAULTS[place] = PhiGenerator(device_of(place)).manual_seed(torch.initial_seed())


def stream(generator: Any, place: Place) -> Generator:
    """The stream for one call. A CPU generator gives up one number to seed it."""
    if generator is None:
        return DEFAULTS[place].stream
    if ours := _PHI_GENERATORS.get(_private.identity(generator)):
        return ours.stream
    return Generator(int(torch.randint(_MAX_SEED, (), generator=generator, device="cpu")))


def for_cpu_kernel(generator: Any, place: Place) -> torch.Generator:
    """A CPU generator seeded from the next position in the call's stream."""
    position = stream(generator, place).take(1)
    # The CPU's generator keeps only 32 bits of a seed, so mix both numbers into all of them.
    return torch.Generator().manual_seed(zlib.crc32(_STATE.pack(*position)))


@contextmanager
def lending_to_cpu(place: Place) -> Iterator[None]:
    """For a CPU kernel that takes no generator: draw from the device's stream, not the CPU's."""
    with _BORROWING:
        state = torch.get_rng_state()
        torch.set_rng_state(for_cpu_kernel(None, place).get_state())
        try:
            yield
        finally:
            torch.set_rng_state(state)
