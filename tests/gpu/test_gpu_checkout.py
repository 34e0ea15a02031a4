import subprocess
import sys
from pathlib import Path

SCRIPT = Path(__file__).parents[2] / "benchmarks" / "gpu" / "checkout.py"
FIND = """
from importlib import metadata, util
for group in ("phisdk", "torch_dynamo_backends"):
    for entry in metadata.entry_points(group=group):
        print(group, entry.name, bool(util.find_spec(entry.module.partition(".")[0])))
"""


def test_plugins_are_found_with_nothing_installed(tmp_path):
    bare = [sys.executable, "-S"]
    command = [*bare, SCRIPT, *bare, "-c", FIND]
    found = subprocess.check_output(command, cwd=tmp_path, text=True).splitlines()
    assert {"phisdk gpu True", "torch_dynamo_backends phisdk True"} <= set(found)
