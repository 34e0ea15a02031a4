"""Without a `device_map`, the bitsandbytes quantizers pick from a list of device types.

transformers and diffusers each have a pair of them.
"""

from __future__ import annotations

import functools
from typing import Any

from phisdk.torch import module
from phisdk.torch.devices import TYPE


def adapt_quantizers(quantizers: Any) -> None:
    for value in vars(quantizers).values():
        defined_here = isinstance(value, type) and value.__module__ == quantizers.__name__
        if defined_here and hasattr(value, "update_device_map"):
            _default_to_device(value)


def _default_to_device(quantizer: Any) -> None:
    update = quantizer.update_device_map

    @functools.wraps(update)
    def update_device_map(self: Any, device_map: Any) -> Any:
        if device_map is None:
            device_map = {"": f"{TYPE}:{module.current_device()}"}
        return update(self, device_map)

    quantizer.update_device_map = update_device_map
