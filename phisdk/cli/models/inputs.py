"""The text, image or audio that a model is given, and a default for each."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import numpy as np

from phisdk.core.errors import InvalidArgumentError

DEFAULT_TEXT = "A new accelerator is only useful once"


@contextmanager
def _reading(path: Path, kind: str) -> Iterator[None]:
    try:
        yield
    except Exception as error:
        raise InvalidArgumentError(f"cannot read {path} as {kind}: {error}") from error


def read_text(path: Path) -> str:
    with _reading(path, "UTF-8 text"):
        return path.read_text(encoding="utf-8-sig")


def read_image(path: Path | None) -> Any:
    from PIL import Image, ImageOps

    if path is None:
        bands = [Image.radial_gradient("L"), Image.linear_gradient("L")]
        return Image.merge("RGB", [*bands, bands[1].rotate(90)])
    with _reading(path, "an image"), Image.open(path) as stored:
        image = ImageOps.exif_transpose(stored)
        if image.mode.startswith("I;16"):
            # Pillow would clip 16-bit grey to white rather than scale it.
            image = Image.fromarray((np.asarray(image) >> 8).astype(np.uint8))
        white = Image.new("RGBA", image.size, "white")
        return Image.alpha_composite(white, image.convert("RGBA")).convert("RGB")


def read_audio(path: Path | None, rate: int) -> Any:
    """Mono float32 samples at `rate`. The default is two seconds of a rising tone."""
    import soundfile
    from scipy.signal import resample_poly

    if path is None:
        seconds = np.arange(2 * rate) / rate
        return (0.3 * np.sin(2 * np.pi * (220 + 110 * seconds) * seconds)).astype(np.float32)
    with _reading(path, "audio"), path.open("rb") as file:
        samples, stored_rate = soundfile.read(file, dtype="float32", always_2d=True)
    if not len(samples):
        raise InvalidArgumentError(f"{path} holds no sound")
    return resample_poly(samples.mean(axis=1), rate, stored_rate).astype(np.float32)
