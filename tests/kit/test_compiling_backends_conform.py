"""`cc`, and a vendor with its own Triton backend, against the kit."""

import pytest

from phisdk.testing import conform
from support.compiling import require_cc
from support.installing import announce

EVERYTHING = [pytest.mark.slow, pytest.mark.timeout(3600)]


@pytest.fixture(params=["cc", "vendor"])
def backend(request, tmp_path, monkeypatch):
    require_cc()
    if request.param == "vendor":
        pytest.importorskip("triton")
        monkeypatch.syspath_prepend(announce(tmp_path, {"vendor": "support.triton_vendor"}))
    return request.param


@pytest.mark.parametrize(
    "chosen",
    [
        pytest.param({"checks": "runtime"}, id="runtime"),
        pytest.param({"ops": "add softmax", "dtypes": "float32"}, id="two ops"),
        pytest.param({}, id="everything", marks=EVERYTHING),
    ],
)
def test_it_conforms_with_no_fallback(backend, chosen):
    report = conform(backend, **chosen)
    assert report.ok, "\n".join(f"{r.name}, {f}" for r in report.results for f in r.failures)
    assert not report.counts["expected"]
    assert not any(result.routes.get("fallback") for result in report.results)
