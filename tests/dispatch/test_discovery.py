"""Plugins found through entry points: a broken one harms no other."""

import json
import os
import subprocess
import sys

import pytest

WORKING = """
from phisdk.plugin import Backend, HostDevice, hookimpl
class Chip(HostDevice):
    {body}
@hookimpl
def phisdk_backends():
    return [Backend("{name}", Chip, api={api})]
"""
PLUGINS = {
    "aaa_raises": "raise OSError('libacme.so is missing')",
    "aab_exits": "raise SystemExit(3)",
    "hookless": "",
    "skewed": WORKING.format(name="skewed", api=7, body="pass"),
    "busy": WORKING.format(name="busy", api=1, body="def __init__(self, i): raise OSError('held')"),
    "squatter": WORKING.format(name="sim", api=1, body="pass"),
    "fine": WORKING.format(name="fine", api=1, body="pass"),
}
USE_EACH = """
import json, phisdk
def use(name):
    try:
        return phisdk.tensor([1, -2], name).tolist()
    except phisdk.PhiError as error:
        return f"{error} <- {error.__cause__!r}"
names = ["aaa_raises", "aab_exits", "hookless", "skewed", "busy", "fine", "sim:1", "gone", "sim:2"]
print(json.dumps({name: use(name) for name in names}))
"""


@pytest.fixture(scope="module")
def python(tmp_path_factory):
    site = tmp_path_factory.mktemp("site")
    for name, source in PLUGINS.items():
        (site / f"plug_{name}.py").write_text(source)
        info = site / f"plug_{name}-1.2.dist-info"
        info.mkdir()
        (info / "METADATA").write_text(f"Metadata-Version: 2.1\nName: plug_{name}\nVersion: 1.2\n")
        (info / "entry_points.txt").write_text(f"[phisdk]\n{name} = plug_{name}\n")
    env = os.environ | {"PYTHONPATH": str(site)}
    return lambda *args: subprocess.run([sys.executable, *args], env=env, capture_output=True)


def test_each_failure_names_its_plugin_and_cause(python):
    results = json.loads(python("-c", USE_EACH).stdout)
    assert results["fine"] == results["sim:1"] == [1, -2]
    assert "plug_aaa_raises 1.2" in results["aaa_raises"]
    assert "<- OSError('libacme.so is missing')" in results["aaa_raises"]
    assert "SystemExit" in results["aab_exits"]
    assert "phisdk_backends" in results["hookless"]
    assert "API 7, and this phisdk has API 1" in results["skewed"]
    assert "could not open busy:0: OSError: held" in results["busy"]
    assert "no backend named 'gone'" in results["gone"]
    assert "sim has 2 device(s)" in results["sim:2"]


def test_listing_opens_no_device_and_fails_on_a_broken_plugin(python):
    done = python("-m", "phisdk", "devices", "--json")
    listed = {backend["name"]: backend for backend in json.loads(done.stdout)["backends"]}
    assert done.returncode == 1
    assert listed["busy"]["available"]
    assert "libacme.so" in listed["aaa_raises"]["reason"]
    assert len(listed["sim"]["devices"]) == 2
