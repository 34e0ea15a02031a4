"""Generated kernels compile for each GPU, keep to their registers and move 128 bits at a time."""

import functools

import pytest

import phisdk
from phisdk import DataType, ops
from phisdk.dispatch.op import OPS
from phisdk.ops import scalar as s

pytest.importorskip("triton")

import numpy as np

from support.interop import to_phisdk

TARGETS = ["H100", *(pytest.param(name, marks=pytest.mark.slow) for name in ("A100", "MI300X"))]


@pytest.fixture
def compiled(request, kernels, planned_for, monkeypatch):
    """`compiled(call)` runs `call(place)` on the stand-in, and reports on the kernels it built."""
    plans, original = [], kernels.Plan.__init__

    def record(plan, *args, **options):
        original(plan, *args, **options)
        plans.append(plan)

    def reports(call):
        plans.clear()
        call(place)
        return [report for plan in plans for report in kernels.inspect_plan(plan)]

    monkeypatch.setattr(kernels.Plan, "__init__", record)
    with (
        kernels.stand_in(getattr(kernels, request.param)) as machine,
        planned_for("standing_in", machine) as place,
        phisdk.config(fallback="error"),
    ):
        yield reports


def _norm_backward(x, dy, weight):
    scaled = dy * weight
    return ((scaled - s.sum(scaled) / 4096 - x * s.sum(scaled * x) / 4096) * 0.5).to(x.dtype)


def _rows(place, new, width):
    return ops.fused(_norm_backward, new(512, width), new(512, width), new(width), axes=(1,))


STREAMING = {
    "add": lambda place, new: new(1024, 1024) + new(1024, 1024),
    "broadcast": lambda place, new: new(8, 128, 768) * new(768) + 1,
    "where": lambda place, new: ops.where(ops.empty((2**20,), "bool", place), new(2**20), 0.0),
    "gelu": lambda place, new: ops.gelu(new(2**20)),
    "square": lambda place, new: new(2**20) ** 2,
    "slice": lambda place, new: new(256, 3, 512)[:, 1].contiguous(),
    "transpose": lambda place, new: new(4, 512, 256).mT.contiguous(),
    "short rows": lambda place, new: _rows(place, new, 64),
    "whole rows": lambda place, new: _rows(place, new, 4096),
    "long rows": lambda place, new: _rows(place, new, 2**15),
    "argmax": lambda place, new: ops.argmax(new(512, 8192), 1),
    "total": lambda place, new: ops.sum(new(2**24)),
    "columns": lambda place, new: ops.sum(new(8192, 768), 0),
    "channels": lambda place, new: ops.var_mean(new(32, 64, 56, 56), (0, 2, 3)),
    "embedding": lambda place, new: ops.embedding(ops.empty(512, "int64", place), new(999, 768)),
    "cumsum": lambda place, new: ops.cumsum(new(4, 2**18), 1),
}


@pytest.mark.parametrize("compiled", TARGETS, indirect=True)
@pytest.mark.parametrize("dtype", ["bfloat16", pytest.param("float32", marks=pytest.mark.slow)])
@pytest.mark.parametrize("name", STREAMING)
def test_aligned_kernels_load_128_bits_and_do_not_spill(compiled, name, dtype):
    reports = compiled(
        lambda place: STREAMING[name](place, lambda *shape: ops.empty(shape, dtype, place))
    )
    assert reports[0].wide_loads
    for report in reports:
        assert report.fits and report.spilled_bytes == 0, report


def _ending(product, *operands):
    for operand in operands:
        product = product * s.sigmoid(product) + operand
    return s.erf(product)


@pytest.mark.slow
@pytest.mark.parametrize("machine", ["H100", "A100", "MI300X"])
@pytest.mark.parametrize("dtype", ["bfloat16", "float32"])
def test_the_largest_epilogue_fits_every_tiling(kernels, machine, dtype):
    from phisdk.dispatch.infer import infer
    from phisdk.triton.library import products
    from phisdk.triton.library.epilogue import epilogue_of

    machine, x = getattr(kernels, machine), ops.empty((4096, 4096), dtype)
    operands = [x] * products.MOST_OPERANDS
    arguments = {"a": x, "b": x, "bias": None, "operands": operands, "body": _ending}
    ctx = infer(ops.fused_matmul.op, arguments)
    square = products.spec(x.meta)
    specs = square, square, square.permute(1, 0)
    planner = functools.partial(kernels.plan_matmul, machine, *specs, epilogue=epilogue_of(ctx))
    faults = [
        (settings, report)
        for settings in planner().choice.problem.candidates(machine)
        for report in kernels.inspect_plan(planner(settings=settings))
        if not report.fits or (machine.is_hopper and report.spilled_bytes)
    ]
    assert faults == []


@pytest.mark.slow
@pytest.mark.parametrize("compiled", TARGETS, indirect=True)
@pytest.mark.parametrize(
    "name", [name for name, op in OPS.items() if op.samples and op.initializes]
)
def test_every_op_compiles(compiled, name):
    op, rng, ran = OPS[name], np.random.default_rng(0), 0

    def call(place):
        arguments = {k: to_phisdk(v, place) for k, v in op.samples[0].draw(op, dtype, rng).items()}
        op.function(**arguments, **{p.name: place for p in op.attrs if p.name == "place"})

    for dtype in map(DataType, ("bool", "int8", "int64", "bfloat16", "float64")):
        try:
            reports = compiled(call)
        except phisdk.errors.DTypeError:
            continue
        ran += 1
        # The maths library keeps a table on the stack to reduce huge angles; that is no spill.
        allowance = 40 * (name in ("sin", "cos", "tan", "lgamma", "random_normal"))
        for report in reports:
            assert report.fits and report.spilled_bytes <= allowance, (dtype, report)
    assert ran
