"""The tutorial, followed as a reader would."""

import os
import re
import shlex
import subprocess

import pytest

from support.installing import ROOT, command, link_project, python

PAGE = (ROOT / "docs" / "tutorial.md").read_text("utf-8")
BLOCKS = re.findall(r"^```(sh|py)\n(.*?)^```$", PAGE, re.MULTILINE | re.DOTALL)


def file_of(code):
    return code.splitlines()[0].removeprefix("# ")


def test_its_code_works_and_the_suggested_mistake_is_caught(tmp_path):
    pytest.importorskip("torch")
    assert command("new-plugin", "acme", cwd=tmp_path).returncode == 0
    project = tmp_path / "acme"
    for code in (text for language, text in BLOCKS if language == "py"):
        with open(project / file_of(code), "a") as file:
            file.write(code)
    options = {"path": link_project(project, tmp_path / "site"), "cwd": project}
    conform = shlex.split(re.search(r"^phisdk (conform acme --ops.*)", PAGE, re.MULTILINE)[1])
    for done in command(*conform, **options), python("try_acme.py", **options):
        assert done.returncode == 0, done.stdout + done.stderr

    plugin = project / "phisdk_acme.py"
    plugin.write_text(plugin.read_text().replace(re.search("Take `(.*?)` out", PAGE)[1], ""))
    done = command(*conform, **options)
    assert done.returncode == 1 and "softmax: wrong" in done.stdout


@pytest.mark.slow
@pytest.mark.models
@pytest.mark.timeout(3600)
def test_every_step_works_from_an_empty_folder(tmp_path):
    steps = [
        text if language == "sh" else f"printf %s {shlex.quote(text)} >> {file_of(text)}"
        for language, text in BLOCKS
    ]
    environment = os.environ | {"PHISDK": str(ROOT), "PYTHONPATH": "", "COLUMNS": "100"}
    done = subprocess.run(
        ["bash", "-ec", "\n".join(steps)],
        cwd=tmp_path,
        env=environment,
        capture_output=True,
        text=True,
    )
    assert done.returncode == 0, done.stdout + done.stderr
    before, after = re.findall(r"start with: def (\w+)", done.stdout)
    assert before == "matmul" != after
