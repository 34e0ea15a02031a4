"""`phisdk conform` and the pytest plugin, on plugins that misbehave in every way."""

import json
from xml.etree import ElementTree

import pytest

from phisdk.cli import main
from phisdk.testing import conform
from support.installing import ROOT, announce, python

PLUGINS = {
    "rough": """
import ctypes, os, time
import numpy as np
from support.plugins import toy, view
from phisdk.plugin import errors, hookimpl, ops

backend = toy(
    "rough",
    dtypes=["bool", "int64", "float32"],
    tolerances={" EXP / Float32": (1e-2, 1e-2)},
    expected_failures={"log": "no table yet", "relu/float32": "mended since"},
)

def kernel(op, function):
    backend.kernel(op, dtypes=["float32"])(lambda ctx, out, x: function(view(out), view(x)))

def lose(out, x):
    raise errors.DeviceLostError("it fell off the bus")

def complain_and_exit(out, x):
    os.write(2, b"driver: \\x1b[31mfatal\\xff\\n")
    os._exit(3)

kernel(ops.relu, lambda out, x: print("chatter") or np.maximum(x, 0, out=out))
kernel(ops.exp, lambda out, x: np.multiply(np.exp(x), 1.001, out=out))
kernel(ops.tanh, lambda out, x: np.multiply(np.tanh(x), 1.001, out=out))
kernel(ops.copy, np.copyto)
kernel(ops.log, lambda out, x: out.fill(7))
kernel(ops.neg, lambda out, x: ctypes.string_at(0))
kernel(ops.abs, complain_and_exit)
kernel(ops.sign, lose)
kernel(ops.sin, lambda out, x: time.sleep(60))
for op, function in [(ops.mul, np.multiply), (ops.add, np.add), (ops.div, np.divide)]:
    backend.kernel(op, dtypes=["float32"])(
        (lambda f: lambda ctx, out, x, y: f(view(x), view(y), out=view(out)))(function)
    )

@hookimpl
def phisdk_backends():
    return [backend, toy("misspelt", expected_failures={"matmull": "why"}), toy("future", api=99)]
""",
    "unloadable": "raise ImportError('libacme.so: cannot open shared object file')",
}


@pytest.fixture(scope="module")
def site(tmp_path_factory):
    folder = announce(tmp_path_factory.mktemp("site"), {name: f"{name}_plugin" for name in PLUGINS})
    for name, source in PLUGINS.items():
        (folder / f"{name}_plugin.py").write_text(source)
    return folder


@pytest.fixture(autouse=True)
def _installed(site, monkeypatch):
    monkeypatch.syspath_prepend(site)


def test_every_outcome_is_reported_apart(tmp_path, capsys):
    junit = tmp_path / "report.xml"
    chosen = ["relu,exp", "tanh", "log log2", "neg", "abs", "sign", "square", "cos"]
    options = ["--dtypes", " Float32", "--checks", "SAMPLES", "--junit", str(junit), "--json"]
    assert main(["conform", "Rough", "--ops", *chosen, *options]) == 1
    report = json.loads(capsys.readouterr().out)
    results = {result["name"].removesuffix("/float32"): result for result in report["results"]}
    assert {name: result["status"] for name, result in results.items()} == {
        "relu": "native",
        "exp": "native",
        "square": "decomposed",
        "cos": "fallback",
        "log": "expected",
        "log2": "expected",
        "tanh": "wrong",
        "sign": "wrong",
        "neg": "crashed",
        "abs": "crashed",
    }
    assert report["needless_expectations"] == ["relu/float32"]
    assert "no kernel takes" in results["cos"]["note"]
    assert results["log2"]["note"] == "no table yet"
    assert "fell off the bus" in results["sign"]["failures"][0]["message"]
    assert "status 3" in results["abs"]["failures"][0]["message"]
    (crash,) = results["neg"]["failures"]
    assert "Segmentation fault" in crash["message"] and "rough_plugin.py" in crash["message"]
    assert "'neg'" in crash["script"]

    suite = ElementTree.parse(junit).getroot()
    tags = {case.get("classname"): case[0].tag for case in suite}
    assert (tags["tanh"], tags["abs"], tags["log"]) == ("failure", "error", "skipped")
    assert [suite.get(name) for name in ("tests", "failures", "errors")] == ["10", "2", "2"]


def test_the_printed_script_reproduces_the_failure(site, capsys):
    assert main(["conform", "rough", "--ops", "tanh", "--dtypes", "float32"]) == 1
    printed = capsys.readouterr().out
    assert "rough:0 does not conform" in printed
    script = printed[printed.index("from ") : printed.index("\n)\n") + 2]
    assert "Mismatch: output: " in python("-c", script, path=[site, ROOT / "tests"]).stderr


def test_a_hang_is_a_result():
    (result,) = conform("rough", ops="sin", dtypes="float32", timeout=1).results
    assert result.status == "crashed"
    assert "did not finish in time" in result.failures[0].message


@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        ("unloadable", ["plugin 'unloadable'", "libacme.so"]),
        ("future", ["plugin API 99", "has API 1"]),
        ("misspelt", ["matmull", "did you mean matmul"]),
        ("sim:7", ["there is no sim:7"]),
        ("sim --ops sofmax", ["did you mean softmax"]),
        ("sim --dtypes float31", ["unknown dtype"]),
        ("sim --checks speed", ["no check 'speed'"]),
        ("sim --timeout nan", ["timeout"]),
        ("sim --junit no/such/folder.xml", ["existing folder"]),
        ("sim --ops gelu --dtypes int8", ["nothing to check"]),
    ],
)
def test_bad_plugins_and_options_are_named(arguments, words, capsys):
    assert main(["conform", *arguments.split()]) == 2
    message = capsys.readouterr().err
    assert all(word in message for word in words), message


def test_the_pytest_plugin(site, tmp_path):
    (tmp_path / "test_rough.py").write_text(
        "import pytest\n"
        "@pytest.mark.conforms('rough', dtypes='float32', checks='samples')\n"
        "def test_rough(conformance): conformance()\n"
    )
    options = ["--strict-markers", "--phisdk-ops=relu,neg,log,tanh,cos"]
    done = python("-m", "pytest", *options, path=[site, ROOT / "tests"], cwd=tmp_path)
    assert "2 failed, 2 passed, 1 xfailed" in done.stdout, done.stdout
    assert "test_rough[tanh/float32]" in done.stdout
    assert "from phisdk.testing import Given, check" in done.stdout


def test_the_pytest_plugin_is_inert_until_used(tmp_path):
    (tmp_path / "test_other.py").write_text(
        "import sys\n"
        "def test_other(pytestconfig):\n"
        "    assert pytestconfig.pluginmanager.has_plugin('phisdk')\n"
        "    assert 'phisdk' not in sys.modules\n"
    )
    assert "1 passed" in python("-m", "pytest", cwd=tmp_path).stdout


def test_the_kit_needs_no_torch():
    code = (
        "import sys; from phisdk.testing import *; import phisdk.testing.worker;"
        "check('sim', 'relu', x=Given((3,))); assert 'torch' not in sys.modules"
    )
    done = python("-c", code)
    assert done.returncode == 0, done.stderr
