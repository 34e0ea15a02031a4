"""The options of `phisdk run` that turn on the bring-up tools."""

from __future__ import annotations

import argparse
from collections.abc import Callable
from pathlib import Path
from typing import Any

from rich.text import Text

from phisdk.core.errors import InvalidArgumentError
from phisdk.graph import explain
from phisdk.tools import check_numerics, profile


def add_arguments(parser: argparse.ArgumentParser) -> None:
    tools = parser.add_argument_group("bring-up, each on a further, warm run")
    tools.add_argument("--profile", action="store_true", help="time each kernel and transfer")
    tools.add_argument("--trace", type=Path, metavar="FILE", help="save a timeline for Perfetto")
    tools.add_argument("--explain", action="store_true", help="compile, and print each program")
    tools.add_argument(
        "--html", type=Path, metavar="FILE", help="compile, and save the programs as a page"
    )
    tools.add_argument("--next", action="store_true", help="rank the kernels that are missing")
    tools.add_argument(
        "--check-numerics",
        action="store_true",
        help="rerun each op on the reference, and name the first that differs",
    )
    tools.add_argument(
        "--reproducer",
        type=Path,
        metavar="FILE",
        help="check numerics, and save the op that differs as this .py script",
    )


def check_destination(path: Path | None) -> None:
    """Refuse before the model runs, rather than after."""
    if path and (path.is_dir() or not path.parent.is_dir()):
        raise InvalidArgumentError(f"cannot write {path}: give a file in an existing folder")


def investigate(
    args: argparse.Namespace, run: Callable[[str], Any]
) -> tuple[dict[str, Any], list[Any]]:
    """What the chosen tools find, as JSON and as things to print. `run(doing)` runs the model."""
    found: dict[str, Any] = {}
    shown: list[Any] = []
    if args.profile or args.trace or args.next:
        with profile() as recorded:
            run("Profiling")
        found["profile"] = recorded.as_json()
        shown += [recorded.table()] * args.profile + [recorded.missing_table()] * args.next
        if args.trace:
            recorded.save_trace(args.trace)
            shown.append(Text(f"Open {args.trace} at https://ui.perfetto.dev"))
    if args.explain or args.html:
        with explain() as explanation:
            run("Explaining")
        found["programs"] = [
            {name: getattr(each, name) for name in ("recorded", "runs", "launches", "bytes_moved")}
            for each in explanation.programs
        ]
        shown += [Text(str(explanation))] * args.explain
        if args.html:
            args.html.write_text(explanation.html(args.model.strip()), encoding="utf-8")
            shown.append(Text(f"Open {args.html} in a browser"))
    if args.check_numerics or args.reproducer:
        with check_numerics(args.reproducer) as numerics:
            run("Checking numerics")
        found["numerics"] = numerics.as_json()
        shown.append(Text(str(numerics)))
    return found, shown
