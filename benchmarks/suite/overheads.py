"""Warm calls, transfers, start-up, and how costs grow."""

import os
import subprocess
import sys
import tracemalloc
from collections.abc import Callable, Iterator
from functools import partial
from importlib.util import find_spec
from typing import Any

import numpy as np
import torch

import phisdk
import phisdk.torch
from phisdk import ops
from suite.measure import Case, Figures, isolated, race

MINILM = "sentence-transformers/all-MiniLM-L6-v2"
_PLAIN_RUN = """\
import sys, torch, transformers as t
text = t.AutoTokenizer.from_pretrained(sys.argv[1])("Hello there", return_tensors="pt")
with torch.no_grad(): t.AutoModel.from_pretrained(sys.argv[1])(**text)
"""


def _native_add() -> Figures:
    array = np.ones((4, 4), np.float32)
    sides = {"phisdk": (ops.add, phisdk.tensor(array)), "numpy": (np.add, array)}
    if find_spec("paddle"):
        import paddle

        sides["paddle"] = paddle.add, paddle.to_tensor(array)
    return race({name: partial(add, x, x) for name, (add, x) in sides.items()}, rounds=100)


def _eager_add() -> Figures:
    x = torch.ones(4, 4)
    sides = {"phisdk": x.to(phisdk.torch.device("cpu")), "torch": x}
    figures = race({name: partial(torch.add, x, x) for name, x in sides.items()}, rounds=100)
    return figures | (isolated(_torchax_add) if find_spec("torchax") else {})


def _torchax_add() -> Figures:
    import torchax

    torchax.enable_globally()
    x = torch.ones(4, 4).to("jax")
    return race({"torchax": partial(torch.add, x, x)})


def _transfer(direction: str, interface: str, place: str) -> Figures:
    source, target = np.ones((2, 16 << 20), np.float32)
    if interface == "native":
        host = ops.from_numpy(source)
        device, copy = host.to(place) + 0, ops.copy_
    else:
        host = torch.from_numpy(source)
        device, copy = host.to(phisdk.torch.device(place)), torch.Tensor.copy_
    ours = partial(copy, device, host) if direction == "upload" else partial(copy, host, device)
    return race({"phisdk": ours, "memcpy": partial(np.copyto, target, source)}, place, rounds=10)


def _commands(rounds: int, **commands: list[str]) -> Figures:
    # An installed package has its bytecode, and a checkout gets it from the first round.
    environment = os.environ | {"PYTHONDONTWRITEBYTECODE": ""}
    run = partial(subprocess.run, check=True, capture_output=True, env=environment)
    calls = {name: partial(run, [sys.executable, *words]) for name, words in commands.items()}
    return race(calls, rounds=rounds)


def _devices() -> Figures:
    peer = "paddle" if find_spec("paddle") else "torch"
    peers = {f"import {peer}": ["-c", f"import {peer}"]}
    return _commands(2, phisdk=["-m", "phisdk", "devices"], **peers)


def _sparse_update(place: str) -> Figures:
    def update(height: int) -> Callable[[], Any]:
        rows = phisdk.tensor(np.random.default_rng(0).choice(height, 100), place)
        grad = phisdk.SelectedRows(rows, ops.ones((100, 64), place=place), height)
        return partial(ops.sgd_, ops.zeros((height, 64), place=place), grad, 0.1)

    return race({"phisdk": update(1_000_000), "a table of 10,000": update(10_000)}, place)


def _workload(rows: int, steps: int, place: str) -> None:
    x = ops.ones((rows, 256), place=place)
    for _ in range(steps):
        x = ops.layer_norm(ops.gelu(x) + x, 256)
    phisdk.synchronize(place)


def _peak_bytes(call: Callable[[], Any], place: str) -> float:
    phisdk.empty_cache(place)
    tracemalloc.start()
    call()
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    return peak


def _growth(what: str, unit: str, place: str) -> Figures:
    """Ten times the work, beside ten times the cost of the usual."""
    usual, tenfold = {"size": [(2000, 3), (20_000, 3)], "count": [(8, 300), (8, 3000)]}[what]
    calls = {"phisdk": partial(_workload, *tenfold, place)}
    calls["usual"] = partial(_workload, *usual, place)
    figures = race(calls, place)
    if unit == "B":
        figures = {name: _peak_bytes(call, place) for name, call in calls.items()}
    return {"phisdk": figures["phisdk"], "10 x usual": 10 * figures["usual"]}


def cases(place: str) -> Iterator[Case]:
    if place == "cpu":
        yield Case("warm add small native cpu", _native_add, 4)
        yield Case("warm add small eager cpu", _eager_add, 7)
        imports = {name: ["-c", f"import {name}"] for name in ("phisdk", "numpy")}
        yield Case("start import", partial(_commands, 5, **imports), 2)
        yield Case("start devices command", _devices, 0.5)
        ours = ["-m", "phisdk", "run", MINILM, "--place", place]
        run = partial(_commands, 1, phisdk=ours, transformers=["-c", _PLAIN_RUN, MINILM])
        yield Case(f"start minilm command {place}", run)
    for direction in ("upload", "download"):
        for interface in ("native", "eager"):
            measure = partial(_transfer, direction, interface, place)
            yield Case(f"transfer {direction} large {interface} {place}", measure, 1.2)
    yield Case(f"sparse update native {place}", partial(_sparse_update, place), 1.5)
    for what in ("size", "count"):
        yield Case(f"growth time {what} native {place}", partial(_growth, what, "s", place), 1.5)
        if place != "opencl":  # Its memory is the driver's, which tracemalloc cannot see.
            measure = partial(_growth, what, "B", place)
            yield Case(f"growth memory {what} native {place}", measure, 1.5, "B")
