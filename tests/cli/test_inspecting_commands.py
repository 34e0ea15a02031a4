"""`phisdk devices`, `phisdk kernels` and `phisdk explain`."""

import json

import pytest

from support.installing import announce, command
from support.plugins import toy


def test_devices_lists_each_backend_or_says_why_not(cli):
    backends = {row["name"]: row for row in cli("devices", "--json").report["backends"]}
    assert [device["place"] for device in backends["sim"]["devices"]] == ["sim:0", "sim:1"]
    assert backends["cpu"]["distribution"].startswith("phisdk ")
    assert all(row["devices"] or row["reason"] for row in backends.values())
    assert {"gpu", "gpu_interp", "sim_xpu"} <= backends.keys()
    assert "sim:1" in cli("devices").out


def test_devices_reports_a_broken_plugin_beside_the_others(tmp_path):
    (tmp_path / "broken.py").write_text("raise ImportError('no driver')")
    done = command("devices", "--json", path=[announce(tmp_path, {"broken": "broken"})])
    backends = {row["name"]: row for row in json.loads(done.stdout)["backends"]}
    assert done.returncode == 1
    assert "ImportError: no driver" in backends["broken"]["reason"]
    assert backends["sim"]["available"]


def test_kernels_tells_native_decomposed_and_fallback_apart(cli):
    chosen = ["--op", "Conv2d", "--op", "exp", "--op", "cat"]
    ops = cli("kernels", " SIM_XPU", *chosen, "--json").report["ops"]
    levels = [ops[name]["float32"] for name in ("conv2d", "cat", "exp")]
    assert levels == ["native", "decomposed", "fallback"]
    assert "complex128" not in ops["cat"]
    assert "conv2d" in cli("kernels", "sim_xpu", *chosen).out


def test_explain_names_the_kernel_and_each_transform(cli):
    call = ["explain", "conv2d", "1x3x32x32", "16x3x3x3@cpu", "Stride = 2,2", "--place", "sim_xpu"]
    text = cli(*call).out
    assert all(word in text for word in ("conv2d_nhwc", "pack", "12,288", "1,728"))
    assert cli(*call, "--json").report["kernel"] == "conv2d_nhwc"


def test_explain_lists_the_keys_that_exist_when_none_fits(cli, register):
    backend = toy()
    backend.kernel("exp", dtypes=["float16"])(lambda ctx, out, x: None)
    register(backend)
    text = cli("explain", "exp", "--place", "toy").out
    assert (
        "no kernel takes (toy, NCHW, float32); the keys that exist are (toy, NCHW, float16)" in text
    )


@pytest.mark.parametrize(
    ("args", "cause"),
    [
        (["kernels", "nowhere"], "no backend named 'nowhere'"),
        (["kernels", "--op", "sofmax"], "did you mean softmax"),
        (["explain", "matmul", "2x3", "4x5"], "matmul"),
        (["explain", "exp", "two"], "tensor"),
        (["explain", "exp", "2x3", "colour=red"], "no argument colour"),
        (["explain", "exp", "--place", "sim:7"], "there is no sim:7"),
        (["run", "any/model", "--place", "nowhere"], "no backend named 'nowhere'"),
        (["run", "any/model", "--tokens", "0"], "--tokens"),
        (["run", "any/model", "--trace", "no/such/folder.json"], "cannot write"),
    ],
)
def test_bad_input_gets_one_clear_line(cli, args, cause):
    done = cli(*args)
    assert (done.status, done.out, done.err.count("\n")) == (2, "", 1)
    assert cause in done.err
    assert cause in cli(*args, "--json").report["error"]
