"""Launch settings: those measured on this GPU if there are any, else those of a rule."""

import collections
import fcntl
import functools
import json
import os
import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any, NamedTuple

import platformdirs
import torch
import triton

from .machine import Machine
from .spec import power_of_two

# Raise this when a kernel changes enough to void what was measured.
REVISION = 1
MOST_RECORDS = 4096
# Records hold the device's time. A call through torch costs the host about this much more than
# ours, which only a kernel at least as long can hide.
VENDOR_HOST_US = 15.0

_planned: collections.OrderedDict[str, Any] = collections.OrderedDict()


class Choice(NamedTuple):
    problem: Any
    settings: Any
    prefers_vendor: bool
    measured: bool


class Record(NamedTuple):
    settings: tuple[Any, ...]
    triton_us: float
    vendor_us: float

    @property
    def prefers_vendor(self) -> bool:
        return max(self.vendor_us, VENDOR_HOST_US) < self.triton_us


def key_of(problem: Any) -> str:
    """Problems whose sizes round up to the same powers of two share a measurement."""
    fields = (
        f"{name}={power_of_two(value) if name in problem.ROUNDED else value}"
        for name, value in vars(problem).items()
    )
    return " ".join((type(problem).__name__, *fields))


def choose(machine: Machine, problem: Any, settings: Any = None) -> Choice:
    """`problem` offers `candidates`, `by_rule` and `vendor_by_rule`. Never measures."""
    if not machine.is_known_gpu:
        return Choice(problem, settings or problem.by_rule(machine), False, False)
    key = key_of(problem)
    _planned[key] = problem
    if len(_planned) > MOST_RECORDS:
        _planned.popitem(last=False)
    record = None if settings else _cached_records(results_path(machine)).get(key)
    if record:
        for candidate in problem.candidates(machine):
            if candidate == record.settings:
                return Choice(problem, candidate, record.prefers_vendor, True)
    vendor = problem.vendor_by_rule(machine)
    return Choice(problem, settings or problem.by_rule(machine), vendor, False)


def planned_problems() -> list[Any]:
    """What this process has planned for a GPU: the shapes of the models that it ran."""
    return list(_planned.values())


def results_path(machine: Machine) -> Path:
    cache = os.environ.get("PHISDK_CACHE_DIR") or platformdirs.user_cache_path("phisdk")
    versions = f"triton-{triton.__version__}-torch-{torch.__version__}-r{REVISION}"
    name = re.sub(r"[^\w.]+", "-", f"{machine.name}-{machine.processors}-{versions}")
    return Path(cache).expanduser() / "tuning" / f"{name}.json"


def read_records(path: Path) -> dict[str, Record]:
    """A missing or corrupt file holds nothing, and the next tuning replaces it."""
    try:
        return {
            key: Record(
                tuple(entry["settings"]), float(entry["triton_us"]), float(entry["vendor_us"])
            )
            for key, entry in json.loads(path.read_text("utf-8")).items()
        }
    except (OSError, ValueError, TypeError, KeyError, AttributeError):
        return {}


_cached_records = functools.lru_cache(maxsize=16)(read_records)


def save_records(machine: Machine, records: Mapping[str, Record]) -> None:
    """Add to this GPU's file. It is private to the user, and readers never see half of it."""
    path = results_path(machine)
    for folder in (path.parent.parent, path.parent):
        folder.mkdir(mode=0o700, parents=True, exist_ok=True)
    with open(path.with_suffix(".lock"), "w", opener=_open_privately) as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)  # GPUs of one model share the file, and may tune at once
        older = [item for item in read_records(path).items() if item[0] not in records]
        kept = [*older, *records.items()][-MOST_RECORDS:]
        draft = path.with_suffix(".draft")
        with open(draft, "w", encoding="utf-8", opener=_open_privately) as file:
            json.dump({key: record._asdict() for key, record in kept}, file, indent=1)
        draft.replace(path)
    _cached_records.cache_clear()


def _open_privately(path: str, flags: int) -> int:
    return os.open(path, flags, 0o600)
