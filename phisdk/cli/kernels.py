"""Show how a backend runs each op in each dtype: natively, decomposed or by fallback."""

from __future__ import annotations

import argparse
import json
from collections import Counter

from rich.console import Console
from rich.table import Table

from phisdk.core.dtype import DataType
from phisdk.dispatch.support import LEVELS, kernels

_MARKS = {"native": "[green]N", "decomposed": "[cyan]d", "fallback": "[red]f", None: "[dim]-"}
_SHORT = {"float8_": "", "bfloat": "bf", "float": "f", "uint": "u", "int": "i", "complex": "c"}


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("backend", nargs="?", default="sim", help="default: sim")
    parser.add_argument("--op", action="append", help="show only this op; may be repeated")


def _heading(dtype: str) -> str:
    prefix = next((prefix for prefix in _SHORT if dtype.startswith(prefix)), "")
    return _SHORT.get(prefix, "") + dtype.removeprefix(prefix)


def run(args: argparse.Namespace) -> int:
    support = kernels(args.backend, args.op)
    if args.json:
        print(json.dumps({"backend": args.backend.strip().lower(), "ops": support}, indent=2))
        return 0
    dtypes = [d.name for d in DataType if any(d.name in row for row in support.values())]
    table = Table("op", *map(_heading, dtypes), box=None, padding=(0, 1, 0, 0))
    for name, row in support.items():
        table.add_row(name, *(_MARKS[row.get(dtype)] for dtype in dtypes))
    totals = Counter(level for row in support.values() for level in row.values())
    console = Console(highlight=False, width=120)
    console.print(table)
    console.print(*(f"{_MARKS[level]}[/] {level}: {totals[level]}" for level in LEVELS), sep="   ")
    return 0
