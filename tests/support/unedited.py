"""Running a program of tests/libraries/jobs with nothing but environment variables."""

import os
import socket
import subprocess
import sys
from pathlib import Path

import torch

JOBS = Path(__file__).parents[1] / "libraries" / "jobs"


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as server:
        return server.getsockname()[1]


def environment(place, **variables):
    """An empty `place` is PyTorch's own CPU. No job needs the network."""
    offline = {"HF_HUB_OFFLINE": "1", "HF_HUB_DISABLE_TELEMETRY": "1", "GLOO_SOCKET_IFNAME": "lo"}
    return os.environ | offline | {"PHISDK_PLACE": place, "MASTER_ADDR": "127.0.0.1"} | variables


def run_job(name, folder, place, *arguments, ranks=1, **variables):
    """What each rank reports."""
    launcher = []
    if ranks > 1:
        launcher = ["-m", "torch.distributed.run", f"--nproc-per-node={ranks}"]
        launcher += ["--master-addr=127.0.0.1", f"--master-port={free_port()}"]
    command = [sys.executable, *launcher, JOBS / f"{name}.py", folder, *arguments]
    done = subprocess.run(
        command, env=environment(place, **variables), cwd=folder, capture_output=True, text=True
    )
    assert done.returncode == 0, done.stderr[-6000:]
    assert "phisdk cannot adapt" not in done.stderr
    return [torch.load(path) for path in sorted(folder.glob("rank*.pt"))]
