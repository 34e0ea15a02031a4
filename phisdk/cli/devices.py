"""List each backend: its distribution and its devices, or why it is unavailable.

Exits with 1 if a plugin failed to load. Absent hardware is not a failure.
"""

from __future__ import annotations

import argparse
import json
from typing import Any

from phisdk.core.errors import PhiError
from phisdk.core.place import Place
from phisdk.dispatch.backend import Backend
from phisdk.dispatch.discovery import backends


def add_arguments(parser: argparse.ArgumentParser) -> None:
    """It takes none."""


def _report(name: str, backend: Backend | PhiError) -> dict[str, Any]:
    report = {"name": name, "distribution": "", "loaded": False, "devices": [], "reason": ""}
    if isinstance(backend, PhiError):
        return report | {"available": False, "reason": str(backend)}
    report |= {"distribution": backend.distribution, "loaded": True}
    try:
        devices = [
            {"place": str(Place(name, index)), "description": description}
            for index, description in enumerate(backend.describe())
        ]
    except PhiError as error:
        return report | {"available": False, "reason": str(error)}
    return report | {"available": True, "devices": devices}


def run(args: argparse.Namespace) -> int:
    reports = [_report(name, backend) for name, backend in backends().items()]
    if args.json:
        print(json.dumps({"backends": reports}, indent=2))
    for report in () if args.json else reports:
        print(report["name"], f"({report['distribution'] or 'failed to load'})")
        for device in report["devices"]:
            print(f"  {device['place']:14}{device['description']}")
        if report["reason"]:
            print(f"  {report['reason']}")
    return int(not all(report["loaded"] for report in reports))
