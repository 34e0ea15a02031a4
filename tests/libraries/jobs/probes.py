"""For each adapter, whether its library does what the adapter is for. Adapters can be left out."""

import os
import sys
from types import SimpleNamespace
from unittest import mock

import torch
from tiny import FOLDER, llama, report

import phisdk.torch
from phisdk.core.device import HostDevice
from phisdk.torch import integrations

if sys.argv[2] == "without":
    integrations.ADAPTERS.clear()
DEVICE = phisdk.torch.device("sim")
phisdk.register_backend(phisdk.Backend("no_capacity", HostDevice, api=1))
NO_CAPACITY = phisdk.torch.device("no_capacity")

import accelerate
import diffusers
import lightning
import pytorch_lightning
import safetensors.torch
import sentence_transformers
import transformers

import kernels

LLAMA = llama()


def accelerate_forms_a_group():
    with mock.patch.dict(os.environ, LOCAL_RANK="0"):
        return accelerate.PartialState._prepare_backend(SimpleNamespace(device=None))[0] == "phi"


def accelerate_maps_a_device_without_a_capacity():
    return NO_CAPACITY.index in accelerate.utils.get_max_memory()


def quantizers_default_to_the_device():
    quantizers = [
        transformers.quantizers.auto.Bnb4BitHfQuantizer,
        transformers.quantizers.auto.Bnb8BitHfQuantizer,
        diffusers.quantizers.auto.BnB4BitDiffusersQuantizer,
        diffusers.quantizers.auto.BnB8BitDiffusersQuantizer,
    ]
    return all(each.update_device_map(None, None) == {"": "phi:0"} for each in quantizers)


def kernels_accepts_the_device():
    model = torch.nn.Linear(2, 2)
    return kernels.kernelize(model, mode=kernels.Mode.INFERENCE, device="phi") is model


def _launchers(**options):
    quiet = {"logger": False, "enable_checkpointing": False}
    trainers = [each.Trainer(**options, **quiet) for each in (lightning, pytorch_lightning)]
    return [*trainers, lightning.Fabric(**options)]


def lightning_chooses_the_device():
    return all(launcher.strategy.root_device == DEVICE for launcher in _launchers())


def lightning_autocasts_on_the_device():
    plugin = lightning.pytorch.plugins.MixedPrecision("bf16-mixed", "cuda")
    with plugin.forward_context():
        return torch.is_autocast_enabled("phi")


def lightning_opens_no_cuda_stream():
    trainer = lightning.pytorch.strategies.DDPStrategy(parallel_devices=[DEVICE])
    fabric = lightning.fabric.strategies.DDPStrategy(parallel_devices=[DEVICE])
    return trainer.determine_ddp_device_ids() is fabric._determine_ddp_device_ids() is None


def safetensors_loads_onto_the_device():
    loaded = safetensors.torch.load_file(f"{LLAMA}/model.safetensors", "phi")
    return loaded["lm_head.weight"].device == DEVICE


def sentence_transformers_chooses_the_device():
    return sentence_transformers.util.get_device_name() == "phi:0"


def opcheck_checks_autograd():
    x = torch.ones(2, device=DEVICE, requires_grad=True)
    check = "test_autograd_registration"
    return torch.library.opcheck(torch.ops.aten.sin.default, (x,), test_utils=check)


def continuous_batching_measures_the_device():
    from transformers.generation.continuous_batching import continuous_api

    return continuous_api.get_device_and_memory_breakdown()[1] == phisdk.get_device("sim").capacity


def a_pipeline_chooses_the_device():
    return transformers.pipeline("text-generation", LLAMA).device == DEVICE


def trainer_chooses_the_device():
    return transformers.TrainingArguments(FOLDER).device == DEVICE


def trainer_accepts_bfloat16():
    return transformers.TrainingArguments(FOLDER, bf16=True).bf16


def trainer_restores_the_random_state():
    arguments = SimpleNamespace(device=DEVICE, process_index=0, world_size=1, parallel_mode=None)
    trainer = SimpleNamespace(args=arguments)
    transformers.Trainer._save_rng_state(trainer, FOLDER)
    drawn = torch.rand(4, device=DEVICE)
    transformers.Trainer._load_rng_state(trainer, FOLDER)
    return torch.equal(torch.rand(4, device=DEVICE), drawn)


def outcome(probe):
    try:
        return "works" if probe() else "goes wrong"
    except Exception as error:
        return f"raises {error!r}"


PROBES = [
    accelerate_forms_a_group,
    accelerate_maps_a_device_without_a_capacity,
    quantizers_default_to_the_device,
    kernels_accepts_the_device,
    lightning_chooses_the_device,
    lightning_autocasts_on_the_device,
    lightning_opens_no_cuda_stream,
    safetensors_loads_onto_the_device,
    sentence_transformers_chooses_the_device,
    opcheck_checks_autograd,
    continuous_batching_measures_the_device,
    a_pipeline_chooses_the_device,
    trainer_chooses_the_device,
    trainer_accepts_bfloat16,
    trainer_restores_the_random_state,
]
report(**{probe.__name__: outcome(probe) for probe in PROBES})
