"""safetensors refuses a device type that it does not list, so the CPU reads for a phi device."""

from __future__ import annotations

from typing import Any

import torch

from phisdk.torch.devices import TYPE, index_of
from phisdk.torch.integrations._rebinding import rebind


def adapt_package(package: Any) -> None:
    open_file = package.safe_open

    def safe_open(filename: Any, framework: str, device: Any = "cpu", **options: Any) -> Any:
        if framework not in ("pt", "torch", "pytorch") or not _is_ours(device):
            return open_file(filename, framework, device, **options)
        target = torch.device(TYPE, index_of(device))
        return _File(open_file(filename, framework, "cpu", **options), target)

    safe_open.__doc__ = open_file.__doc__
    rebind(package, "safe_open", safe_open)


def _is_ours(device: Any) -> bool:
    try:
        return bool(torch.device(device).type == TYPE)
    except (RuntimeError, TypeError):
        return False  # safetensors has its own words for what is not a device.


class _OnDevice:
    """Stands for an object of safetensors that gives CPU tensors."""

    def __init__(self, on_cpu: Any, device: torch.device) -> None:
        self._on_cpu, self._device = on_cpu, device

    def __getattr__(self, name: str) -> Any:
        return getattr(self._on_cpu, name)


class _Slice(_OnDevice):
    def __getitem__(self, index: Any) -> torch.Tensor:
        return self._on_cpu[index].to(self._device)


class _File(_OnDevice):
    def __enter__(self) -> _File:
        self._on_cpu.__enter__()
        return self

    def __exit__(self, *error: object) -> None:
        self._on_cpu.__exit__(*error)

    def get_tensor(self, name: str) -> torch.Tensor:
        return self._on_cpu.get_tensor(name).to(self._device)

    def get_tensors(self) -> dict[str, torch.Tensor]:
        """One at a time, so that the host never holds the whole file."""
        return {name: self.get_tensor(name) for name in self._on_cpu.offset_keys()}

    def get_slice(self, name: str) -> _Slice:
        return _Slice(self._on_cpu.get_slice(name), self._device)
