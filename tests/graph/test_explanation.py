from html.parser import HTMLParser

import pytest
import torch

import phisdk
from phisdk import graph, ops, tools
from support.programs import compiled, native, randn

NAME = "<script>alert(1)</script>\x1b[2J<img src=x onerror=y>"


class Page(HTMLParser):
    def __init__(self, text):
        super().__init__()
        self.tags, self.attributes, self.text = set(), set(), ""
        self.feed(text)

    def handle_starttag(self, tag, attributes):
        self.tags.add(tag)
        self.attributes.update(name for name, _ in attributes)

    def handle_data(self, data):
        self.text += data


def test_the_explanation_agrees_with_the_trace():
    x, weight = native(randn((8, 8), (8, 8)), "sim_xpu")
    run = graph.compile(lambda x: ops.tanh(x @ x + weight) @ x)
    run(x)
    with graph.explain() as explanation, phisdk.trace() as trace:
        run(x)
    (program,) = explanation.programs
    assert (program.launches, program.bytes_moved) == (trace.launches.total(), trace.bytes_moved)
    for text in (str(explanation), Page(explanation.html()).text):
        assert "sim_xpu:0 to cpu" in text
        assert "256 bytes" in text
        assert "add runs on cpu" in text
        assert "no kernel takes" in text
    assert "fuses add tanh" in str(explanation)


def test_names_from_the_model_stay_text(phi):
    model = torch.nn.Sequential()
    model.add_module(NAME, torch.nn.Linear(2, 2))
    with graph.explain() as explanation:
        compiled(torch.nn.Sequential(model).to(phi("sim")))(torch.ones(2, device=phi("sim")))
    page = Page(explanation.html(title=NAME))
    assert page.text.count("<script>alert(1)</script>") >= 3
    assert not page.tags & {"script", "img", "link"}
    assert not page.attributes & {"src", "href", "onerror"}
    assert "alert(1)" in str(explanation)
    assert "\x1b" not in str(explanation)


def test_nothing_to_explain():
    with graph.explain() as explanation:
        ops.zeros(1)
    assert str(explanation) == "No compiled program ran."
    assert str(explanation) in explanation.html()


@pytest.mark.parametrize("place", ["sim", "sim_xpu"])
def test_the_bring_up_tools_see_a_programs_kernels(place):
    def function(x):
        hidden = ops.relu(x @ x) @ x + 1
        return hidden, ops.softmax(hidden * 2), ops.sum(hidden, 1)

    run, (x,) = graph.compile(function), native(randn((8, 8)), place)
    with tools.check_numerics() as numerics, tools.profile() as profile:
        run(x)
    assert numerics.ok
    assert "fused" in repr(profile.rows())
