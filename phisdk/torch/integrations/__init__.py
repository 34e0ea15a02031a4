"""Libraries that know devices only by name, each adapted once it is imported and a device is open.

No file here imports its library.
"""

from __future__ import annotations

import sys
import warnings
from collections.abc import Callable
from importlib.machinery import ModuleSpec
from typing import Any

from phisdk.torch.integrations import (
    accelerate,
    bitsandbytes,
    kernels,
    lightning,
    opcheck,
    safetensors,
    sentence_transformers,
    transformers,
    triton,
)

_IMPORTING = "_initializing"
_CONNECTOR = "trainer.connectors.accelerator_connector"

ADAPTERS: dict[str, Callable[[Any], None]] = {
    "accelerate.state": accelerate.adapt_state,
    "accelerate.utils.modeling": accelerate.adapt_device_maps,
    "diffusers.quantizers.bitsandbytes.bnb_quantizer": bitsandbytes.adapt_quantizers,
    "kernels": kernels.adapt_package,
    "lightning.fabric.connector": lightning.adapt_fabric_connector,
    "lightning.fabric.strategies.ddp": lightning.adapt_fabric_ddp,
    "lightning.pytorch.strategies.ddp": lightning.adapt_trainer_ddp,
    f"lightning.pytorch.{_CONNECTOR}": lightning.adapt_trainer_connector,
    "lightning_fabric.connector": lightning.adapt_fabric_connector,
    "lightning_fabric.strategies.ddp": lightning.adapt_fabric_ddp,
    "pytorch_lightning.strategies.ddp": lightning.adapt_trainer_ddp,
    f"pytorch_lightning.{_CONNECTOR}": lightning.adapt_trainer_connector,
    "safetensors": safetensors.adapt_package,
    "sentence_transformers.util.environment": sentence_transformers.adapt_environment,
    "torch.testing._internal.optests.generate_tests": opcheck.adapt_checks,
    "transformers.generation.continuous_batching.continuous_api": transformers.adapt_batching,
    "transformers.pipelines.base": transformers.adapt_pipeline,
    "transformers.quantizers.quantizer_bnb_4bit": bitsandbytes.adapt_quantizers,
    "transformers.quantizers.quantizer_bnb_8bit": bitsandbytes.adapt_quantizers,
    "transformers.trainer": transformers.adapt_trainer,
    "transformers.training_args": transformers.adapt_arguments,
    "torch._dynamo.variables.builder": triton.adapt_dynamo,
    "triton": triton.adapt_package,
}
"""By the name of the module that each is given."""


def _adapt(name: str, module: Any) -> None:
    try:
        ADAPTERS[name](module)
    except AttributeError as error:
        warnings.warn(f"phisdk cannot adapt this version of {name}: {error}", stacklevel=1)


class _OnImport:
    def find_spec(self, name: str, path: Any, target: Any = None) -> ModuleSpec | None:
        if name not in ADAPTERS:
            return None
        later = sys.meta_path[sys.meta_path.index(self) + 1 :]
        found = (one.find_spec(name, path, target) for one in later if hasattr(one, "find_spec"))
        spec: Any = next(filter(None, found), None)
        if spec and spec.origin:
            execute = spec.loader.exec_module

            def execute_and_adapt(module: Any) -> None:
                execute(module)
                if module.__name__ == name:  # One loader may serve many modules.
                    _adapt(name, module)

            spec.loader.exec_module = execute_and_adapt
        return spec


class _StillImporting(ModuleSpec):
    """Of a module whose own `import torch` opened the device. Python clears a flag at its end."""

    def __setattr__(self, name: str, value: Any) -> None:
        super().__setattr__(name, value)
        if name == _IMPORTING:
            self.__class__ = ModuleSpec  # type: ignore[assignment]
            if module := sys.modules.get(self.name):
                _adapt(self.name, module)


def install() -> None:
    for name in ADAPTERS:
        module = sys.modules.get(name)
        if module and getattr(module.__spec__, _IMPORTING, False):
            module.__spec__.__class__ = _StillImporting
        elif module:
            _adapt(name, module)
    sys.meta_path.insert(0, _OnImport())
