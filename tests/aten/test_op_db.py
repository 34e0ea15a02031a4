"""PyTorch's databases on `sim` and `cc`, by `phisdk conform --torch`."""

import json
import subprocess
import sys
from collections import Counter

import pytest

pytest.importorskip("torch")
pytest.importorskip("expecttest")

from phisdk.cli import main
from phisdk.dispatch.op import OPS
from phisdk.testing.torch_db.suites import MAIN_SUITE, SUITES
from support.compiling import require_cc
from support.torch_device import core_overloads

RIGHT_SHARE, NATIVE_SHARE = 0.99, 0.75
COMMAND = "import sys; from phisdk.cli import main; sys.exit(main())"

FAULTY_BACKEND = """
import os, phisdk
from phisdk.core.device import HostDevice

faulty = phisdk.Backend("faulty", HostDevice, api=1)
faulty.kernel(phisdk.ops.cos, dtypes=["float32"])(lambda ctx, out, x: os._exit(7))
for op in (phisdk.ops.sin, phisdk.ops.tanh):
    faulty.kernel(op, dtypes=["float32"])(lambda ctx, out, x: out.fill(5))
phisdk.register_backend(faulty)
"""


def conform(*arguments, before=""):
    command = [sys.executable, "-c", before + COMMAND, "conform", *arguments, "--json"]
    done = subprocess.run(command, capture_output=True, text=True, check=False)
    assert done.returncode in (0, 1), done.stderr
    return done.returncode, json.loads(done.stdout)["results"]


def is_right(result):
    return all(failure["case"] in ("wider", "strides") for failure in result["failures"])


def check_suite(suite, *options, place="sim"):
    status, results = conform(place, "--torch", suite, "--timeout", "900", *options)
    assert status == 0, [x for x in results if x["status"] in ("wrong", "crashed")]
    counts = Counter(result["status"] for result in results)
    right, native = sum(map(is_right, results)) / len(results), counts["native"] / len(results)
    print(f"== {suite}: {right:.1%} right, {native:.1%} with no fallback ({dict(counts)})")
    if suite != MAIN_SUITE:
        return
    assert right >= RIGHT_SHARE and native >= NATIVE_SHARE
    # Our own ops count too, since Core ATen is lowered to them.
    core = {str(op.overloadpacket) for op in core_overloads()} | set(OPS)
    reasons = [y for x in results if x["status"] == "fallback" for y in x["note"].split("; ")]
    # A device that stores no complex numbers cannot compute on them, whatever the op.
    assert not [text for text in reasons if text.split(":")[0] in core and "complex" not in text]


def test_a_few_samples_of_every_entry():
    check_suite(MAIN_SUITE, "--samples", "3")


@pytest.mark.slow
@pytest.mark.timeout(3600)
@pytest.mark.parametrize("suite", SUITES)
def test_every_sample_is_right_or_listed(suite):
    check_suite(suite)


@pytest.mark.slow
@pytest.mark.timeout(7200)
def test_every_sample_is_right_or_listed_on_cc():
    require_cc()
    check_suite(MAIN_SUITE, place="cc")


def test_faults_are_found_and_the_run_goes_on(tmp_path):
    listed = tmp_path / "exceptions.toml"
    listed.write_text('[[exception]]\nentries="tanh"\nsuites="*"\nverdict="wrong"\nreason="todo"')
    options = ["--ops", "cos, sin", "tanh", "exp", "nn.relu", "SGD", "--samples", "1"]
    status, results = conform(
        "Faulty", "--torch", "--exceptions", str(listed), *options, before=FAULTY_BACKEND
    )
    assert status == 1
    assert {result["name"]: result["status"] for result in results} == {
        "cos/float32:values": "crashed",
        "sin/float32:values": "wrong",
        "tanh/float32:values": "expected",
        "exp/float32:values": "fallback",
        "nn.ReLU/float32:module-training": "fallback",
        "SGD/float32:optimizers": "fallback",
    }


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        (["--torch", "valeus"], "no suite 'float32:valeus'"),
        (["--torch", "--dtypes", "float16"], "name suites"),
        (["--torch", "--exceptions", __file__], "[[exception]] tables"),
        (["--samples", "2"], "need --torch"),
        (["--torch", "--jobs", "2"], "does not apply"),
        (["--jobs", "0"], "at least one job"),
    ],
)
def test_bad_options_are_refused(options, cause, capsys):
    assert main(["conform", "sim", *options]) == 2
    assert cause in capsys.readouterr().err
