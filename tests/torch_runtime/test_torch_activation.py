"""`PHISDK_PLACE` and `PHISDK_CUDA_ALIAS`, each in an interpreter of its own."""

import os
import subprocess
import sys
from importlib.metadata import entry_points

import pytest

from support.torch_device import run_python

pytestmark = pytest.mark.skipif(
    not entry_points(group="torch.backends", name="phisdk"),
    reason="phisdk's entry points are not installed",
)


def environment(place, alias=""):
    return os.environ | {"PHISDK_PLACE": place, "PHISDK_CUDA_ALIAS": alias}


def test_without_the_variable_nothing_is_imported():
    code = "import sys, torch; print('phisdk' in sys.modules, hasattr(torch, 'phi'))"
    assert run_python(code, env=environment(" ")) == "False False\n"


@pytest.mark.parametrize(
    ("first_import", "place", "opened"),
    [("torch", " Sim ", "sim:0 sim:1"), ("phisdk.torch", "sim:1", "sim:1")],
)
def test_the_variable_opens_devices_in_order(first_import, place, opened):
    code = f"""
        import {first_import}, torch, phisdk.torch
        made = [torch.ones(1, device=i) + 1 for i in range(torch.accelerator.device_count())]
        assert all(x.item() == 2 for x in made) and not torch.cuda.is_available()
        print(*(phisdk.torch.place_of(x.device) for x in made))
    """
    assert run_python(code, env=environment(place)).strip() == opened


def test_the_native_interface_may_open_the_device_first():
    pytest.importorskip("triton")  # Its import of torch is what this guards against.
    code = "import phisdk; print(phisdk.ops.add(phisdk.tensor([1.0], 'gpu_interp'), 1).item())"
    assert run_python(code, env=environment("gpu_interp")) == "2.0\n"


@pytest.mark.parametrize(
    ("place", "alias", "cause"),
    [("acme", "", "no backend named 'acme'"), ("sim", "maybe", "PHISDK_CUDA_ALIAS must be 1 or 0")],
)
def test_a_bad_value_gets_one_line(place, alias, cause):
    command = [sys.executable, "-c", "import torch"]
    done = subprocess.run(command, env=environment(place, alias), capture_output=True, text=True)
    (line,) = done.stderr.splitlines()
    assert done.returncode == 1 and f"PHISDK_PLACE={place!r}" in line and cause in line


CUDA_PROGRAM = """
    import io, pickle, warnings, torch
    from torch import nn
    warnings.simplefilter("ignore", FutureWarning)

    assert torch.cuda.is_available() and torch.cuda.device_count() == 2
    first, second = torch.device("phi:0"), torch.device("phi:1")
    assert torch.device("cuda", 1) == torch.device("cuda:1") == second
    x = torch.ones(2, 3)
    made = [
        x.cuda(1), x.to("cuda:1"), x.to(device="cuda:1", dtype=torch.half),
        torch.tensor([1], device="cuda:1"), torch.arange(3, device="cuda:1"),
        torch.zeros_like(x, device="cuda:1"), x.new_ones(2, device="cuda:1"),
        torch.fft.fftfreq(4, device="cuda:1"), nn.Linear(2, 2).to("cuda:1").weight,
        nn.Linear(2, 2, device="cuda:1").weight,
        torch.rand(2, device="cuda:1", generator=torch.Generator("cuda:1")),
    ]
    with torch.cuda.device(1):
        made += [x.cuda(0).cuda(), torch.ones(1, device="cuda"), torch.cuda.FloatTensor(2, 3)]
        made += [x.type(torch.cuda.LongTensor), x.type("torch.cuda.LongTensor")]
        assert isinstance(made[-1], torch.cuda.LongTensor) and x.type() == "torch.FloatTensor"
        assert torch.cuda.LongTensor([4, 5]).tolist() == [4, 5]
    with torch.device("cuda:1"):
        made.append(torch.ones(1))
    file = io.BytesIO()
    torch.save(x.cuda(), file)
    made.append(torch.load(io.BytesIO(file.getvalue()), map_location="cuda:1"))
    assert [y.device for y in made] == [second] * len(made), made
    assert all(y.is_cuda for y in made) and not x.is_cuda
    assert pickle.loads(pickle.dumps(torch.zeros)) is torch.zeros

    model, x = nn.Linear(3, 2).cuda(), x.cuda()
    for autocast in (torch.autocast("cuda"), torch.cuda.amp.autocast()):
        with autocast:
            assert model(x).dtype is torch.half and torch.is_autocast_enabled()
    assert torch.cuda.amp.GradScaler().scale(x).tolist() == (x * 2**16).tolist()

    start, end = (torch.cuda.Event(enable_timing=True) for _ in range(2))
    with torch.cuda.stream(torch.cuda.Stream()), torch.cuda.nvtx.range("work"):
        start.record(), end.record()
    assert start.elapsed_time(end) >= 0
    assert 0 < torch.cuda.memory_allocated() < torch.cuda.get_device_properties(0).total_memory

    assert torch.cuda.get_device_properties(0).major == torch.cuda.get_device_capability()[0]

    def function(x):
        assert x.is_cuda and torch.cuda.is_available()
        with torch.autocast("cuda", torch.bfloat16):
            x = x + torch.ones(3, device="cuda") + torch.ones(3).cuda().type(x.dtype)
            return model(x).to("cuda")

    compiled = torch.compile(function, fullgraph=True)(x)
    assert compiled.dtype is torch.bfloat16
    torch.testing.assert_close(compiled, function(x))
    print("done")
"""


def test_under_the_alias_cuda_means_the_device():
    assert run_python(CUDA_PROGRAM, env=environment("sim", " True")) == "done\n"
