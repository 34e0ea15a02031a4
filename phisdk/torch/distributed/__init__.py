"""The `phi` backend of torch.distributed."""

from __future__ import annotations

import torch.distributed as dist

from phisdk.torch.devices import TYPE
from phisdk.torch.distributed.group import PhiGroup


def install() -> None:
    dist.Backend.register_backend(TYPE, PhiGroup, devices=[TYPE, "cpu"])
