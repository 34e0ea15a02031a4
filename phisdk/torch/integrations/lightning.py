"""Lightning takes an outside accelerator, but then uses it only if everything is spelled out.

Each adapter serves both `Trainer` and Fabric, under either of their distributions' names.
"""

from __future__ import annotations

import functools
import os
from typing import Any

import torch

from phisdk.core.errors import InvalidArgumentError
from phisdk.torch import module
from phisdk.torch.devices import TYPE, index_of


class _Accelerator:
    """Lightning's interface. Its abstract class is mixed in once Lightning has been imported."""

    def setup_device(self, device: torch.device) -> None:
        module.set_device(device)

    def teardown(self) -> None:
        module.empty_cache()

    def get_device_stats(self, device: Any) -> dict[str, int]:
        return module.memory_stats(device)

    @staticmethod
    def parse_devices(devices: Any) -> list[int]:
        """The indices for a count, -1 for all, a list, or a text such as "0, 1"."""
        if isinstance(devices, str) and "," in devices:
            devices = [int(index) for index in devices.split(",") if index.strip()]
        if isinstance(devices, (int, str)):
            devices = range(module.device_count() if int(devices) == -1 else int(devices))
        if not devices:
            raise InvalidArgumentError(f"`devices` must choose at least one {TYPE} device")
        return [index_of(index) for index in devices]

    @staticmethod
    def get_parallel_devices(devices: list[int]) -> list[torch.device]:
        return [torch.device(TYPE, index) for index in devices]

    auto_device_count = staticmethod(module.device_count)
    is_available = staticmethod(module.is_available)

    @staticmethod
    def name() -> str:
        return TYPE


def adapt_trainer_connector(connectors: Any) -> None:
    _adapt(connectors, connectors._AcceleratorConnector, connectors.AcceleratorRegistry)


def adapt_fabric_connector(connectors: Any) -> None:
    _adapt(connectors, connectors._Connector, connectors.ACCELERATOR_REGISTRY)


def _adapt(connectors: Any, connector: Any, registry: Any) -> None:
    accelerator = _accelerator_class(connectors.Accelerator)
    registry.register(TYPE, accelerator, description="a phisdk device", override=True)
    connector._choose_auto_accelerator = staticmethod(accelerator.name)
    connector._choose_gpu_accelerator_backend = staticmethod(accelerator.name)
    _choose_devices(connector, connectors.SingleDeviceStrategy)
    _autocast_on_device(connectors.MixedPrecision)


def _accelerator_class(abstract: type) -> Any:
    class PhiAccelerator(_Accelerator, abstract):
        def __reduce__(self) -> tuple[Any, ...]:
            """`ddp_spawn` pickles it, and pickle cannot name a class that a function made."""
            return _new_accelerator, (abstract,)

    return PhiAccelerator


def _new_accelerator(abstract: type) -> Any:
    return _accelerator_class(abstract)()


def _choose_devices(connector: Any, single_device: Any) -> None:
    open_accelerator = connector._set_parallel_devices_and_init_accelerator
    choose_strategy = connector._choose_strategy

    @functools.wraps(open_accelerator)
    def with_devices(self: Any) -> None:
        if self._accelerator_flag == "cuda" and torch.device("cuda").type == TYPE:
            self._accelerator_flag = TYPE
        if self._accelerator_flag == TYPE and self._devices_flag == "auto":
            # More devices mean a larger batch, so a program gets them only if it asks for ranks.
            if "LOCAL_WORLD_SIZE" in os.environ:
                self._devices_flag = int(os.environ["LOCAL_WORLD_SIZE"])
            elif self._strategy_flag == "auto":
                self._devices_flag = [module.current_device()]
        open_accelerator(self)

    @functools.wraps(choose_strategy)
    def with_strategy(self: Any) -> Any:
        strategy, first = choose_strategy(self), self._parallel_devices[0]
        if type(strategy) is single_device and getattr(first, "type", None) == TYPE:
            return single_device(device=first)
        return strategy

    connector._set_parallel_devices_and_init_accelerator = with_devices
    connector._choose_strategy = with_strategy


def _autocast_on_device(mixed_precision: Any) -> None:
    """Lightning calls every accelerator that it does not list "cuda"."""
    initialize = mixed_precision.__init__

    @functools.wraps(initialize)
    def on_device(self: Any, precision: str, device: str, *args: Any, **kwargs: Any) -> None:
        initialize(self, precision, TYPE if device == "cuda" else device, *args, **kwargs)

    mixed_precision.__init__ = on_device


def adapt_trainer_ddp(ddp: Any) -> None:
    _without_device_ids(ddp.DDPStrategy, "determine_ddp_device_ids")


def adapt_fabric_ddp(ddp: Any) -> None:
    _without_device_ids(ddp.DDPStrategy, "_determine_ddp_device_ids")


def _without_device_ids(strategy: Any, method: str) -> None:
    """With them the strategy opens a CUDA stream. It moves each batch itself in any case."""
    determine = getattr(strategy, method)

    @functools.wraps(determine)
    def device_ids(self: Any) -> list[int] | None:
        return None if self.root_device.type == TYPE else determine(self)

    setattr(strategy, method, device_ids)
