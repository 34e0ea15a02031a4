"""The table, the JSON and the plot."""

import json
import statistics
from pathlib import Path
from typing import Any

from matplotlib.figure import Figure
from rich.console import Console
from rich.table import Table

Row = dict[str, Any]

_COLUMNS = {
    "error": ("error", ".1e"),
    "device_us": ("device us", ",.1f"),
    "wall_us": ("wall us", ",.1f"),
    "speedup": ("x eager", ".2f"),
    "gb_s": ("GB/s", ",.0f"),
    "tflop_s": ("TFLOP/s", ",.1f"),
    "cold_s": ("cold s", ".1f"),
    "peak_mib": ("peak MiB", ",.0f"),
}


def add_speedups(rows: list[Row]) -> None:
    """By device time for a kernel, and by the clock for a model."""
    timed = [(row, row.get("device_us", row["wall_us"])) for row in rows if "wall_us" in row]
    eager = {row["case"]: time for row, time in timed if row["contender"] == "eager"}
    for row, time in timed:
        if row["case"] in eager:
            row["speedup"] = eager[row["case"]] / time


def _table(part: str, rows: list[Row]) -> Table:
    shown = {key: column for key, column in _COLUMNS.items() if any(key in row for row in rows)}
    table = Table(part, "contender", *(title for title, _ in shown.values()), "status", box=None)
    for row in rows:
        figures = (format(row[key], form) if key in row else "" for key, (_, form) in shown.items())
        table.add_row(row["case"], row["contender"], *figures, row["status"])
    for contender in dict.fromkeys(row["contender"] for row in rows):
        speedups = [r["speedup"] for r in rows if r["contender"] == contender and "speedup" in r]
        if speedups:
            mean = f"{statistics.geometric_mean(speedups):.2f}"
            figures = (mean if key == "speedup" else "" for key in shown)
            table.add_row(f"geometric mean of {len(speedups)}", contender, *figures)
    return table


def _plot(rows: list[Row], path: Path) -> None:
    metric = "speedup" if any("speedup" in row for row in rows) else "error"
    rows = [row for row in rows if row.get(metric)]
    cases = list(dict.fromkeys(row["case"] for row in rows))
    figure = Figure(figsize=(9, 2 + len(cases) / 4), layout="constrained")
    axes = figure.subplots()
    axes.set_yticks(range(len(cases)), cases)
    for contender in dict.fromkeys(row["contender"] for row in rows):
        own = [row for row in rows if row["contender"] == contender]
        heights = [cases.index(row["case"]) for row in own]
        axes.plot([row[metric] for row in own], heights, "o", alpha=0.7, label=contender)
    labels = {"speedup": "times as fast as eager", "error": "relative error against float32"}
    axes.set(xscale="log", xlabel=labels[metric])
    axes.invert_yaxis()
    axes.grid(alpha=0.3)
    figure.legend(loc="outside upper center", ncols=4)
    figure.savefig(path, dpi=120)


def write(rows: list[Row], setting: dict[str, str], folder: Path) -> None:
    add_speedups(rows)
    (folder / "results.json").write_text(json.dumps({**setting, "rows": rows}, indent=1))
    console = Console(record=True, width=160, markup=False, highlight=False)
    console.print(", ".join(f"{name}: {value}" for name, value in setting.items()))
    for part in dict.fromkeys(row["part"] for row in rows):
        console.print(_table(part, [row for row in rows if row["part"] == part]))
    console.save_text(str(folder / "results.txt"))
    _plot(rows, folder / "results.png")
