"""Each adapter does its job, and its library cannot yet do without it."""

import pytest

from support.unedited import run_job

pytestmark = pytest.mark.slow


def test_every_adapter_works(tmp_path):
    (outcomes,) = run_job("probes", tmp_path, "", "with")
    assert outcomes == dict.fromkeys(outcomes, "works")


def test_every_adapter_is_still_needed(tmp_path):
    (outcomes,) = run_job("probes", tmp_path, "", "without")
    needless = [probe for probe, outcome in outcomes.items() if outcome == "works"]
    assert not needless, "the installed library does this by itself, so its adapter can go"
