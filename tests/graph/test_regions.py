import numpy as np
import pytest
import torch
import torch.nn.functional as F

import phisdk
from phisdk import errors, graph, ops
from phisdk.dispatch.op import OPS
from phisdk.plugin import default_launch, host_view, plan_workspace
from phisdk.testing.suite import Suite
from support.plugins import toy, view
from support.programs import assert_close, compiled, launched, native, randn

_NUMPY = {"matmul": np.matmul, "relu": lambda x: np.maximum(x, 0)}


def interpret(ctx, program):
    """A vendor's compiler, for a device that has no kernels."""
    workspace = plan_workspace(program)

    def launch(*tensors):
        memories = [x.handle[x.byte_offset :] for x in tensors]
        memories.append(np.empty(workspace.nbytes, np.uint8))

        def array(value):
            home, start = workspace.address(value)
            return host_view(memories[home][start:], value.meta)

        for node in program.nodes:
            array(node.outputs[0])[...] = _NUMPY[node.name](*map(array, node.reads))

    return launch


@pytest.fixture
def vendor(register):
    def make(compiler, **options):
        backend, offered = toy(), []

        @backend.compiler(**options)
        def compile_region(ctx, program):
            offered.append([node.name for node in program.nodes])
            return compiler(ctx, program)

        register(backend)
        return backend, offered

    return make


def network(x, library=ops):
    first = library.relu(x @ x.mT)
    apart = library.relu(x.mT @ x)
    return library.tanh(first) @ first, apart


def test_regions_are_the_largest_that_make_no_cycle(vendor):
    _, offered = vendor(interpret, ops=[ops.matmul, ops.relu])
    (x,) = randn((3, 5))
    with phisdk.trace() as trace:
        assert_close(graph.compile(network)(*native([x], "toy")), network(x, torch))
    assert offered == [["matmul", "relu", "matmul", "relu"], ["matmul"]]
    assert (trace.launches["region"], trace.fallbacks) == (2, {"tanh": 1})


def test_a_declined_region_runs_op_by_op(vendor):
    vendor(
        lambda ctx, program: (len(program) > 1 and interpret(ctx, program)) or None,
        ops=[ops.matmul, ops.relu],
    )
    (x,) = randn((3, 5))
    with phisdk.trace() as trace:
        assert_close(graph.compile(network)(*native([x], "toy")), network(x, torch))
    assert (trace.launches["region"], trace.fallbacks) == (1, {"tanh": 1, "matmul": 1})


@pytest.mark.parametrize("when", ["compiling", "running"])
def test_a_compilers_failure_is_the_sdks_error(vendor, when):
    def fail(*_):
        raise ValueError("out of tiles")

    vendor(fail if when == "compiling" else lambda *_: fail, ops=[ops.relu])
    with pytest.raises(errors.KernelError, match=r"region.*toy:0.*out of tiles"):
        graph.compile(ops.relu)(*native(randn((3,)), "toy"))


def test_a_compiler_of_any_op_can_wrap_the_default_launch(vendor):
    contexts = []
    backend, offered = vendor(lambda ctx, program: contexts.append(ctx) or default_launch(program))
    backend.kernel(ops.add)(lambda ctx, out, x, y: np.add(view(x), view(y), view(out)))

    def function(x, total):
        twice = x + x
        ops.add_(total, twice)
        return twice + total

    x, total = randn((4,), (4,))
    given = native([x, total], "toy")
    assert_close([graph.compile(function)(*given), given[1]], [total + 4 * x, total + 2 * x])
    assert offered == [["add"] * 3]
    assert (len(contexts[0].inputs), contexts[0].mutated) == (2, (0,))


def test_sim_replays_a_region_as_one_entry_of_its_queue():
    def function(x):
        return ops.cumsum(ops.softmax(x @ x) @ x, 0) @ x

    run, queue = graph.compile(function), phisdk.get_device("sim").queue
    for x in randn((4, 4), (4, 4)):
        given = native([x])
        phisdk.synchronize("sim")
        result = run(*given)
        assert [name for name, *_ in queue._work if name != "poisoning"] == ["a command list"]
        assert_close(result, ((x @ x).softmax(-1) @ x).cumsum(0) @ x)


def test_an_error_in_a_command_list_keeps_its_type_and_op():
    run = graph.compile(lambda index, table: ops.embedding(index + 1, table) + 1)
    with pytest.raises(IndexError, match="embedding"):
        run(phisdk.tensor([2], "sim"), ops.zeros((3, 2), place="sim")).numpy()


def test_a_workspace_never_overlaps_buffers_that_live_together():
    def function(x):
        wide = ops.cat([x, x, x])
        small = ops.sum(wide @ x, 0) + ops.cumsum(wide, 0)[0]
        return ops.cat([small * x] * 9), ops.exp(small)

    program = graph.record(function, ops.zeros((9, 9)))
    workspace, owners = plan_workspace(program), {}
    for node in program.nodes:
        for value in node.made:
            home, start = workspace.address(value)
            owners.update(((home, start + i), value.buffer) for i in range(value.meta.nbytes))
        for value in node.reads:
            home, start = workspace.address(value)
            ends = start, start + value.end - value.start - 1
            assert all(owners.get((home, at), value.buffer) is value.buffer for at in ends)
    assert workspace.nbytes < 2 * 3 * 9 * 9 * 4


def test_a_backend_registered_again_under_one_name_starts_afresh():
    for _ in range(2):
        phisdk.register_backend(toy())
        try:
            x = ops.ones(3, place="toy")
            result = graph.compile(lambda x: ops.tanh(x * 0) + x)(x)
            assert result.storage.runtime is x.storage.runtime
            assert result.tolist() == [1, 1, 1]
        finally:
            phisdk.unregister_backend("toy")


def test_a_compiler_of_constant_weights_never_runs_stale_ones(vendor):
    def build_in(ctx, program):
        values = {name: program.scope[name].numpy() for name in program.weights}

        def launch(out, *tensors):
            pairs = zip(program.inputs, tensors, strict=True)
            x, weight = (values[name] if name in values else view(t) for name, t in pairs)
            view(out)[...] = x @ weight

        return launch

    _, offered = vendor(build_in, ops=[ops.matmul], constant_weights=True)
    x, *weights = randn((2, 3), (3, 3), (3, 3))
    tensors, scope = native(weights, "toy"), graph.Scope()
    run = graph.compile(lambda x: x @ scope["weight"], scope=scope)
    for at in (0, 1, 0):
        scope["weight"] = tensors[at]
        assert_close(run(*native([x], "toy")), x @ weights[at])
    ops.copy_(tensors[0], tensors[1])
    assert_close(run(*native([x], "toy")), x @ weights[1])
    assert len(offered) == 3


def test_a_compiler_of_every_listed_op_is_never_left_a_fused_node(vendor, phi):
    def function(x, i):
        y = F.group_norm(F.mish(F.hardswish(x)), 2)
        return F.interpolate(y, scale_factor=2.0, mode="bilinear")[i, i]

    listed = [name for name in OPS if name != "fused"]
    _, offered = vendor(lambda ctx, program: default_launch(program), ops=listed)
    (x,), i = randn((2, 4, 3, 3)), torch.tensor([1, -2])
    result, launches = launched(compiled(function), x.to(phi("toy")), i.to(phi("toy")))
    assert_close(result, function(x, i))
    assert set(launches) == {"region"}
    assert not any("fused" in names for names in offered)


@pytest.mark.parametrize("fault", ["raises", "wrong", None])
@pytest.mark.parametrize("name", ["relu/float32", "runtime/programs"])
def test_the_kit_runs_a_compiler(vendor, name, fault):
    def compiler(ctx, program):
        if fault == "raises":
            raise ValueError("out of tiles")
        return (lambda out, *_: view(out).fill(7)) if fault else interpret(ctx, program)

    vendor(compiler, ops=[ops.relu])
    suite = Suite(phisdk.Place("toy"), ["samples", "compiled", "programs"])
    assert name in suite.names((), ["float32"] if "relu" in name else ())
    assert suite.run(name, lambda *_: None).ok == (fault is None)
