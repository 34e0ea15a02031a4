"""Making a plugin discoverable by other processes, as installing it would."""

import os
import subprocess
import sys
import tomllib
from pathlib import Path

ROOT = Path(__file__).parents[2]
EXAMPLES = ROOT / "examples" / "plugins"


def announce(site, entry_points):
    """Write the metadata of a distribution with these entry points into the folder `site`."""
    info = site / "announced-1.0.dist-info"
    info.mkdir(parents=True)
    (info / "METADATA").write_text("Name: announced\nVersion: 1.0\n")
    lines = [f"{name} = {module}" for name, module in entry_points.items()]
    (info / "entry_points.txt").write_text("\n".join(["[phisdk]", *lines]))
    return site


def link_project(project, site):
    """The import path on which a project's plugins are found."""
    settings = tomllib.loads((project / "pyproject.toml").read_text())
    return [announce(site, settings["project"]["entry-points"]["phisdk"]), project]


def python(*args, path=(), cwd=None):
    environment = os.environ | {"PYTHONPATH": os.pathsep.join(map(str, path)), "COLUMNS": "100"}
    command = [sys.executable, *map(str, args)]
    return subprocess.run(command, env=environment, cwd=cwd, capture_output=True, text=True)


def command(*args, **options):
    """Run `phisdk` in a process of its own."""
    return python("-c", "from phisdk.cli import main; raise SystemExit(main())", *args, **options)
