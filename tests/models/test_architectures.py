"""Small random transformers models match the CPU on `sim`, in output and gradients."""

import copy

import pytest

torch = pytest.importorskip("torch")
pytest.importorskip("transformers")

import phisdk
import phisdk.torch
from support import architectures, more_architectures

FALLBACKS = {"fnet": {"aten.copy_"}}
"""FNet casts to complex numbers, which sim does not store."""


def outcome(model, inputs):
    """The loss, the logits, each gradient and each buffer, by name."""
    outputs = model(**inputs)
    outputs.loss.backward()
    found = {name: x for name, x in outputs.items() if torch.is_tensor(x)}
    gradients = {name: p.grad for name, p in model.named_parameters() if p.grad is not None}
    assert gradients
    return found, gradients, dict(model.named_buffers())


def fallbacks_of_matching_run(model, inputs):
    device = phisdk.torch.device("sim")
    twin = copy.deepcopy(model).to(device)
    expected = outcome(model, inputs)
    with phisdk.config(fallback="allow"), phisdk.trace() as trace:
        actual = outcome(twin, architectures.moved(inputs, device))
    for ours, theirs in zip(actual, expected, strict=True):
        assert ours.keys() == theirs.keys()
        sizes = {name: x.abs().max().item() for name, x in theirs.items() if x.is_floating_point()}
        # A gradient that should be zero holds the rounding noise of the larger ones.
        noise = 1e-6 * max(sizes.values(), default=0)
        for name, want in theirs.items():
            assert ours[name].device == device
            atol = noise + 1e-4 * sizes[name] if name in sizes else 0
            torch.testing.assert_close(
                ours[name].cpu(), want, rtol=0, atol=atol, msg=lambda text, n=name: f"{n}: {text}"
            )
    return set(trace.fallbacks)


@pytest.mark.parametrize("family", architectures.FAMILIES)
def test_family_matches_with_no_fallback(family):
    assert not fallbacks_of_matching_run(*architectures.build(family))


def test_resnet_matches_in_training_mode_and_channels_last():
    model, inputs = architectures.build("resnet")
    assert not fallbacks_of_matching_run(
        model.train().to(memory_format=torch.channels_last), inputs
    )


@pytest.mark.slow
@pytest.mark.parametrize("name", more_architectures.ARCHITECTURES)
def test_further_architecture_matches(name):
    assert fallbacks_of_matching_run(*more_architectures.build(name)) == FALLBACKS.get(name, set())
