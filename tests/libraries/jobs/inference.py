"""A pipeline, disk offload, sentence-transformers and diffusers."""

import torch
from diffusers import DDIMPipeline, DDIMScheduler, UNet2DModel
from sentence_transformers import InputExample, SentenceTransformer
from sentence_transformers.sentence_transformer.losses import CosineSimilarityLoss
from tiny import FOLDER, ON_CPU, bert, llama, report, sentences
from transformers import AutoModelForCausalLM, pipeline

LLAMA, TEXTS = llama(), sentences(8)
PROMPTS = [[5, 6, 7], [8, 9, 10, 11]]


def generated_text():
    generator = pipeline("text-generation", LLAMA)
    return generator.model.device.type, generator(TEXTS[0], max_new_tokens=4, do_sample=False)


def automatic_device_map():
    generator = pipeline("text-generation", LLAMA, device_map="auto")
    return generator.device.type, generator(TEXTS[0], max_new_tokens=4, do_sample=False)


def disk_offload():
    layers = ["model.embed_tokens", "model.layers.0", "model.norm", "model.rotary_emb", "lm_head"]
    device_map = dict.fromkeys(layers, "cpu" if ON_CPU else 0) | {"model.layers.1": "disk"}
    model = AutoModelForCausalLM.from_pretrained(
        LLAMA, device_map=device_map, offload_folder=FOLDER / "offload"
    )
    logits = model(torch.tensor(PROMPTS[:1], device=model.device)).logits
    return logits.device.type, logits.detach().cpu()


def embeddings():
    model = SentenceTransformer(bert())
    before = torch.from_numpy(model.encode(TEXTS))
    pairs = [InputExample(texts=TEXTS[i : i + 2], label=i / 8) for i in range(6)]
    loader = torch.utils.data.DataLoader(pairs, batch_size=2)
    model.fit(
        [(loader, CosineSimilarityLoss(model))], warmup_steps=0, optimizer_params={"lr": 1e-3}
    )
    return model.device.type, (before, torch.from_numpy(model.encode(TEXTS)))


def image():
    torch.manual_seed(0)
    unet = UNet2DModel(
        sample_size=8,
        block_out_channels=(8, 16),
        down_block_types=("DownBlock2D", "AttnDownBlock2D"),
        up_block_types=("AttnUpBlock2D", "UpBlock2D"),
        layers_per_block=1,
        norm_num_groups=4,
    )
    DDIMPipeline(unet, DDIMScheduler()).save_pretrained(FOLDER / "ddim")
    pipe = DDIMPipeline.from_pretrained(FOLDER / "ddim")
    pipe.to(torch.accelerator.current_accelerator() or "cpu")
    made = pipe(generator=torch.Generator().manual_seed(0), num_inference_steps=2, output_type="np")
    return pipe.device.type, torch.from_numpy(made.images)


jobs = [generated_text, automatic_device_map, disk_offload, embeddings, image]
report(**{job.__name__: job() for job in jobs})
