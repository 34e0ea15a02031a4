import gc
import threading

import numpy as np
import pytest
import torch

import phisdk
from phisdk import errors, graph, ops
from phisdk.core.derived import DERIVED
from phisdk.dispatch.discovery import get_runtime
from support.programs import assert_close, launched, native, randn


def test_a_program_prints_its_calls_and_runs_nothing():
    def layer(x, weight):
        return ops.relu(x @ weight.mT)[0]

    inputs = native(randn((2, 3), (4, 3)))
    with phisdk.trace() as trace:
        program = graph.record(layer, *inputs)
    assert not trace.launches
    assert str(program).splitlines() == [
        "x: float32[2, 3] on sim:0",
        "weight: float32[4, 3] on sim:0",
        "%0: float32[2, 4] = matmul(x, weight[3, 4])",
        "%1: float32[2, 4] = relu(%0)",
        "return %1[4]",
    ]


def test_a_scope_reads_from_its_parent_and_writes_to_itself():
    parent = graph.Scope({"a": 1, "b": 2})
    child = parent.child({"b": 3})
    child["c"] = 4
    assert (dict(child), dict(parent)) == ({"a": 1, "b": 3, "c": 4}, {"a": 1, "b": 2})
    assert "d" not in child
    with pytest.raises(phisdk.PhiError, match="no variable named 'd'"):
        child["d"]


def test_a_named_weight_is_looked_up_on_each_run():
    x, first, second = randn((3,), (3,), (3,))
    scope = graph.Scope({"w": native([first])[0]})
    run = graph.compile(lambda x: x * ops.exp(scope["w"]), scope=scope.child())
    assert_close(run(*native([x])), x * first.exp())
    scope["w"] = native([second])[0]
    assert_close(run(*native([x])), x * second.exp())
    scope["w"] = ops.zeros(4, place="sim")
    with pytest.raises(errors.InvalidArgumentError, match=r"recorded for w as float32\[3\]"):
        run(*native([x]))


def test_a_transformed_weight_is_kept_until_any_source_is_written():
    x, a, b = randn((8,), (8,), (8,))
    given, left, right = native([x, a, b])
    run = graph.compile(lambda x: x * ops.exp(left + right))
    run(given)
    with phisdk.trace() as trace:
        run(given)
    assert trace.launches == {"mul": 1}
    kept = DERIVED.nbytes
    for weight, twin in [(left, a), (right, b), (right, b)]:
        ops.add_(weight[2:], 1)
        twin[2:] += 1
        assert_close(run(given), x * (a + b).exp())
    assert DERIVED.nbytes <= kept


def test_a_weight_on_the_host_may_change_unseen():
    array = np.ones(3, np.float32)
    weight = phisdk.from_numpy(array)
    run = graph.compile(lambda x: x + weight * 2)
    x = ops.zeros(3, place="sim")
    run(x)
    array[:] = 5
    assert run(x).tolist() == [10, 10, 10]


def test_constants_common_ops_and_dead_ops_cost_no_launch():
    def function(x):
        ops.cumsum(x, 0)
        table = ops.cumsum(ops.arange(4.0, place="sim"), 0)
        return x @ x + x @ x + table

    (x,) = randn((4, 4))
    result, names = launched(graph.compile(function), *native([x]))
    assert_close(result, 2 * x @ x + torch.arange(4.0).cumsum(0))
    assert sum("matmul" in name for name in names) == 1
    assert "cumsum" not in names


def test_results_are_never_shared_between_calls_or_with_each_other():
    run = graph.compile(lambda x: (x + 1, x + 1, ops.ones(2, place="sim")))
    x = ops.zeros(2, place="sim")
    first = run(x)
    ops.add_(first[0], 5)
    ops.add_(first[2], 5)
    second = run(x + 1)
    assert [t.tolist() for t in (*first, *second)] == [
        [6, 6],
        [1, 1],
        [6, 6],
        *[[2, 2]] * 2,
        [1, 1],
    ]


def test_inputs_that_overlap_see_each_others_writes():
    def function(a, b):
        ops.add_(a, 1)
        return b * 2 + a

    x = ops.zeros(4, place="sim")
    assert graph.compile(function)(x[:3], x[1:]).tolist() == [3, 3, 1]


def test_each_run_draws_the_numbers_that_eager_calls_would():
    def function(x):
        return x + ops.uniform_(ops.empty_like(x)) * ops.normal_(ops.empty_like(x))

    x, draws = ops.zeros(50, place="sim"), []
    for run in (function, graph.compile(function)):
        ops.manual_seed(3)
        draws.append([run(x).numpy() for _ in range(2)])
    np.testing.assert_allclose(*draws, rtol=1e-5)
    assert not np.allclose(*draws[1])


@pytest.mark.parametrize("place", ["sim", "sim_xpu"])
def test_buffers_are_released_at_their_last_use(place):
    def function(x):
        for _ in range(30):
            x = x @ x
        return x

    x, run = ops.zeros((64, 64), place=place), graph.compile(function)
    run(x)
    gc.collect()
    get_runtime(place).reset_peak()
    before = phisdk.memory_stats(place).allocated
    run(x)
    stats = phisdk.memory_stats(place)
    assert stats.allocated == before
    assert stats.peak - before <= 3 * x.nbytes


@pytest.mark.parametrize("kind", ["launch", "alloc"])
def test_a_failed_run_leaks_nothing_and_the_next_works(kind):
    x, run = ops.ones((4, 4), place="sim_xpu"), graph.compile(lambda x: x @ x @ x @ x)
    gc.collect()
    before = phisdk.memory_stats("sim_xpu").allocated
    fault = phisdk.get_device("sim_xpu").inject(kind, after=1, times=9)
    with fault, pytest.raises(phisdk.PhiError, match=r"matmul|out of memory"):
        run(x)
    gc.collect()
    assert phisdk.memory_stats("sim_xpu").allocated == before
    assert run(x).tolist() == [[64] * 4] * 4


def test_threads_share_one_program():
    run, results = graph.compile(lambda x: ops.sum(x @ x + 1)), {}

    def work(n):
        results[n] = {run(ops.full((4, 4), float(n), place="sim")).item() for _ in range(50)}

    threads = [threading.Thread(target=work, args=(n,)) for n in range(4)]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()
    assert results == {n: {16 * (4 * n * n + 1)} for n in range(4)}


def test_a_program_that_never_ends_is_refused():
    def endless(x):
        while True:
            x = x + 1

    with pytest.raises(errors.LimitError, match="at most 100,000 ops"):
        graph.record(endless, ops.zeros(1))


def test_misuse_is_named():
    x = ops.zeros(1, place="sim")
    with pytest.raises(errors.PreconditionError, match="no data"):
        graph.compile(lambda x: x * x.item())(x)
    with pytest.raises(errors.DTypeError, match="takes tensors, not int"):
        graph.compile(lambda x: x)(3)
    with pytest.raises(errors.DTypeError, match="returns a tensor"):
        graph.compile(lambda x: {"x": x})(x)
    with pytest.raises(errors.InvalidArgumentError, match="recorded for x"):
        graph.Executable(graph.record(lambda x: -x, x))(x.to("cpu"))
