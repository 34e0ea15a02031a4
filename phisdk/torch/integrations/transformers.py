"""transformers picks, measures and checkpoints only the device types that it lists."""

from __future__ import annotations

import functools
import inspect
from pathlib import Path
from typing import Any

import torch

from phisdk.torch import module
from phisdk.torch.devices import TYPE
from phisdk.torch.integrations._rebinding import rebind


def adapt_arguments(training_args: Any) -> None:
    """Use Accelerate's device, to which the model is moved in any case."""
    setup = training_args.TrainingArguments._setup_devices
    choose = setup.func

    @functools.wraps(choose)
    def choose_device(self: Any) -> torch.device:
        device, state = choose(self), self.distributed_state
        if self.use_cpu or state is None or state.device.type != TYPE:
            return device
        self._n_gpu = min(self._n_gpu, 1)  # More would multiply the batch size.
        return state.device

    setup.func = choose_device
    rebind(training_args, "is_torch_bf16_gpu_available", module.is_bf16_supported)


def adapt_trainer(trainer: Any) -> None:
    """Keep the devices' random states beside the others in each checkpoint."""
    save, load = trainer.Trainer._save_rng_state, trainer.Trainer._load_rng_state

    @functools.wraps(save)
    def save_rng_state(self: Any, output_dir: str) -> None:
        save(self, output_dir)
        if self.args.device.type == TYPE:
            torch.save(module.get_rng_state_all(), _states_file(self, output_dir))

    @functools.wraps(load)
    def load_rng_state(self: Any, checkpoint: str | None) -> None:
        load(self, checkpoint)
        if checkpoint is not None and (path := _states_file(self, checkpoint)).is_file():
            module.set_rng_state_all(torch.load(path, weights_only=True)[: module.device_count()])

    trainer.Trainer._save_rng_state = save_rng_state
    trainer.Trainer._load_rng_state = load_rng_state


def _states_file(trainer: Any, checkpoint: str) -> Path:
    return Path(checkpoint, f"{TYPE}_rng_state_{trainer.args.process_index}.pth")


def adapt_pipeline(base: Any) -> None:
    """A pipeline that is given no device, or only a number, would fall through to the CPU."""
    initialize = base.Pipeline.__init__
    parameters = inspect.signature(initialize)

    @functools.wraps(initialize)
    def on_device(self: Any, *args: Any, **kwargs: Any) -> None:
        call = parameters.bind(self, *args, **kwargs)
        model, device = call.arguments["model"], call.arguments.get("device")
        device_map = getattr(model, "hf_device_map", None)
        if device_map is None:
            call.arguments["device"] = _pipeline_device(device, model.device)
        initialize(*call.args, **call.kwargs)
        if device_map and isinstance(first := next(iter(device_map.values())), int):
            self.device = torch.device(TYPE, first)

    base.Pipeline.__init__ = on_device


def _pipeline_device(asked: Any, of_model: torch.device) -> Any:
    if asked is None:
        return of_model if of_model.type == TYPE else torch.device(TYPE, module.current_device())
    return torch.device(TYPE, asked) if isinstance(asked, int) and asked >= 0 else asked


def adapt_batching(api: Any) -> None:
    """Size the KV cache from the device's memory, if it states its capacity."""
    of_host = api.get_device_and_memory_breakdown

    def memory_breakdown() -> tuple[torch.device, int, int, int]:
        if module.get_device_properties().total_memory is None:
            return of_host()
        module.empty_cache()
        free, total = module.mem_get_info()
        device = torch.device(TYPE, module.current_device())
        return device, total, module.memory_reserved(), total - free

    api.get_device_and_memory_breakdown = memory_breakdown
