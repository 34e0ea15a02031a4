"""Checks on values raise by the next wait, eager and compiled."""

import numpy as np
import pytest

import phisdk
from phisdk import errors, graph, ops
from phisdk.ops import scalar as s


@pytest.fixture(params=["eager", "compiled"])
def run(request):
    def run(function, place, values):
        function = graph.compile(function) if request.param == "compiled" else function
        return function(phisdk.tensor(np.array(values, np.float32), place=place)).numpy()

    return run


def _root(x):
    return s.sqrt(s.checked(x, x >= 0, errors.OutOfRangeError, "a Negative root"))


def roots(x):
    return ops.fused(_root, x + 1) * 2


def guarded(x):
    ops.assert_all(x >= 0, "it is Negative")
    ops.assert_all(~(x >= 9), "it is too large", errors.OutOfRangeError)
    return x[0] * 2


def check_expression(run, place):
    np.testing.assert_allclose(run(roots, place, [[0, 3], [8, 15]]), [[2, 4], [6, 8]], rtol=1e-6)
    with pytest.raises(errors.OutOfRangeError, match="a Negative root"):
        run(roots, place, [[0, 3], [8, -2]])


def check_assertions(run, place):
    with pytest.raises(errors.InvalidArgumentError, match="it is Negative"):
        run(guarded, place, [[1, 2], [3, np.nan]])
    with pytest.raises(errors.OutOfRangeError, match="it is too large"):
        run(guarded, place, [[1, 2], [9, 4]])
    assert run(guarded, place, [[1, 2], [3, 4]]).tolist() == [2, 4]


@pytest.mark.parametrize("check", [check_expression, check_assertions])
def test_a_failed_check_raises_its_own_error(check, run, any_place):
    check(run, any_place)


@pytest.mark.parametrize("check", [check_expression, check_assertions])
def test_the_primitives_are_enough(check, run, primitives):
    with phisdk.config(fallback="error"):
        check(run, primitives)


def test_an_assertion_does_not_wait():
    ok = phisdk.tensor([True, False], place="sim")
    with phisdk.trace() as trace:
        ops.assert_all(ok, "not all")
    assert not trace.transfers
    with pytest.raises(errors.InvalidArgumentError, match="not all"):
        phisdk.synchronize("sim")


def test_nothing_fails_no_assertion():
    ops.assert_all(ops.empty((0, 3), "bool"), "never")
    with pytest.raises(errors.DTypeError, match="the condition"):
        ops.assert_all(ops.ones(2), "never")
