"""The text, image or audio that a model is given, and a default for each."""

from __future__ import annotations

import importlib.util
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import numpy as np

from phisdk.core.errors import InvalidArgumentError, UnavailableError

DEFAULT_TEXT = "A new accelerator is only useful once"

# TIFF's tags, by number.
_BITS_PER_SAMPLE, _PHOTOMETRIC, _SAMPLE_FORMAT = 258, 262, 339
_WHITE_IS_ZERO, _UNSIGNED = 0, (1,)


def require_packages(*names: str) -> None:
    if missing := [name for name in names if not importlib.util.find_spec(name)]:
        raise UnavailableError(f"run needs {', '.join(missing)}: pip install 'phisdk[models]'")


@contextmanager
def _reading(path: Path, kind: str) -> Iterator[None]:
    try:
        yield
    except Exception as error:
        raise InvalidArgumentError(f"cannot read {path} as {kind}: {error}") from error


def read_text(path: Path) -> str:
    with _reading(path, "UTF-8 text"):
        return path.read_text(encoding="utf-8-sig")


def read_argument(text: str) -> str:
    """Python keeps the bytes of an argument that it cannot decode, as lone surrogates."""
    try:
        text.encode()
    except UnicodeEncodeError as error:
        raise InvalidArgumentError(
            f"character {error.start + 1} of --text is not valid {sys.getfilesystemencoding()}"
        ) from None
    return text


def read_image(path: Path | None) -> Any:
    require_packages("PIL")
    from PIL import Image, ImageOps

    if path is None:
        bands = [Image.radial_gradient("L"), Image.linear_gradient("L")]
        return Image.merge("RGB", [*bands, bands[1].rotate(90)])
    with _reading(path, "an image"), Image.open(path) as stored:
        image = ImageOps.exif_transpose(stored)
        if image.mode.startswith(("I", "F")):
            image = Image.fromarray(_in_eight_bits(np.asarray(image), stored))
        white = Image.new("RGBA", image.size, "white")
        return Image.alpha_composite(white, image.convert("RGBA")).convert("RGB")


def _in_eight_bits(levels: Any, stored: Any) -> Any:
    """Grey of more than 8 bits, which Pillow would clip rather than scale."""
    tags = getattr(stored, "tag_v2", {})
    if not np.isfinite(levels).all():
        raise ValueError("some pixels are not finite")
    if stored.mode == "I" and tags and tags.get(_SAMPLE_FORMAT, _UNSIGNED) == _UNSIGNED:
        levels = levels.view(np.uint32)
    if stored.mode.startswith("I;16") or (stored.mode, stored.format) == ("I", "PPM"):
        black, white = 0.0, 2.0 ** tags.get(_BITS_PER_SAMPLE, (16,))[0] - 1
    else:
        # Signed, 32-bit and floating-point grey has no agreed range.
        usual_white = 1.0 if stored.mode == "F" else 255.0
        black, white = min(0.0, float(levels.min())), max(usual_white, float(levels.max()))
    if tags.get(_PHOTOMETRIC) == _WHITE_IS_ZERO:
        black, white = white, black
    return np.rint((levels.astype(np.float64) - black) / (white - black) * 255).astype(np.uint8)


def read_audio(path: Path | None, rate: int) -> Any:
    """Mono float32 samples at `rate`. The default is two seconds of a rising tone."""
    if path is None:
        seconds = np.arange(2 * rate) / rate
        return (0.3 * np.sin(2 * np.pi * (220 + 110 * seconds) * seconds)).astype(np.float32)
    require_packages("soundfile")
    import soundfile
    from scipy.signal import resample_poly

    with _reading(path, "audio"), path.open("rb") as file:
        samples, stored_rate = soundfile.read(file, dtype="float32", always_2d=True)
    if not len(samples):
        raise InvalidArgumentError(f"{path} holds no sound")
    if not np.isfinite(samples).all():
        raise InvalidArgumentError(f"{path} holds samples that are not finite")
    return resample_poly(samples.mean(axis=1), rate, stored_rate).astype(np.float32)
