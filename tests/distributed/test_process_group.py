"""The `phi` process group, with real ranks on loopback."""

import os
import subprocess
import sys
from pathlib import Path

import pytest

import phisdk

pytest.importorskip("torch")

HERE = Path(__file__).parent
LOOPBACK = os.environ | {"GLOO_SOCKET_IFNAME": "lo0" if sys.platform == "darwin" else "lo"}
TORCHRUN = ["-m", "torch.distributed.run", "--standalone", "--local-addr", "127.0.0.1"]


def available(place):
    try:
        phisdk.get_device(place)
    except phisdk.errors.UnavailableError as error:
        pytest.skip(str(error))
    return place


def run(*command):
    done = subprocess.run(
        [sys.executable, *map(str, command)],
        capture_output=True,
        text=True,
        env=LOOPBACK,
        timeout=600,
    )
    assert done.returncode == 0, done.stderr
    return done


def check_exit_codes(expected, scenario, place, folder):
    done = run(HERE / "ranks.py", scenario, available(place), len(expected), folder)
    assert list(map(int, done.stdout.splitlines()[-1].split())) == expected, done.stderr


def slow(*values):
    return pytest.param(*values, marks=pytest.mark.slow)


@pytest.mark.parametrize(
    ("place", "size"), [("sim", 4), slow("sim", 2), slow("opencl", 2), slow("opencl", 4)]
)
def test_collectives_then_training_then_a_killed_rank(place, size, tmp_path):
    scenarios = "collectives training sparse_gradients shared_batch_norm lose_a_rank"
    check_exit_codes([0] * (size - 1) + [-9], scenarios, place, tmp_path)


def test_sharding_then_a_plugins_own_collectives(tmp_path):
    check_exit_codes([0, 0], "sharded tensor_parallel own_collectives", "sim", tmp_path)


@pytest.mark.parametrize(
    ("scenarios", "place"), [("two_of_three", "sim"), slow("first_messages", "gpu_interp")]
)
def test_a_first_message_between_two_of_three_ranks(scenarios, place, tmp_path):
    check_exit_codes([0, 0, 0], scenarios, place, tmp_path)


@pytest.mark.slow
@pytest.mark.parametrize("variable", ["", "phi:0"])
def test_accelerate_and_trainer_under_torchrun(variable, tmp_path):
    pytest.importorskip("accelerate")
    pytest.importorskip("transformers")
    done = run(*TORCHRUN, "--nproc-per-node", 2, HERE / "hugging_face.py", variable, tmp_path)
    assert done.stdout.count("the main rank") == 1


@pytest.mark.slow
@pytest.mark.parametrize("place", ["sim", "opencl"])
@pytest.mark.parametrize("size", [2, 4])
def test_the_example_under_torchrun(place, size):
    example = HERE.parents[1] / "examples" / "train_ddp.py"
    done = run(*TORCHRUN, "--nproc-per-node", size, example, "--place", available(place))
    assert f"{size} ranks on {place}" in done.stdout
