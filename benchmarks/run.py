"""Time phisdk beside its peers on one thread, and list the rows by their gap.

Needs `pip install .[models] matplotlib`. Paddle, torchax and the OpenCL plugin join in where they
are installed. Exits with 1 if a row misses its goal or fails.
"""

import argparse
import json
import os
import platform
import sys
import time
from pathlib import Path
from typing import Any

# Each library reads its setting as it loads.
for variable in ("OMP_NUM_THREADS", "OPENBLAS_NUM_THREADS", "POCL_MAX_PTHREAD_COUNT"):
    os.environ[variable] = "1"

import numpy as np  # noqa: E402
import torch  # noqa: E402
from rich.console import Console  # noqa: E402
from rich.table import Column, Table  # noqa: E402
from suite import models, operators, overheads  # noqa: E402
from suite.measure import Case  # noqa: E402

import phisdk  # noqa: E402

PLACES = ("cpu", "sim", "opencl")
Row = dict[str, Any]


def chosen(filters: list[str], log: Console) -> list[Case]:
    """The cases that match, with those that have a goal first."""
    cases: list[Case] = []
    for place in PLACES:
        try:
            phisdk.get_device(place)
        except phisdk.PhiError as error:
            log.print(f"leaving out {place}: {error}")
            continue
        cases += [case for group in (overheads, operators, models) for case in group.cases(place)]
    wanted = [set(words.lower().split(",")) for words in filters]
    cases = [case for case in cases if all(words & set(case.label.split()) for words in wanted)]
    return sorted(cases, key=lambda case: case.goal is None)


def measured(case: Case) -> Row:
    row = {"case": case.label, "unit": case.unit, "goal": case.goal}
    try:
        figures = case.measure()
    except Exception as error:
        return row | {"error": f"{type(error).__name__}: {error}", "holds": False}
    ours, peer, *_ = figures.values()
    holds = ours / peer <= case.goal if case.goal else None
    return row | {"figures": figures, "gap": ours / peer, "holds": holds}


def table(rows: list[Row]) -> Table:
    def amount(value: float, unit: str) -> str:
        if unit == "B":
            return f"{value / 2**20:,.1f} MiB"
        return f"{value * 1e6:,.2f} us" if value < 1e-3 else f"{value * 1e3:,.1f} ms"

    numbers = (Column(name, justify="right") for name in ("gap", "goal", "phisdk"))
    shown = Table("case", *numbers, "peers", box=None)
    for row in rows:
        goal = f"{'' if row['holds'] else 'missed '}{row['goal']}" if row["goal"] else ""
        if "error" in row:
            shown.add_row(row["case"], "failed", "", "", row["error"][:200])
            continue
        (_, ours), *peers = ((name, amount(v, row["unit"])) for name, v in row["figures"].items())
        shown.add_row(row["case"], f"{row['gap']:.2f}", goal, ours, ", ".join(map(" ".join, peers)))
    return shown


def plot(rows: list[Row], path: Path) -> None:
    """The rows that have a goal: each op by its worst, and beside them the rest."""
    from matplotlib.figure import Figure

    rows = sorted((row for row in rows if "gap" in row), key=lambda row: row["gap"])
    panels: dict[bool, dict[str, Row]] = {}
    for row in [row for row in rows if row["goal"]] or rows:
        group, name, *_ = row["case"].split()
        panels.setdefault(group == "op", {})[name if group == "op" else row["case"]] = row
    height = 1 + 0.18 * max(map(len, panels.values()), default=0)
    figure = Figure((6 * len(panels) or 6, height), layout="constrained")
    for position, is_op in enumerate(sorted(panels), 1):
        shown = sorted(panels[is_op].values(), key=lambda row: row["gap"])
        axes, labels = figure.add_subplot(1, len(panels), position), [row["case"] for row in shown]
        colors = ["tab:red" if row["holds"] is False else "tab:blue" for row in shown]
        axes.barh(labels, [row["gap"] - 1 for row in shown], left=1, color=colors)
        axes.plot([row["goal"] or np.nan for row in shown], labels, "k|", label="goal")
        axes.set(xscale="log", xlabel="phisdk / peer (less is better)", ymargin=0.01)
        axes.xaxis.set(major_formatter="{x:g}", minor_formatter="")
        axes.tick_params(labelsize=8)
        axes.legend(loc="lower right")
    figure.savefig(path)


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("filters", nargs="*", help="words that a case must have: op large cpu,sim")
    parser.add_argument("--minutes", type=float, default=5.5, help="start no case after this long")
    parser.add_argument("--json", type=Path, metavar="FILE")
    parser.add_argument("--plot", type=Path, metavar="FILE", help="such as gaps.svg")
    args = parser.parse_args()
    end = time.monotonic() + 60 * args.minutes
    log, rows = Console(stderr=True, markup=False), []
    if not (cases := chosen(args.filters, log)):
        parser.error(f"no case has the words {' '.join(args.filters)}")
    with log.status("") as status, phisdk.config(fallback="allow"):
        while cases and time.monotonic() < end:
            status.update(f"{cases[0].label} ({len(cases)} to go)")
            rows.append(measured(cases.pop(0)))
    rows.sort(key=lambda row: -row.get("gap", np.inf))
    Console(markup=False, width=None if sys.stdout.isatty() else 160).print(table(rows))
    if cases:
        log.print(f"{len(cases)} cases were not reached; give filters or more --minutes")
    if args.json:
        versions = {module.__name__: module.__version__ for module in (np, torch)}
        machine = {"platform": platform.platform(), "python": platform.python_version()}
        machine["blas_kernels"] = os.environ.get("OPENBLAS_CORETYPE", "as detected")
        report = {"machine": machine | versions, "rows": rows}
        args.json.write_text(
            json.dumps(report | {"not_reached": [c.label for c in cases]}, indent=1)
        )
    if args.plot:
        plot(rows, args.plot)
    return int(any(row["holds"] is False for row in rows))


if __name__ == "__main__":
    sys.exit(main())
