"""A model with its input, and what its output means."""

from __future__ import annotations

import inspect
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
import transformers

from phisdk.cli.models.inputs import DEFAULT_TEXT, read_audio, read_image
from phisdk.core.errors import InvalidArgumentError, PhiError

_ARGUMENTS = {
    "text": {"input_ids"},
    "image": {"pixel_values"},
    "audio": {"input_features", "input_values"},
}


@dataclass
class Output:
    values: Any
    """Logits or hidden states, on the CPU."""
    tokens: list[int] | None = None


class Task:
    def __init__(self, name: str, given: dict[str, Any], new_tokens: int) -> None:
        """`given` holds the text, and the paths of an image and of audio; None for defaults."""
        self.name, self.new_tokens = name, new_tokens
        config = self._load(transformers.AutoConfig)
        architecture = next(iter(config.architectures or ()), "")
        kind = getattr(transformers, architecture, transformers.AutoModel)
        self.model = self._load(kind, dtype=torch.float32).eval()
        self.generates = self.model.can_generate()
        self.fills_mask = architecture.endswith("ForMaskedLM")

        accepted = set(inspect.signature(self.model.forward).parameters)
        if self.generates:
            accepted = {self.model.main_input_name}
        kinds = [kind for kind, names in _ARGUMENTS.items() if names & accepted]
        refused = [kind for kind, value in given.items() if value is not None and kind not in kinds]
        if refused or not kinds:
            takes = " and ".join(kinds) or self.model.main_input_name
            raise InvalidArgumentError(f"{name} takes {takes}, not {' or '.join(refused or given)}")
        if self.generates or "text" in kinds:
            self.tokenizer = self._load(transformers.AutoTokenizer)
        self.inputs: dict[str, Any] = {}
        self._sizes: list[str] = []
        """Each input in words, such as "0.01 s of audio"."""
        with self._blaming_the_input():
            for kind in kinds:
                self.inputs |= getattr(self, f"_{kind}")(given[kind])

    @contextmanager
    def _blaming_the_input(self) -> Iterator[None]:
        """For code that runs without the device: each model has limits that it does not state."""
        try:
            with warnings.catch_warnings(action="ignore"):
                yield
        except PhiError:
            raise
        except Exception as error:
            given = " and ".join(self._sizes) or "this input"
            raise InvalidArgumentError(
                f"{self.name} cannot take {given}: {_first_line(error)}"
            ) from error

    def _load(self, kind: Any, **options: Any) -> Any:
        try:
            return kind.from_pretrained(self.name, trust_remote_code=False, **options)
        except Exception as error:
            reason = _first_line(error)
            if "trust_remote_code" in str(error):
                reason = "it needs code of its own, which phisdk never runs"
            raise InvalidArgumentError(f"cannot load the model {self.name!r}: {reason}") from error

    def _text(self, text: str | None) -> dict[str, Any]:
        tokenizer = self.tokenizer
        if text is None:
            text = f"{DEFAULT_TEXT} it {tokenizer.mask_token}." if self.fills_mask else DEFAULT_TEXT
        if not (text := text.strip()):
            raise InvalidArgumentError("the text is empty")
        if self.generates and tokenizer.chat_template:
            chat = [{"role": "user", "content": text}]
            inputs = tokenizer.apply_chat_template(
                chat, add_generation_prompt=True, return_dict=True, return_tensors="pt"
            )
        else:
            inputs = tokenizer(text, return_tensors="pt")
        length = inputs["input_ids"].shape[1]
        self._sizes.append(f"{length} tokens")
        room = min(self._positions() or tokenizer.model_max_length, tokenizer.model_max_length)
        continues = self.generates and not self.model.config.is_encoder_decoder
        if length + self.new_tokens * continues > room:
            more = f", --tokens adds {self.new_tokens}" * continues
            raise InvalidArgumentError(
                f"the text has {length} tokens{more}, and {self.name} takes {room}"
            )
        return dict(inputs)

    def _positions(self) -> int | None:
        """RoBERTa and its relatives number their positions from after the padding token's."""
        count = getattr(self.model.config, "max_position_embeddings", None)
        embeddings = getattr(self.model.base_model, "embeddings", None)
        padding = getattr(getattr(embeddings, "position_embeddings", None), "padding_idx", None)
        return count if count is None or padding is None else count - padding - 1

    def _image(self, path: Path | None) -> dict[str, Any]:
        image = read_image(path)
        self._sizes.append(f"an image of {image.width} by {image.height} pixels")
        return dict(self._load(transformers.AutoProcessor)(images=image, return_tensors="pt"))

    def _audio(self, path: Path | None) -> dict[str, Any]:
        extractor = self._load(transformers.AutoFeatureExtractor)
        rate = extractor.sampling_rate
        samples = read_audio(path, rate)
        self._sizes.append(f"{len(samples) / rate:.3g} s of audio")
        room = getattr(extractor, "n_samples", len(samples))
        if len(samples) > room:
            raise InvalidArgumentError(
                f"{path} lasts {len(samples) / rate:.1f} s, and {self.name} takes {room / rate:g} s"
            )
        return dict(extractor(samples, sampling_rate=rate, return_tensors="pt"))

    def to(self, device: Any) -> None:
        self.model.to(device)
        self.inputs = {name: tensor.to(device) for name, tensor in self.inputs.items()}

    def reference(self) -> Output:
        """The output on the CPU, before the model is moved."""
        with self._blaming_the_input():
            output = self()
            if not output.values.numel():
                raise ValueError("it is too short to give any output")
        return output

    @torch.no_grad()
    def __call__(self) -> Output:
        if not self.generates:
            if self.model.config.is_encoder_decoder:
                return Output(self.model.get_encoder()(**self.inputs)[0].cpu())
            return Output(self.model(**self.inputs)[0].cpu())
        result = self.model.generate(
            **self.inputs,
            max_new_tokens=self.new_tokens,
            do_sample=False,
            num_beams=1,
            output_logits=True,
            return_dict_in_generate=True,
        )
        logits = torch.stack([step.cpu() for step in result.logits])
        return Output(logits, result.sequences[0, -len(logits) :].tolist())

    def answer(self, output: Output) -> str:
        values = output.values[0]
        if output.tokens is not None:
            return self.tokenizer.decode(output.tokens, skip_special_tokens=True).strip()
        if self.fills_mask:
            masked = self.inputs["input_ids"][0].cpu() == self.tokenizer.mask_token_id
            if masked.any():
                return _likeliest(values[masked][0], self.tokenizer.decode)
        if values.ndim == 1 and type(self.model).__name__.endswith("Classification"):
            return _likeliest(values, self.model.config.id2label.get)
        first = ", ".join(f"{value:.4f}" for value in values.flatten()[:4].tolist())
        return f"values of shape {list(values.shape)}, starting {first}"


def _first_line(error: Exception) -> str:
    return next(iter(str(error).strip().splitlines()), type(error).__name__)


def _likeliest(logits: Any, label: Any) -> str:
    chances, choices = logits.softmax(-1).topk(min(5, len(logits)))
    pairs = zip(choices.tolist(), chances.tolist(), strict=True)
    return "; ".join(f"{label(choice)} ({chance:.1%})" for choice, chance in pairs)
