"""PyTorch's op database through `torch.compile` on `sim`. run_compiled_op_db.py has the rules."""

import subprocess
import sys
from pathlib import Path

import pytest

pytest.importorskip("torch")
pytest.importorskip("expecttest")

# Each sample is compiled afresh, so only some of each entry's are run.
RUNS = [
    "float32:values --samples 8",
    "float32:gradients --samples 4",
    "float32:in-place --samples 3",
    "float32:permuted-gradients --samples 3",
    "float16:values --samples 3",
    "int64:values --samples 3",
    "float32:values --samples 2 --dynamic",
]


@pytest.mark.slow
@pytest.mark.timeout(3600)
@pytest.mark.parametrize("arguments", RUNS)
def test_every_entry_is_right_or_listed(arguments):
    script = Path(__file__).with_name("run_compiled_op_db.py")
    command = [sys.executable, script, *arguments.split()]
    done = subprocess.run(command, capture_output=True, text=True, check=False)
    print(done.stdout)
    assert done.returncode == 0, done.stderr
    assert f"== {arguments.split()[0]}: " in done.stdout
