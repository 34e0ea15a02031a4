"""Every `python` block in the docs runs. A page's blocks run in order, in a process of its own."""

import re

import pytest

from support.installing import ROOT, python

BLOCK = re.compile(r"^```python\n(.*?)^```$", re.MULTILINE | re.DOTALL)
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]
SCRIPTS = {page.name: "\n".join(BLOCK.findall(page.read_text("utf-8"))) for page in PAGES}


@pytest.mark.parametrize("page", [page for page, script in SCRIPTS.items() if script])
def test_the_examples_run(page, tmp_path):
    (tmp_path / "example.py").write_text(SCRIPTS[page], "utf-8")
    done = python("example.py", cwd=tmp_path)
    assert done.returncode == 0, done.stderr
