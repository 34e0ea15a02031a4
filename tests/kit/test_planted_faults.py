"""Each kind of fault that a plugin can cause, planted in one, and caught by the default checks."""

import re

import numpy as np
import pytest

import phisdk
from phisdk.plugin import DataLayout, host_view, ops
from phisdk.testing import Mismatch
from phisdk.testing.cases import DEFAULT_CHECKS
from phisdk.testing.suite import Suite
from support.plugins import Memory, toy, view

ANY = DataLayout.ANY
FAULTS = {}


def in_kernel(op, dtype, symptom, **options):
    """The decorated function makes a kernel, afresh each time, since some keep state."""

    def plant(make):
        def backend():
            made = toy()
            made.kernel(op, dtypes=[dtype], **options)(make())
            return made

        FAULTS[make.__name__] = backend, f"{op.__name__}/{dtype}", symptom

    return plant


def in_device(check, symptom):
    def plant(device):
        FAULTS[device.__name__] = lambda: toy(device=device), f"runtime/{check}", symptom

    return plant


def store(out, values):
    view(out)[...] = values


def as_dense(x):
    return host_view(x.handle, x.meta.view(x.shape), x.offset)


def flat(x, count):
    return x.handle[x.byte_offset :][: count * x.dtype.itemsize].view(x.dtype.numpy)


@in_kernel(ops.neg, "float32", "gapped out", layout=ANY)
def strided_write_lands_in_a_copy():
    return lambda ctx, out, x: np.negative(view(x).ravel(), out=view(out).reshape(-1))


@in_kernel(ops.neg, "float32", "gapped", layout=ANY)
def strided_read_assumes_dense():
    return lambda ctx, out, x: store(out, -as_dense(x))


@in_kernel(ops.neg, "float32", "shifted")
def read_ignores_the_offset():
    return lambda ctx, out, x: store(out, -host_view(x.handle, x.meta))


@in_kernel(ops.batch_norm_inference, "float32", "channels_last", layout=ANY)
def nhwc_read_as_nchw():
    def kernel(ctx, out, x, *parameters):
        data = as_dense(x) if x.layout is DataLayout.NHWC else view(x)
        parameters = [t if t is None else view(t) for t in parameters]
        store(out, ops.batch_norm_inference(data, *parameters).numpy())

    return kernel


@in_device("independence", "after writing to others")
class AllocationsAlias(Memory):
    def alloc(self, nbytes):
        return vars(self).setdefault(f"block {nbytes}", np.zeros(nbytes, np.uint8))


@in_kernel(ops.copy, "float32", "shares memory with x", layout=ANY)
def clone_is_an_alias():
    def kernel(ctx, out, x):
        if out.meta is x.meta and not ctx.has_out:
            out._storage, out.offset = x.storage, x.offset
        else:
            store(out, view(x))

    return kernel


@in_device("write_back", "x has a stray write|output: .* differ")
class WriteBackMissesTheOffset(Memory):
    def write(self, handle, offset, host):
        handle[: len(host)] = host


@in_kernel(ops.batch_norm_training, "float32", "running_mean: ")
def running_statistics_stay_behind():
    def kernel(ctx, out, mean, rstd, x, running_mean, running_var, weight, bias):
        given = (x, running_mean, running_var, weight, bias)
        copies = [t if t is None else phisdk.tensor(view(t)) for t in given]
        for target, result in zip((out, mean, rstd), ops.batch_norm_training(*copies), strict=True):
            store(target, result.numpy())

    return kernel


@in_kernel(ops.neg, "float32", "computes on the host")
def hidden_trip_to_the_cpu():
    return lambda ctx, out, x: ops.copy_(out, -x.numpy())


@in_kernel(ops.neg, "float32", "sample 3.*got nan")
def zero_d_output_unwritten():
    return lambda ctx, out, x: store(out, -view(x)) if x.ndim else None


def promotion_backend():
    """A formula kernel gets numbers as they are, and this one casts them to the tensor's type."""
    backend = toy()

    @backend.formulas(supports=lambda ctx: ctx.op.name == "clamp" and ctx.inputs[2] is None)
    def build(ctx):
        return lambda out, x, low, _: store(out, np.maximum(view(x), x.dtype.numpy.type(low)))

    return backend


FAULTS["number_takes_the_tensors_type"] = promotion_backend, "clamp/int32", "expected 0.1"


@in_kernel(ops.abs, "int32", "special values")
def integers_through_floats():
    return lambda ctx, out, x: store(out, np.abs(view(x).astype(np.float32)).astype(np.int64))


@in_kernel(ops.floor_divide, "int32", "differ")
def floor_division_truncates():
    return lambda ctx, out, x, y: store(out, np.trunc(view(x) / view(y)))


@in_kernel(ops.amax, "float32", "NaN.*expected nan")
def maximum_drops_nan():
    return lambda ctx, out, x: store(out, np.fmax.reduce(view(x), 1))


@in_kernel(ops.softmax, "float64", "large inputs.*got nan")
def softmax_overflows():
    return lambda ctx, out, x: store(out, np.exp(view(x)) / np.exp(view(x)).sum(1, keepdims=True))


@in_kernel(ops.cumsum, "float16", "differ")
def narrow_accumulator():
    return lambda ctx, out, x: store(out, np.cumsum(view(x), 1, np.float16))


@in_kernel(ops.matmul, "float32", "differ")
def silent_tf32():
    def rounded(x):
        return ((view(x).view(np.int32) + 0x1000) & ~0x1FFF).view(np.float32)

    return lambda ctx, out, a, b: store(out, rounded(a) @ rounded(b))


def grid(index, dim):
    positions = np.indices(index.shape, sparse=True)
    return (*positions[:dim], view(index), *positions[dim + 1 :])


@in_kernel(ops.scatter_, "float32", "x: .* differ")
def last_duplicate_wins():
    def kernel(ctx, x, index, source, *, dim, accumulate):
        at = grid(index, dim)
        view(x)[at] = view(source) + accumulate * view(x)[at]

    return kernel


@in_kernel(ops.gather, "float32", "an index too large.*raised nothing")
def index_is_not_checked():
    def kernel(ctx, out, x, index, *, dim):
        store(out, np.take_along_axis(view(x), view(index) % x.shape[dim], dim))

    return kernel


@in_kernel(ops.softmax, "float32", "batch of 65537")
def grid_stops_at_65535_rows():
    return lambda ctx, out, x: store(out[:65535], ops.softmax(view(x)[:65535]).numpy())


@in_kernel(ops.amax, "float32", "got 0, expected -")
def padding_joins_the_maximum():
    return lambda ctx, out, x: store(out, np.pad(view(x), [(0, 0), (0, -x.shape[1] % 16)]).max(1))


@in_kernel(ops.neg, "float32", "past a .*-byte output")
def tail_block_writes_past_the_end():
    def kernel(ctx, out, x):
        count = x.numel + -x.numel % 8
        np.negative(flat(x, count), out=flat(out, count))

    return kernel


@in_kernel(ops.neg, "float32", "in place")
def tuning_reruns_the_kernel():
    tuned = set()

    def kernel(ctx, out, x):
        for _ in range(1 if x.shape in tuned else 2):
            store(out, -view(x))
        tuned.add(x.shape)

    return kernel


@in_kernel(ops.exp, "float32", "x was changed")
def input_used_as_scratch():
    return lambda ctx, out, x: store(out, np.exp(view(x), out=view(x)))


@in_device("source_lifetime", "queues_writes")
class QueuedWriteOutlivesItsSource(Memory):
    def __init__(self, index):
        self.pending = []

    def write(self, *copy):
        self.pending.append(copy)

    def read(self, handle, offset, host):
        while self.pending:
            super().write(*self.pending.pop(0))
        super().read(handle, offset, host)


@in_device("round_trip", "read back")
class ReadOvertakesTheQueue(Memory):
    queues_writes = True

    def __init__(self, index):
        self.pending = []

    def write(self, *copy):
        self.pending.append(copy)

    def synchronize(self):
        while self.pending:
            super().write(*self.pending.pop(0))


@in_device("other_devices", "from toy:0 to toy:1")
class PeerCopyLosesTheOffset(Memory):
    count = classmethod(lambda cls: 2)

    def copy(self, handle, offset, peer, source, source_offset, nbytes):
        self.write(handle, offset, source[source_offset * (peer is self) :][:nbytes])
        return True


@in_kernel(ops.elu, "float32", "repeated")
def cache_forgets_an_attribute():
    first = {}

    def kernel(ctx, out, x, *, alpha):
        alpha = first.setdefault(x.shape, alpha)
        store(out, np.where(view(x) > 0, view(x), alpha * np.expm1(view(x))))

    return kernel


@in_kernel(ops.gelu, "float32", "sample 2")
def option_is_accepted_and_ignored():
    return lambda ctx, out, x, *, approximate: store(out, ops.gelu(view(x)).numpy())


@in_device("out_of_memory", "RuntimeError: driver error 2")
class OutOfMemoryIsObscure(Memory):
    def alloc(self, nbytes):
        if nbytes > 1 << 40:
            raise RuntimeError("driver error 2")
        return super().alloc(nbytes)


@in_device("leaks", "bytes in host memory")
class FreeDoesNothing(Memory):
    def free(self, handle):
        vars(self).setdefault("kept", []).append(handle)


@in_device("leaks", "out of memory")
class FreeKeepsTheAccount(Memory):
    capacity, used = 64 << 20, 0

    def alloc(self, nbytes):
        self.used += nbytes
        if self.used > self.capacity:
            raise MemoryError
        return super().alloc(nbytes)


@pytest.mark.filterwarnings("ignore::RuntimeWarning", "ignore::phisdk.FallbackWarning")
@pytest.mark.parametrize("fault", FAULTS)
def test_the_fault_is_caught_and_its_script_fails_too(fault, register):
    make, name, symptom = FAULTS[fault]
    register(make())
    result = Suite(phisdk.Place("toy"), DEFAULT_CHECKS).run(name, lambda case, script: None)
    assert result.status == "wrong"
    found = [f for f in result.failures if re.search(symptom, f"{f.case}: {f.message}")]
    assert found, [(f.case, f.message) for f in result.failures]

    phisdk.unregister_backend("toy")
    register(make())
    with pytest.raises((Mismatch, phisdk.errors.DeviceError, MemoryError)):
        exec(found[0].script, {})


@pytest.mark.slow
def test_32_bit_offsets_are_caught_on_request(register):
    class Lazy(Memory):
        def alloc(self, nbytes):
            return np.zeros(nbytes, np.uint8)

    backend = register(toy(device=Lazy))

    @backend.kernel(ops.add, layout=ANY)
    def add(ctx, out, x, y):
        wrapped = [host_view(t.handle, t.meta, t.offset % 2**31) for t in (x, y)]
        store(out, np.add(*wrapped))

    result = Suite(phisdk.Place("toy"), ["large"]).run("runtime/far_addresses", lambda *_: None)
    assert "an offset past 2**31" in result.failures[0].message
