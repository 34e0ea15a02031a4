"""The `phisdk` command. Each subcommand is a module with `add_arguments` and `run`."""

from __future__ import annotations

import argparse
import importlib
import io
import json
import sys
from collections.abc import Sequence

from phisdk.core.errors import PhiError

COMMANDS = {
    "devices": "list each backend with its devices, or why it is unavailable",
    "kernels": "show which ops a backend runs natively, decomposed or by fallback",
    "explain": "show the kernel and the transforms that one call would use",
    "run": "run a Hugging Face model on a device and check it against the CPU",
    "conform": "check a backend against the conformance kit",
    "new-plugin": "write a working, installable plugin",
}


def main(argv: Sequence[str] | None = None) -> int:
    argv = sys.argv[1:] if argv is None else list(argv)
    parser = argparse.ArgumentParser(prog="phisdk", description="Tools for phisdk backends.")
    commands = parser.add_subparsers(required=True, metavar="COMMAND")
    for name, summary in COMMANDS.items():
        command = commands.add_parser(name, help=summary)
        # Only the chosen command is imported, so that each starts as fast as it can.
        if argv[:1] == [name]:
            module = importlib.import_module(f"{__name__}.{name.replace('-', '_')}")
            command.description = module.__doc__
            command.formatter_class = argparse.RawDescriptionHelpFormatter
            module.add_arguments(command)
            command.add_argument("--json", action="store_true", help="report as JSON")
            command.set_defaults(run=module.run)
    args = parser.parse_args(argv)
    if isinstance(sys.stdout, io.TextIOWrapper):
        # An answer or a file's name may hold characters that the terminal's encoding lacks.
        sys.stdout.reconfigure(errors="backslashreplace")
    try:
        return args.run(args)
    except BrokenPipeError:
        sys.stdout = None
        return 1
    except (PhiError, OSError) as error:
        message = " ".join(str(error).split())
        if args.json:
            print(json.dumps({"error": message}))
        print(f"phisdk: {message}", file=sys.stderr)
        return 2
    except KeyboardInterrupt:
        return 130
