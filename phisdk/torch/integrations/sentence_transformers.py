"""sentence-transformers picks its default device from a list of device types."""

from __future__ import annotations

import os
from typing import Any

from phisdk.torch import module
from phisdk.torch.devices import TYPE
from phisdk.torch.integrations._rebinding import rebind


def adapt_environment(environment: Any) -> None:
    rebind(environment, "get_device_name", _device_name)


def _device_name() -> str:
    if "LOCAL_RANK" in os.environ:
        return f"{TYPE}:{int(os.environ['LOCAL_RANK']) % module.device_count()}"
    return f"{TYPE}:{module.current_device()}"
