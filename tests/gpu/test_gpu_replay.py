"""CUDA graph replay, on a GPU or against a stand-in for torch's graphs and streams."""

import contextlib
import types

import pytest

torch = pytest.importorskip("torch")

from torch.utils._python_dispatch import TorchDispatchMode

import phisdk
import phisdk.graph
from phisdk import ops
from support.interop import assert_matches, to_phisdk

CLOSE = {"rtol": 1e-4, "atol": 1e-4}
SIDE_STREAM = 9


class PrivatePool(TorchDispatchMode):
    """What a capture allocates stays the graph's, and torch may do nothing else meanwhile."""

    def __init__(self):
        super().__init__()
        self.kept = []

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        assert "empty" in function.__name__ or function.__name__.startswith("set_"), function
        self.kept.append(function(*args, **(kwargs or {})))
        return self.kept[-1]


def stand_in_for_cuda(driver):
    """As the real ones, these graphs hold addresses, and a capture runs nothing."""

    class Graph:
        def capture_begin(self, pool, capture_error_mode):
            assert driver.stream != 0, "the default stream cannot be captured"
            driver.capturing[driver.stream] = self.work = []
            self.memory = PrivatePool().__enter__()

        def capture_end(self):
            self.memory.__exit__(None, None, None)
            del driver.capturing[driver.stream]

        def replay(self):
            for kernel in self.work:
                kernel()

        def pool(self):
            return id(self)

    @contextlib.contextmanager
    def stream(side):
        previous, driver.stream = driver.stream, side
        yield
        driver.stream = previous

    return {
        "CUDAGraph": Graph,
        "Stream": lambda device=0: SIDE_STREAM,
        "stream": stream,
        "device": driver.on_device,
        "current_stream": lambda device: types.SimpleNamespace(cuda_stream=driver.stream),
        "is_current_stream_capturing": lambda: driver.stream in driver.capturing,
    }


@pytest.fixture(params=["stand_in", pytest.param("gpu", marks=pytest.mark.gpu)])
def place(request, kernels, planned_for, monkeypatch):
    from phisdk_gpu import capture

    capture._workshop.cache_clear()
    torch.manual_seed(0)
    if request.param == "gpu":
        yield request.getfixturevalue("gpu")
        return
    with (
        kernels.stand_in(execute=True) as machine,
        planned_for("capturing", machine, has_graphs=True) as name,
    ):
        for attribute, value in stand_in_for_cuda(machine.driver).items():
            monkeypatch.setattr(torch.cuda, attribute, value)
        yield name


@pytest.fixture
def replays(place, monkeypatch):
    """The graph of each replay so far."""
    graphs, replay = [], torch.cuda.CUDAGraph.replay
    monkeypatch.setattr(
        torch.cuda.CUDAGraph, "replay", lambda graph: (graphs.append(graph), replay(graph))
    )
    return graphs


def layers(x, weight):
    for _ in range(6):
        x = x @ weight
    return x


def weights():
    return torch.randn(16, 16) / 4


def test_results_follow_new_inputs_and_are_never_overwritten(place, replays):
    compiled, weight, inputs = phisdk.graph.compile(layers), weights(), torch.randn(8, 16, 16)
    ours, given = to_phisdk([weight, list(inputs)], place)
    results = [compiled(x, ours) for x in given]
    assert len(replays) == 5 and len(set(replays)) == 1
    for result, x in zip(results, inputs, strict=True):
        assert_matches(result, layers(x, weight), **CLOSE)


def test_a_weight_may_change_or_move_after_the_capture(place, replays):
    compiled, x, alive = phisdk.graph.compile(layers), torch.randn(16, 16), []
    ours, weight = to_phisdk([x, weights()], place)
    for step in range(14):
        values = weights()
        if step == 5:
            alive.append(weight)
            weight = ops.empty_like(weight)
        ops.copy_(weight, to_phisdk(values, place))
        alive.append(compiled(ours, weight))
        assert_matches(alive[-1], layers(x, values), **CLOSE)
    assert len(set(replays)) == 2


def accumulate(total, x, weight):
    ops.add_(total, layers(x, weight))


@pytest.mark.parametrize("totals", [1, 2])
def test_an_update_happens_once_a_call(place, replays, totals):
    compiled, x, weight = phisdk.graph.compile(accumulate), torch.randn(1, 16), weights()
    rows, ours = to_phisdk([x, weight], place)
    sums = ops.zeros((totals, 16, 32), place=place)
    for step in range(8):
        compiled(sums[step % totals, :, :16], ops.copy(rows).expand(16, 16), ours)
    expected = torch.zeros(totals, 16, 32)
    expected[..., :16] = 8 / totals * layers(x, weight)
    assert replays
    assert_matches(sums, expected, **CLOSE)


def look_up(index, weight):
    return layers(ops.embedding(index, weight), weight)


def test_a_bad_index_in_a_replay_raises(place, replays):
    compiled, (index, weight) = (
        phisdk.graph.compile(look_up),
        to_phisdk([torch.arange(16), weights()], place),
    )
    results = [compiled(index, weight) for _ in range(4)]
    results[-1].numpy()
    ops.add_(index, 1)
    with pytest.raises(IndexError, match="out of bounds"):
        compiled(index, weight).numpy()
    assert len(replays) == 2


def test_a_graph_is_not_replayed_under_another_setting(place, replays, monkeypatch):
    compiled, given = phisdk.graph.compile(layers), to_phisdk([weights(), weights()], place)
    results = [compiled(*given) for _ in range(4)]
    assert len(replays) == 1
    with phisdk.trace() as trace:
        results.append(compiled(*given))
    assert trace.launches["matmul"] == 6
    monkeypatch.setattr("phisdk_gpu.replay.tf32_allowed", lambda: True)
    results.append(compiled(*given))
    assert len(replays) == 1


def test_graphs_can_be_turned_off(place, replays, monkeypatch):
    monkeypatch.setenv("PHISDK_GPU_GRAPHS", "0")
    compiled, given = phisdk.graph.compile(layers), to_phisdk([weights(), weights()], place)
    assert len([compiled(*given) for _ in range(5)]) == 5 and not replays
