"""Opening the devices that `PHISDK_PLACE` names, while `import torch` finishes."""

from __future__ import annotations

import os

from phisdk.core.errors import InvalidArgumentError, PhiError
from phisdk.core.place import Place
from phisdk.dispatch.discovery import get_backend
from phisdk.torch.registration import open_device

_SWITCH_VALUES = {
    **dict.fromkeys(["1", "true", "yes", "on"], True),
    **dict.fromkeys(["0", "false", "no", "off", ""], False),
}


def activate() -> None:
    named = os.environ["PHISDK_PLACE"]
    try:
        aliased = _is_on("PHISDK_CUDA_ALIAS")
        for place in _places(named):
            open_device(place)
        if aliased:
            from phisdk.torch import cuda_alias

            cuda_alias.install()
    except PhiError as error:
        # PyTorch would bury an Exception under its own, and a library that imports torch inside
        # `try` would carry on without it.
        raise SystemExit(f"phisdk: cannot use PHISDK_PLACE={named!r}: {error}") from None


def _places(named: str) -> list[Place]:
    """Every device of a backend, or the one that an index picks."""
    place = Place(named)
    if ":" in named:
        return [place]
    return [Place(place.backend, index) for index in range(get_backend(place).count())]


def _is_on(variable: str) -> bool:
    value = os.environ.get(variable, "")
    try:
        return _SWITCH_VALUES[value.strip().lower()]
    except KeyError:
        raise InvalidArgumentError(f"{variable} must be 1 or 0, not {value!r}") from None
