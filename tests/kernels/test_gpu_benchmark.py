import json
import subprocess
import sys
from pathlib import Path

import pytest

pytest.importorskip("triton")
pytest.importorskip("matplotlib")
pytest.importorskip("transformers")

COMMAND = [sys.executable, Path(__file__).parents[2] / "benchmarks" / "gpu" / "run.py"]


@pytest.mark.slow
@pytest.mark.parametrize(("part", "cases"), [("kernels", 13), ("models", 7)])
def test_interpreted_run_checks_every_case_and_times_none(tmp_path, part, cases):
    command = [*COMMAND, part, "--interpret", "--out", tmp_path]
    done = subprocess.run(command, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr
    rows = json.loads((tmp_path / "results.json").read_text())["rows"]
    assert len({row["case"] for row in rows}) == cases
    assert {row["status"] for row in rows} == {"ok"}
    assert {key for row in rows for key in row} == {"part", "case", "contender", "status", "error"}
    assert (tmp_path / "results.png").read_bytes().startswith(b"\x89PNG")
