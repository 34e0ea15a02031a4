import json
import subprocess
import sys
from pathlib import Path

import pytest

pytest.importorskip("transformers")

COMMAND = [sys.executable, str(Path(__file__).parents[2] / "benchmarks" / "run.py")]


def test_filtered_rows_stand_beside_their_peer_in_order_of_gap(tmp_path):
    report = tmp_path / "report.json"
    words = ["op", "add,softmax", "small", "cpu", "--json", str(report)]
    subprocess.run([*COMMAND, *words], check=True)
    rows = json.loads(report.read_text())["rows"]
    assert {row["case"] for row in rows} == {
        f"op {name} small {way} cpu" for name in ("add", "softmax") for way in ("native", "eager")
    }
    gaps = [row["figures"]["phisdk"] / row["figures"]["torch"] for row in rows]
    assert gaps == sorted(gaps, reverse=True) == [row["gap"] for row in rows]
