"""Measure launch settings on this GPU and keep the fastest. With a script, run it first and tune
the shapes that it used; without, tune the usual shapes of transformers."""

import argparse
import json
import runpy
import sys
from collections.abc import Iterable
from pathlib import Path

import torch

from ..launch import machine_for
from ..launch.choice import Record, planned_problems, read_records, results_path
from . import tune, usual_problems


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser("python -m phisdk_kernels.tune", description=__doc__)
    parser.add_argument("--gpu", type=int, default=0, help="its index (default: 0)")
    parser.add_argument(
        "--dtype",
        type=str.lower,
        choices=("bfloat16", "float16", "float32"),
        default="bfloat16",
        help="of the usual shapes (default: bfloat16)",
    )
    parser.add_argument("--show", action="store_true", help="print what is saved; measure nothing")
    parser.add_argument("--json", action="store_true")
    parser.add_argument("script", nargs="?", type=Path)
    parser.add_argument("arguments", nargs=argparse.REMAINDER, help="for the script")
    return parser


def _run_script(script: Path, arguments: list[str]) -> None:
    sys.argv = [str(script), *arguments]
    sys.path.insert(0, str(script.resolve().parent))
    try:
        runpy.run_path(str(script), run_name="__main__")
    except SystemExit as end:
        if end.code:
            raise


def _report(results: Iterable[tuple[str, Record]], as_json: bool) -> None:
    if as_json:
        print(json.dumps({key: record._asdict() for key, record in results}, indent=1))
        return
    for key, (settings, ours, vendor) in results:
        print(f"{key}\n    {settings}: {ours:.1f} us; torch {vendor:.1f} us", flush=True)


def main() -> None:
    parser = _parser()
    options = parser.parse_args()
    if options.script and not options.script.is_file():
        parser.error(f"there is no script {options.script}")
    if not 0 <= options.gpu < torch.cuda.device_count():
        sys.exit(f"cannot tune GPU {options.gpu}: PyTorch finds {torch.cuda.device_count()} GPUs")
    machine = machine_for(f"cuda:{options.gpu}")
    print(f"Results for {machine.name} are in {results_path(machine)}", file=sys.stderr)
    if options.show:
        _report(read_records(results_path(machine)).items(), options.json)
        return
    if options.script:
        _run_script(options.script, options.arguments)
    usual = usual_problems(getattr(torch, options.dtype))
    with torch.cuda.device(options.gpu):
        _report(tune(machine, planned_problems() if options.script else usual), options.json)


if __name__ == "__main__":
    main()
