import copy
import statistics

import pytest
import torch

pytest.importorskip("transformers")
import phisdk
from support.architectures import FAMILIES, build, moved
from support.programs import assert_close, compiled
from support.warm_calls import trace_and_peak

ELSEWHERE = [
    pytest.param(family, place, marks=pytest.mark.slow)
    for family in ("bert", "llama", "resnet")
    for place in ("sim_xpu", "opencl", "gpu_interp")
]


@pytest.mark.parametrize(("family", "place"), [*((name, "sim") for name in FAMILIES), *ELSEWHERE])
def test_outputs_and_gradients_match_pytorch(phi, family, place):
    pytest.importorskip({"opencl": "phisdk_opencl", "gpu_interp": "triton"}.get(place, "phisdk"))
    model, inputs = build(family)
    model.train(family == "resnet")
    twin = copy.deepcopy(model).to(phi(place))
    with phisdk.config(fallback="allow" if place == "sim_xpu" else "error"):
        got = compiled(twin)(**moved(inputs, phi(place)))
        got.loss.backward()
    want = model(**inputs)
    want.loss.backward()
    assert_close([got.logits, *twin.buffers()], [want.logits, *model.buffers()])
    pairs = zip(twin.parameters(), model.parameters(), strict=True)
    assert_close(*zip(*((a.grad, b.grad) for a, b in pairs if b.grad is not None), strict=True))


def warm_calls(family, device, place):
    """The trace and the peak memory of an eager call, then of a compiled one."""
    model, inputs = build(family)
    del inputs["labels"]
    with torch.no_grad():
        want = model(**inputs).logits
        inputs = moved(inputs, device)
        for run in (model.to(device), compiled(model)):
            assert_close(run(**inputs).logits, want)
            yield trace_and_peak(run, inputs, place)


def test_a_young_device_moves_far_fewer_bytes(phi):
    ratios = []
    for family in ("bert", "gpt2", "llama", "resnet"):
        (eager, _), (whole, _) = warm_calls(family, phi("sim_xpu"), "sim_xpu")
        ratios.append(whole.bytes_moved / eager.bytes_moved)
    assert statistics.geometric_mean(ratios) <= 0.4


@pytest.mark.parametrize("family", ["gpt2", "llama"])
def test_half_the_launches_in_no_more_memory(phi, family):
    (eager, eager_peak), (whole, peak) = warm_calls(family, phi("sim"), "sim")
    assert 2 * whole.launches.total() <= eager.launches.total()
    assert peak <= eager_peak


@pytest.mark.slow
@pytest.mark.parametrize("family", ["gpt2", "llama"])
@pytest.mark.parametrize("cache", ["dynamic", "static"])
def test_generation_gives_pytorchs_tokens(phi, family, cache):
    model, inputs = build(family)
    del inputs["labels"]
    options = {"min_new_tokens": 9, "max_new_tokens": 9, "cache_implementation": cache}
    want = model.generate(**inputs, **options)
    model, _ = build(family)
    model.to(phi("sim")).forward = compiled(model.forward)
    assert model.generate(**moved(inputs, phi("sim")), **options).tolist() == want.tolist()
