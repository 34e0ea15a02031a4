"""`torch.cuda.FloatTensor` and its kin, by which older programs make and convert tensors."""

from __future__ import annotations

import functools
from typing import Any

import torch

from phisdk.torch.devices import TYPE

_KINDS = "BFloat16 Bool Byte Char Double Float Half Int Long Short"


class _TensorType(type):
    on_cpu: Any
    dtype: torch.dtype

    def __call__(cls, *args: Any, device: Any = None) -> torch.Tensor:
        if len(args) == 1 and isinstance(args[0], cls):
            return args[0][...]
        return cls.on_cpu(*args).cuda(device)

    def __instancecheck__(cls, value: Any) -> bool:
        is_tensor = isinstance(value, torch.Tensor)
        return is_tensor and value.device.type == TYPE and value.dtype is cls.dtype


def install() -> None:
    by_name = {}
    for name in (f"{kind}Tensor" for kind in _KINDS.split()):
        on_cpu = getattr(torch, name)
        fields = {"on_cpu": on_cpu, "dtype": on_cpu.dtype, "__module__": "torch.cuda"}
        by_name[f"torch.cuda.{name}"] = tensor_type = _TensorType(name, (), fields)
        setattr(torch.cuda, name, tensor_type)
    convert = torch.Tensor.type

    @functools.wraps(convert)
    def to_type(self: torch.Tensor, dtype: Any = None, *args: Any, **kwargs: Any) -> Any:
        wanted = by_name.get(dtype, dtype) if isinstance(dtype, str) else dtype
        if isinstance(wanted, _TensorType):
            return self.to(self.device if self.device.type == TYPE else TYPE, wanted.dtype)
        return convert(self, dtype, *args, **kwargs)

    torch.Tensor.type = to_type
