"""Per-argument definitions, the order of transforms, kept weights and write-back."""

import gc

import numpy as np
import pytest

import phisdk
from phisdk import DataLayout, DataType, KernelKey, Tensor, errors, ops
from phisdk.core.derived import DERIVED
from phisdk.plugin import ANY, Arg, BlockedFormat
from support.plugins import Memory, toy, view

VALUES = np.arange(120, dtype=np.float32).reshape(2, 3, 4, 5)


def moved(work):
    with phisdk.trace() as trace:
        work()
    return trace.bytes_moved


def test_nothing_to_do_returns_the_same_object():
    x = phisdk.tensor(VALUES, "sim:1")
    assert phisdk.prepare_data(x, KernelKey("sim", DataLayout.NCHW, DataType.float32)) is x
    assert phisdk.prepare_data(x, Arg(ANY, ANY, ANY)) is x


def test_lists_optionals_and_uninitialised_inputs():
    x = phisdk.tensor(VALUES)
    blank = Tensor.placeholder(x.meta, x.storage.runtime)
    with phisdk.trace() as trace:
        first, absent, second, untouched = phisdk.prepare_data(
            [x, None, x, blank], KernelKey("sim", "nhwc", "float16")
        )
    assert first is second and absent is None and untouched is blank
    assert (first.layout, first.tolist()) == (DataLayout.NHWC, VALUES.tolist())
    assert trace.bytes_moved == VALUES.size * 2


def test_casts_narrow_before_a_transfer_and_widen_after():
    wide, narrow = phisdk.tensor(VALUES, "sim", "float64"), phisdk.tensor(VALUES, "sim", "int8")
    assert moved(lambda: wide.to("cpu", "int8")) == VALUES.size
    assert moved(lambda: narrow.to("cpu", "float64")) == VALUES.size
    assert moved(lambda: narrow[..., 0].to("sim:1")) == VALUES.size // 5


def test_metadata_only_inputs_never_move():
    x = phisdk.tensor(VALUES, "sim")
    assert moved(lambda: ops.empty_like(x, place="cpu")) == 0


def test_a_direct_copy_is_used_when_offered_and_the_host_otherwise(register):
    calls = []

    class Peer(Memory):
        def copy(self, handle, offset, peer, source, source_offset, nbytes):
            calls.append(type(peer).__name__)
            if isinstance(peer, Memory):
                self.write(handle, offset, source[source_offset : source_offset + nbytes])
            return isinstance(peer, Memory)

    register(toy())
    register(toy("peer", Peer))
    for origin in ("toy", "sim"):
        assert phisdk.tensor(VALUES, origin)[1].to("peer").tolist() == VALUES[1].tolist()
    assert calls == ["Memory", "SimDevice"]


def test_each_argument_gets_its_own_definition(register):
    backend, seen = register(toy()), {}

    def small_biases_stay(ctx, name):
        return Arg(backend=ANY) if name == "bias" and ctx.input(name).numel < 4 else None

    definitions = {"a": Arg(layout=ANY), "b": Arg(backend="cpu", dtype="float64")}

    @backend.kernel(ops.matmul, args=definitions, arg_for=small_biases_stay)
    def matmul(ctx, out, a, b, bias):
        seen.update(a=a.is_contiguous, b=(str(b.place), b.dtype), bias=str(bias.place))
        view(out)[...] = view(a) @ b.numpy() + bias.numpy()

    a, b = phisdk.tensor(VALUES[0, 0], "toy").mT, phisdk.tensor(VALUES[0, 1], "toy")
    for width, place in [(3, "cpu"), (5, "toy:0")]:
        result = ops.matmul(a, b[:, :width], ops.ones(width))
        assert result.tolist() == (VALUES[0, 0].T @ VALUES[0, 1, :, :width] + 1).tolist()
        assert seen == {"a": False, "b": ("cpu", DataType.float64), "bias": place}


def test_a_private_format_is_never_seen_and_is_written_back(register):
    backend = register(toy())
    backwards = BlockedFormat(
        "backwards", lambda x: x.ravel()[::-1], lambda p, s: p[::-1].reshape(s)
    )

    @backend.kernel(ops.neg, args={"x": Arg(format=backwards), "out": Arg(format=backwards)})
    def neg(ctx, out, x):
        assert view(x)[0] == 119
        view(out)[...] = -view(x)

    x = phisdk.tensor(VALUES, "toy")
    alias = x[1]
    assert ops.neg(x).tolist() == (-VALUES).tolist()
    ops.neg_(x)
    assert alias.tolist() == (-VALUES[1]).tolist()


def test_a_packed_weight_is_kept_until_written_or_freed(monkeypatch):
    gc.collect()
    x, weight = phisdk.tensor(VALUES, "sim_xpu"), ops.ones((7, 3, 1, 1), place="sim_xpu")
    before = DERIVED.nbytes

    def convolve():
        return moved(lambda: ops.conv2d(x, weight))

    assert convolve() > 0 == convolve()
    ops.zero_(weight[0])
    assert convolve() > 0 == convolve()
    assert DERIVED.nbytes == before + 16 * 3 * 4
    weight = ops.ones((7, 3, 1, 1), place="sim_xpu")
    assert DERIVED.nbytes == before
    monkeypatch.setattr(DERIVED, "limit", 10)
    assert convolve() == convolve() > 0


@pytest.mark.parametrize("forced", [[], ["*"]])
def test_outputs_land_in_their_own_storage_after_a_transfer_and_a_cast(forced):
    table = ops.zeros((2, 3), "float64", "sim_xpu")
    outs = (table[:, 0], table[:, 2])
    with phisdk.config(fallback="allow", force_fallback=forced):
        ops.var_mean(phisdk.tensor([[1.0, 3.0], [2.0, 8.0]], "sim:1"), 1, out=outs)
    assert table.tolist() == [[2, 0, 2], [18, 0, 5]]


def test_overlapping_writes_are_refused_as_pytorch_refuses_them(any_place):
    x = ops.arange(6.0, place=any_place)
    with pytest.raises(errors.OverlapError):
        ops.add_(x[1:], x[:-1])
    with pytest.raises(errors.OverlapError):
        ops.add_(x[:1].expand(3), 1)
    assert x.tolist() == [0, 1, 2, 3, 4, 5]
    ops.add_(x[::2], x[1::2])
    assert x.tolist() == [1, 1, 5, 3, 9, 5]
    square = x[:4].view(2, 2)
    assert ops.matmul(square, square, out=square).tolist() == [[6, 4], [20, 14]]


def test_overlap_is_found_between_long_lists():
    def tensors():
        return [ops.ones(4, place="sim") for _ in range(9)]

    memory, parameters, grads = ops.ones(5, place="sim"), tensors(), tensors()
    parameters[7], grads[2] = memory[1:], memory[:4]
    steps = [ops.ones((), place="sim") for _ in range(9)]
    with pytest.raises(phisdk.errors.OverlapError):
        ops.adamw_(parameters, grads, tensors(), tensors(), steps)
    assert memory.tolist() == [1] * 5
