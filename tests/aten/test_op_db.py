"""PyTorch's op database on `sim`. run_op_db.py has the rules, and runs single entries by hand."""

import subprocess
import sys
from pathlib import Path

import pytest

pytest.importorskip("torch")
pytest.importorskip("expecttest")

from support.op_db_suites import MAIN_SUITE, SUITES


def run(suite, *options):
    command = [sys.executable, Path(__file__).with_name("run_op_db.py"), suite, *options]
    done = subprocess.run(command, capture_output=True, text=True, check=False)
    print(done.stdout)
    assert done.returncode == 0, done.stderr
    assert f"== {suite}: " in done.stdout


def test_a_few_samples_of_every_entry():
    run(MAIN_SUITE, "--samples", "3")


@pytest.mark.slow
@pytest.mark.timeout(3600)
@pytest.mark.parametrize("suite", SUITES)
def test_every_sample_is_right_or_listed(suite):
    run(suite)
