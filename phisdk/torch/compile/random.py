"""The random streams of compiled programs, each driven by a device's default generator."""

from __future__ import annotations

from functools import cache
from typing import Any

import torch

from phisdk.core.place import CPU
from phisdk.dispatch.config import MODE
from phisdk.ops.random import Generator
from phisdk.torch import generators
from phisdk.torch.devices import TYPE, place_of


class _PlainStream(Generator):
    """For `cpu` and `cuda` tensors. It has no state but that of PyTorch's generator."""

    def __init__(self, device: torch.device) -> None:
        super().__init__()
        self._device = device

    def take(self, count: int) -> tuple[int, int]:
        if MODE.get().tracing:
            return super().take(count)
        if self._device.type == "cpu":
            return generators.stream(torch.default_generator, CPU).take(count)
        with self._lock:
            return _advance(torch.cuda.default_generators[self._device.index], count)


def _advance(generator: Any, count: int) -> tuple[int, int]:
    offset = generator.get_offset()
    # A CUDA generator takes only multiples of 4.
    generator.set_offset(offset + count + -count % 4)
    return Generator(generator.initial_seed()).seed, offset


_plain_stream = cache(_PlainStream)


def stream_of(device: torch.device) -> Generator:
    if device.type == TYPE:
        return generators.stream(None, place_of(device))
    return _plain_stream(device)
