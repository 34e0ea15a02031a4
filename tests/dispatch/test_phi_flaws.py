"""Eleven ways in which PHI misbehaves, and phisdk does not."""

import numpy as np
import pytest

import phisdk
import phisdk.graph
from phisdk import DataLayout, DataType, errors, ops
from phisdk.plugin import Device
from support.plugins import Memory, toy, view


def test_1_a_plugin_without_copies_is_refused(register):
    class NoCopies(Device):
        alloc, free = Memory.alloc, Memory.free

    with pytest.raises(errors.PluginError, match="lacks the method read and write"):
        register(toy(device=NoCopies))


def test_2_in_place_fallback_keeps_aliases():
    a = phisdk.tensor([1.0, 2.0, 3.0], "sim")
    alias = a[1:]
    with phisdk.config(force_fallback=["add"]), phisdk.trace() as trace:
        ops.add_(a, a)
    assert (trace.fallbacks, alias.tolist()) == ({"add": 1}, [4.0, 6.0])


def test_3_fallback_is_announced_counted_and_downloads_once(register):
    register(toy("quiet"))
    x = phisdk.tensor(np.ones(100, np.float32), "quiet")
    with pytest.warns(phisdk.FallbackWarning, match="no kernel") as warned, phisdk.trace() as trace:
        ops.add(x, x)
        ops.add(x, x)
    assert (len(warned), trace.fallbacks) == (1, {"add": 2})
    assert trace.bytes_moved == 2 * (400 + 400)


def test_4_placement_ignores_argument_order():
    host, small, large = (ops.ones(n, place=p) for n, p in [(9, "cpu"), (1, "sim:0"), (2, "sim:1")])
    for parts, place in [([host, small], "sim:0"), ([small, large], "sim:1")]:
        assert str(ops.cat(parts).place) == str(ops.cat(parts[::-1]).place) == place
    assert str(ops.add(large[:1], small).place) == str(ops.add(small, large[:1]).place) == "sim:0"
    assert ops.add_(host, small) is host
    assert (str(host.place), host.tolist()) == ("cpu", [2.0] * 9)


def test_5_assign_value_checks_its_count_and_keeps_int64_exact(any_place):
    for values in ([1, 2, 3], [1] * 5):
        with pytest.raises(errors.InvalidArgumentError, match="needs 4 values"):
            ops.assign_value((2, 2), dtype="int64", values=values, place=any_place)
    made = ops.assign_value([2], dtype="int64", values=[2**53 + 1, -(2**63)], place=any_place)
    assert made.tolist() == [2**53 + 1, -(2**63)]


def test_6_matmul_promotes_as_add_does():
    a, b = ops.ones((2, 2), "float32", "sim"), ops.ones((2, 2), "float64", "sim")
    assert ops.matmul(a, b).dtype is ops.add(a, b).dtype is DataType.float64
    assert ops.matmul(a, b).tolist() == [[2, 2], [2, 2]]


def test_7_layout_chooses_between_kernels(register):
    backend, ran = register(toy()), []
    for layout in (DataLayout.NCHW, DataLayout.NHWC):

        @backend.kernel(ops.relu, layout=layout)
        def relu(ctx, out, x):
            ran.append(x.layout)
            view(out)[...] = np.maximum(view(x), 0)

    x = ops.ones((2, 3, 4, 5))
    for layout in (DataLayout.NHWC, DataLayout.NCHW):
        ops.relu(ops.copy(x, place="toy", layout=layout))
    assert ran == [DataLayout.NHWC, DataLayout.NCHW]


@pytest.mark.parametrize("mode", [lambda f: f, phisdk.graph.compile], ids=["eager", "compiled"])
def test_8_eager_and_compiled_calls_follow_the_same_rules(mode):
    run = mode(lambda x: ops.exp(x @ x))
    x = ops.zeros((2, 2), place="sim_xpu")
    for forced, fallen in [([], {"exp"}), (["matmul"], {"exp", "matmul"})]:
        with phisdk.config(fallback="allow", force_fallback=forced), phisdk.trace() as trace:
            result = run(x)
        assert (set(trace.fallbacks), result.place) == (fallen, x.place)
        assert result.tolist() == [[1, 1], [1, 1]]
    with phisdk.config(fallback="error"), pytest.raises(errors.FallbackError, match="exp"):
        run(x)


def test_9_a_warm_call_still_sees_new_placement_and_new_values():
    x, weight = ops.ones((1, 1, 2, 2), place="sim_xpu"), ops.ones((1, 1, 1, 1), place="sim_xpu")
    for _ in range(3):
        assert ops.conv2d(x, weight).numpy().sum() == 4
    assert ops.conv2d(x.to("cpu"), weight).numpy().sum() == 4
    ops.fill_(weight[0], 3)
    assert ops.conv2d(x, weight).numpy().sum() == 12


@pytest.mark.parametrize(
    ("place", "lacks"),
    [
        ("cpu", ()),
        ("gpu_interp", ()),
        ("sim_xpu", ("complex128", "float8_e4m3fn", "float8_e5m2")),
        ("sim", ("complex64", "complex128", "float8_e4m3fn", "float8_e5m2")),
    ],
)
@pytest.mark.parametrize("dtype", DataType, ids=str)
def test_10_creation_ops_share_one_dtype_table(place, lacks, dtype):
    if place == "gpu_interp":
        pytest.importorskip("triton")
    makers = [
        lambda: ops.empty((2,), dtype=dtype, place=place),
        lambda: ops.empty_like(ops.empty((2,), dtype), place=place),
        lambda: ops.assign_value((2,), dtype=dtype, values=[1, 0], place=place),
    ]
    for make in makers:
        if dtype.name in lacks:
            with pytest.raises(errors.DTypeError, match=f"cannot store {dtype}; it stores bool, "):
                make()
        else:
            assert (make().dtype, make().place) == (dtype, phisdk.Place(place))
    if dtype.name not in lacks:
        assert makers[-1]().tolist() == [1, 0]


def test_11_a_failed_start_is_an_error_and_any_version_skew_is_caught(register):
    class Exits(Memory):
        def __init__(self, index):
            raise SystemExit("no licence")

    register(toy(device=Exits))
    with pytest.raises(errors.UnavailableError, match="no licence"):
        ops.empty(1, place="toy")
    with pytest.raises(errors.PluginError, match="API 2, and this phisdk has API 1"):
        register(toy("skewed", api=2))
    assert ops.ones(1, place="sim").item() == 1
