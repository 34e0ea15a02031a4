"""A compiled function follows its scope and the registry as an eager call does."""

import numpy as np
import pytest
import torch

import phisdk
from phisdk import errors, graph, ops
from support.plugins import toy, view
from support.programs import compiled
from support.torch_device import each


@each(
    "cut",
    start=lambda x: x.view(-1)[:3],
    row=lambda x: x[1],
    column=lambda x: x[:, 1],
    repeated=lambda x: x[0, :1].expand(3),
)
def test_a_variable_that_was_a_slice_can_be_replaced(any_place, cut):
    whole = torch.arange(9.0).view(3, 3)
    scope = graph.Scope({"w": cut(phisdk.tensor(whole.numpy(), any_place))})
    run = graph.compile(lambda x: x * scope["w"] + scope["w"][-1], scope=scope)
    x = ops.ones(3, place=any_place)
    assert run(x).tolist() == (cut(whole) + cut(whole)[-1]).tolist()
    scope["w"] = phisdk.tensor([1.0, 10.0, 100.0], any_place)
    assert run(x).tolist() == [101, 110, 200]


@pytest.mark.parametrize(("name", "expected"), [("a", 4), ("b", -4)])
def test_variables_that_began_as_one_tensor_are_replaced_apart(any_place, name, expected):
    one = ops.ones(2, place=any_place)
    scope = graph.Scope({"a": one, "b": one})
    run = graph.compile(lambda x: x * (scope["a"] - scope["b"]), scope=scope)
    assert run(one).tolist() == [0, 0]
    scope[name] = one * 5
    assert run(one).tolist() == [expected] * 2


def test_a_write_to_one_name_shows_through_another_for_the_same_tensor():
    def function():
        ops.add_(scope["a"], 1)
        return scope["b"] * 2

    scope = graph.Scope(dict.fromkeys("ab", ops.zeros(2, place="sim")))
    assert graph.compile(function, scope=scope)().tolist() == [2, 2]


def test_a_tensor_that_the_function_holds_stands_for_the_variable_that_it_lies_in():
    whole = ops.arange(6.0, place="sim")
    first, second, rest = whole[:2], whole[2:4], whole[4:]
    scope = graph.Scope({"first": first, "second": second})
    run = graph.compile(lambda: first + second[1] + rest, scope=scope)
    assert run().tolist() == [7, 9]
    scope["second"] = phisdk.tensor([0.0, 100.0], "sim")
    assert run().tolist() == [104, 106]


def test_a_variable_may_have_the_name_of_a_parameter():
    scope, x = graph.Scope({"x": ops.ones(2, place="sim")}), ops.ones(2, place="sim")
    run = graph.compile(lambda x: x + scope["x"], scope=scope)
    assert run(x).tolist() == [2, 2]
    scope["x"] = x * 5
    assert run(x).tolist() == [6, 6]


def test_numbers_new_names_and_other_scopes_are_followed():
    x = ops.ones(1, place="sim")
    scope, other = graph.Scope({"rate": 2.0}), graph.Scope({"w": x * 10})
    run = graph.compile(
        lambda x: x * scope["rate"] + scope.get("bias", 0) + other["w"], scope=scope
    )
    assert run(x).item() == 12
    scope["rate"] = 3.0
    assert run(x).item() == 13
    scope["bias"] = x * 100
    assert run(x).item() == 113
    other["w"] = x * 20
    assert run(x).item() == 123


def test_a_recorded_program_refuses_a_number_that_has_changed():
    scope, x = graph.Scope({"rate": 2.0}), ops.ones(1, place="sim")
    executable = graph.Executable(graph.record(lambda x: x * scope["rate"], x, scope=scope))
    scope["rate"] = 3.0
    with pytest.raises(errors.InvalidArgumentError, match="another value of 'rate'"):
        executable(x)


def test_a_compiled_function_cannot_replace_a_variable():
    def step():
        scope["total"] = scope["total"] + 1

    scope = graph.Scope({"total": ops.ones(1, place="sim")})
    with pytest.raises(errors.PreconditionError, match="cannot replace or delete the variable"):
        graph.compile(step, scope=scope)()
    assert scope["total"].item() == 1


def through_compile(phi, x):
    run = graph.compile(ops.tanh)
    return lambda: run(x)


def through_executable(phi, x):
    executable = graph.Executable(graph.record(ops.tanh, x))
    return lambda: executable(x)[0]


def through_a_weight(phi, x):
    run = graph.compile(lambda: ops.copy(ops.tanh(x)[None].expand(2, 1))[0])
    return run


def through_torch(phi, x):
    run, given = compiled(lambda x: x.tanh()), torch.tensor(x.tolist()).to(phi("late"))
    return lambda: run(given).cpu()


@pytest.mark.parametrize(
    "prepare", [through_compile, through_executable, through_a_weight, through_torch]
)
def test_a_kernel_registered_after_compiling_is_used(phi, register, prepare):
    backend, calls = register(toy("late")), []
    run = prepare(phi, phisdk.tensor([0.5], "late"))
    assert run().tolist() == pytest.approx([np.tanh(0.5)])

    @backend.kernel(ops.tanh)
    def tanh(ctx, out, x):
        calls.append(ctx.op.name)
        view(out)[...] = np.tanh(view(x))

    assert run().tolist() == pytest.approx([np.tanh(0.5)])
    assert calls == ["tanh"]


def test_a_backend_registered_anew_replaces_the_old_one_in_a_program(register):
    def backend_that_gives(number):
        backend = toy("late")
        backend.kernel(ops.tanh)(lambda ctx, out, x: view(out).fill(number))
        return backend

    run = graph.compile(ops.tanh)
    for number in (1, 2):
        phisdk.unregister_backend("late")
        register(backend_that_gives(number))
        assert run(phisdk.tensor([0.0], "late")).tolist() == [number]


def test_a_compiler_registered_after_compiling_is_offered_the_program(register):
    backend, offered = register(toy("late")), []
    run, x = graph.compile(ops.tanh), phisdk.tensor([0.0], "late")
    run(x)
    backend.compiler(ops=[ops.tanh])(lambda ctx, program: offered.append(len(program)))
    assert (run(x).tolist(), offered) == ([0], [1])
