"""`Trainer` picks a device, and saves random states, only among the device types that it lists."""

from __future__ import annotations

import functools
from pathlib import Path
from typing import Any

import torch

from phisdk.torch import module
from phisdk.torch.devices import TYPE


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
