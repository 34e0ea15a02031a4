"""`phisdk new-plugin`."""

import json
import os
import subprocess
import venv
from pathlib import Path
from types import SimpleNamespace

import pytest

from phisdk.cli import main
from support.installing import ROOT, command, link_project, python


@pytest.fixture(autouse=True)
def _in_an_empty_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def test_the_generated_plugin_conforms(tmp_path, capsys):
    assert main(["new-plugin", " Acme_2 ", "--json"]) == 0
    project = tmp_path / "acme_2"
    written = {
        path.relative_to(project).as_posix() for path in project.rglob("*") if path.is_file()
    }
    assert written == set(json.loads(capsys.readouterr().out)["files"])
    assert {"pyproject.toml", "tox.ini", "README.md", "tests/test_conformance.py"} < written

    path = link_project(project, tmp_path / "site")
    done = command("conform", "acme_2", "--ops", "relu", "exp", "--json", path=path)
    statuses = {result["name"]: result["status"] for result in json.loads(done.stdout)["results"]}
    assert done.returncode == 0
    assert (statuses["relu/float32"], statuses["exp/float32"]) == ("native", "fallback")


def test_the_generated_onnx_plugin_conforms(tmp_path):
    pytest.importorskip("onnx")
    assert main(["new-plugin", "npu", "--kind", "onnx"]) == 0
    path = link_project(tmp_path / "npu", tmp_path / "site")
    done = command("conform", "npu", "--ops", "relu", "exp", "--json", path=path)
    statuses = {result["name"]: result["status"] for result in json.loads(done.stdout)["results"]}
    assert done.returncode == 0
    assert (statuses["relu/float32"], statuses["exp/float32"]) == ("native", "fallback")


@pytest.mark.parametrize(
    "name",
    [
        "",
        "2fast",
        "my-chip",
        "a b",
        "../up",
        "a/b",
        'x"; y',
        "$x",
        "é",
        "x_",
        "x" * 65,
        "sim",
        "kernels",
    ],
)
def test_a_bad_name_is_refused(name, tmp_path, capsys):
    assert main(["new-plugin", name]) == 2
    assert "name" in capsys.readouterr().err
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize("existing", ["acme", "acme/pyproject.toml"])
def test_nothing_is_overwritten(existing, tmp_path, capsys):
    Path(existing).parent.mkdir(exist_ok=True)
    Path(existing).write_text("mine")
    assert main(["new-plugin", "acme"]) == 2
    assert "already exists" in capsys.readouterr().err
    assert [path.read_text() for path in tmp_path.rglob("*") if path.is_file()] == ["mine"]


@pytest.mark.parametrize(
    ("origin", "requirement"),
    [
        ({"url": "file:///my%20sdk", "dir_info": {}}, "phisdk @ file:///my%20sdk"),
        (
            {"url": "https://example.org/sdk", "vcs_info": {"vcs": "git", "commit_id": "abc"}},
            "phisdk @ git+https://example.org/sdk@abc",
        ),
    ],
)
def test_tox_installs_phisdk_from_where_it_came(origin, requirement, monkeypatch):
    pytest.importorskip("tox")
    installed = SimpleNamespace(version="1.0", read_text=lambda name: json.dumps(origin))
    monkeypatch.setattr("importlib.metadata.distribution", lambda name: installed)
    monkeypatch.delenv("PHISDK", raising=False)
    assert main(["new-plugin", "acme"]) == 0
    assert f"deps = {requirement}\n" in python("-m", "tox", "c", "-k", "deps", cwd="acme").stdout


@pytest.mark.slow
def test_it_installs_and_conforms_in_a_fresh_environment_and_under_tox(tmp_path):
    venv.create("env", with_pip=True)
    path = f"{tmp_path / 'env' / 'bin'}{os.pathsep}{os.environ['PATH']}"

    def run(*words, cwd=None):
        environment = os.environ | {"PATH": path, "PYTHONPATH": ""}
        done = subprocess.run(words, cwd=cwd, env=environment, capture_output=True, text=True)
        assert done.returncode == 0, done.stdout + done.stderr
        return done.stdout

    run("pip", "install", ROOT, "tox")
    run("phisdk", "new-plugin", "acme")
    run("pip", "install", "./acme")
    assert "acme:0 conforms" in run("phisdk", "conform", "acme")
    assert " passed" in run("tox", cwd="acme")
