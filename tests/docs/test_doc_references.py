"""The reference pages keep up with the code."""

import re
import runpy

import pytest

import phisdk.plugin
from support.installing import ROOT


def test_the_plugin_reference_names_all_of_the_api():
    page = (ROOT / "docs" / "plugin-api.md").read_text("utf-8")
    assert set(phisdk.plugin.__all__) - set(re.findall(r"\w+", page)) == set()


def test_the_support_table_is_current():
    writer = runpy.run_path(str(ROOT / "docs" / "support_table.py"))
    try:
        current = writer["page"]()
    except phisdk.errors.UnavailableError as error:
        pytest.skip(str(error))
    assert writer["PAGE"].read_text("utf-8") == current, "run python docs/support_table.py"
