"""Each job runs with only `PHISDK_PLACE` set, and is compared with its run on PyTorch's CPU."""

import functools
import http.client
import json
import subprocess
import sys
import time

import pytest
import torch
from torch.testing import assert_close

from support.unedited import environment, free_port, run_job

pytestmark = pytest.mark.slow

BFLOAT16 = {"rtol": 2e-2, "atol": 2e-2}
EXACT = {"rtol": 0, "atol": 0}


@pytest.fixture(params=["sim", "cc"])
def place(request):
    return request.param


@pytest.fixture(scope="session")
def on_cpu(tmp_path_factory):
    @functools.cache
    def run(name, *arguments, ranks=1):
        return run_job(name, tmp_path_factory.mktemp("cpu"), "", *arguments, ranks=ranks)

    return run


def device_of(place, rank):
    """Ranks share `cc`'s one device."""
    return f"phi:{rank if place == 'sim' else 0}"


@pytest.mark.parametrize("ranks", [1, 2])
@pytest.mark.parametrize("trainer", ["transformers", "trl"])
def test_lora_trains_saves_resumes_and_loads(place, trainer, ranks, tmp_path, on_cpu):
    reports = run_job("lora", tmp_path, place, trainer, ranks=ranks)
    expected = on_cpu("lora", trainer, ranks=ranks)
    assert len(reports) == ranks
    for rank, (report, reference) in enumerate(zip(reports, expected, strict=True)):
        plain, whole = report["plain"], report["whole"]
        assert plain["computed"] == {(device_of(place, rank), "torch.bfloat16")}
        assert plain["rows"] == reference["plain"]["rows"]
        assert_close(plain["losses"], reference["plain"]["losses"], **BFLOAT16)
        assert whole["losses"] != plain["losses"], "dropout had no effect"
        assert_close(report["resumed"]["weights"], whole["weights"], **EXACT)
        assert_close(report["loaded"], whole["weights"], **EXACT)
        assert_close(whole["weights"], reports[0]["whole"]["weights"], **EXACT)
        # Adam turns the sign of a tiny gradient into a whole step, so compare the directions.
        learned = [
            torch.cat([x.flatten() for name, x in run["weights"].items() if "lora_B" in name])
            for run in (plain, reference["plain"])
        ]
        assert torch.cosine_similarity(*learned, dim=0) > 0.98
    rows = [row for report in reports for row in report["whole"]["rows"]]
    assert len(set(rows)) == len(rows) == 8 * ranks


def test_qlora_compiles_its_dequantization_once(place, tmp_path, on_cpu):
    (report,), (expected,) = run_job("qlora", tmp_path, place), on_cpu("qlora")
    assert report["device"] == "phi"
    assert_close(report["losses"], expected["losses"], **BFLOAT16)
    first, *later = report["frames"]
    assert first["ok"] == first["total"] > 0 and later == [first] * len(later)


def test_pipelines_offloading_embeddings_and_diffusion(place, tmp_path, on_cpu):
    (report,), (expected,) = run_job("inference", tmp_path, place), on_cpu("inference")
    assert {job: device for job, (device, _) in report.items()} == dict.fromkeys(expected, "phi")
    for job in ("generated_text", "automatic_device_map"):
        assert report[job][1] == expected[job][1]
    for job in ("disk_offload", "embeddings", "image"):
        assert_close(report[job][1], expected[job][1], rtol=1e-3, atol=1e-3)
    before, after = report["embeddings"][1]
    assert (before - after).abs().max() > 1e-2, "`fit` changed nothing"


def test_continuous_batching(place, tmp_path, on_cpu):
    one_device = f"{place}:0"
    (report,), (expected,) = run_job("batching", tmp_path, one_device), on_cpu("batching")
    assert report == expected | {"device": "phi"}
    assert [len(generated) for _, generated in report["tokens"]] == [4, 4]


@pytest.mark.parametrize(
    ("place", "devices"), [("sim", "auto"), ("cc", "auto"), ("sim", "2")], indirect=["place"]
)
def test_lightning_fits_in_bf16_mixed(place, devices, tmp_path, on_cpu):
    reports = run_job("lightning_fit", tmp_path, place, devices)
    for rank, (report, expected) in enumerate(
        zip(reports, on_cpu("lightning_fit", devices), strict=True)
    ):
        assert report["computed"] == {(f"phi:{rank}", "torch.bfloat16")}
        assert_close(report["losses"], expected["losses"], **BFLOAT16)
        assert_close(report["weights"], expected["weights"], rtol=2e-2, atol=5e-3)


def test_a_cuda_script_trains_under_the_alias(place, tmp_path, on_cpu):
    first, second = run_job("cuda_script", tmp_path, place, ranks=2, PHISDK_CUDA_ALIAS="1")
    assert first["computed"] == ("phi", "torch.float16", True) and first["scale"] == 256
    assert_close(first["weights"], second["weights"], **EXACT)
    assert_close(first["weights"], on_cpu("cuda_script")[0]["weights"], rtol=2e-3, atol=1e-3)


def post_when_listening(server, port, path, body):
    while server.poll() is None:
        connection = http.client.HTTPConnection("127.0.0.1", port, timeout=300)
        try:
            connection.request("POST", path, json.dumps(body), {"Content-Type": "application/json"})
            response = connection.getresponse()
            return response.status, response.read().decode()
        except ConnectionRefusedError:
            time.sleep(0.2)
        finally:
            connection.close()
    raise AssertionError(f"the server ended with status {server.returncode}")


def serve_one_request(model, messages, variables):
    port, command = free_port(), [sys.executable, "-m", "transformers.cli.transformers"]
    body = {"model": model, "messages": messages, "max_tokens": 6, "temperature": 0}
    options = ["--host", "127.0.0.1", "--port", str(port)]
    with subprocess.Popen([*command, "serve", model, *options], env=variables) as server:
        try:
            return post_when_listening(server, port, "/v1/chat/completions", body)
        finally:
            server.terminate()


def test_transformers_serve_answers_from_the_device(place, on_cpu):
    (saved,) = on_cpu("saved_model")
    request = saved["model"], saved["messages"]
    status, text = serve_one_request(*request, environment(place))
    assert status == 200, text
    assert json.loads(text)["choices"][0]["message"]["content"].strip() == saved["answer"].strip()
    # Only a model on the device can be stopped by forbidding one of the device's ops.
    forbidden = environment(place, PHISDK_FALLBACK="error", PHISDK_FORCE_FALLBACK="embedding")
    assert serve_one_request(*request, forbidden)[0] == 500
