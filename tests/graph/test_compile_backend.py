import gc
import subprocess
import sys
import weakref

import pytest
import torch
import torch.nn.functional as F

import phisdk
import phisdk.graph
from phisdk import errors
from support.programs import assert_close, compiled, randn


@pytest.fixture(params=["sim", "plain"])
def device(request, phi):
    return torch.device("cpu") if request.param == "plain" else phi(request.param)


def test_graph_breaks_and_gradients(device):
    def function(x, w):
        hidden = (x @ w).tanh()
        return (hidden * 2 if hidden.sum().item() > -99 else hidden).square().mean()

    inputs = [x.requires_grad_() for x in randn((3, 4), (4, 5))]
    given = [x.detach().to(device).requires_grad_() for x in inputs]
    got = torch.autograd.grad(compiled(function)(*given), given)
    assert_close(got, torch.autograd.grad(function(*inputs), inputs))


def test_writes_reach_the_callers_tensor_through_its_strides(device):
    def function(x):
        x[1:].mul_(2)
        return x.t(), x + 1

    (whole,) = randn((4, 6))
    given = whole.to(device, copy=True)
    results = compiled(function)(given[:, 1::2])
    assert_close([*results, given], [*function(whole[:, 1::2]), whole])
    results[0].zero_()
    assert not given.cpu()[:, 1::2].any()


def test_outputs_have_pytorchs_strides_and_are_never_overwritten(device):
    def function(x, q):
        y = x.relu()
        return y, y[:, 1], (x + 1).flip(0), x.sum(1).mT * 2, F.scaled_dot_product_attention(q, q, q)

    x, q = randn((2, 3, 4, 5), (1, 2, 3, 8))
    x = x.contiguous(memory_format=torch.channels_last)
    run, expected = compiled(function), function(x, q)
    first = run(x.to(device), q.to(device))
    run((x * 7).to(device), (q * 7).to(device))
    assert_close(first, expected)
    for mine, theirs in zip(first[:4], expected, strict=False):
        assert (mine.stride(), mine.storage_offset()) == (theirs.stride(), theirs.storage_offset())
    first[0].zero_()
    assert not first[1].cpu().any()


@torch.library.custom_op("phisdk_tests::halved", mutates_args=())
def halved(x: torch.Tensor) -> torch.Tensor:
    return x / 2


halved.register_fake(torch.empty_like)


def test_ops_outside_the_table_are_left_to_pytorch(device):
    def function(x):
        y = halved(x.sin()) + torch.linalg.inv(x @ x.mT + torch.eye(3, device=x.device))
        y = y.index_put([y > 0], y.sum())
        return y.as_strided((2, 2), (1, 2), 1) + x.as_strided((2,), (3,), 4)

    (x,) = randn((4, 3))
    run = compiled(function)
    for _ in range(2):
        assert_close(run(x.to(device)[1:]), function(x[1:]))


def test_forbidden_fallback_raises(phi):
    with phisdk.config(fallback="error"), pytest.raises(errors.FallbackError, match="tanh"):
        compiled(lambda x: x.tanh())(torch.ones(2, device=phi("sim_xpu")))


def test_dropout_is_seeded_fresh_and_the_same_in_backward(device):
    run, x = compiled(lambda x: F.dropout(x, 0.5)), torch.ones(400, device=device).requires_grad_()
    torch.manual_seed(1)
    first, second = run(x), run(x)
    torch.manual_seed(1)
    assert_close(run(x), first.cpu())
    assert not torch.equal(first, second)
    assert 150 < first.count_nonzero() < 250
    assert_close(torch.autograd.grad(first.sum(), x), [first.cpu()])


def test_autocast(device):
    def function(x, w):
        return F.scaled_dot_product_attention(x @ w, x, x)

    inputs = randn((1, 2, 4, 8), (8, 8))
    with torch.autocast(device.type, torch.bfloat16):
        result = compiled(function)(*(x.to(device) for x in inputs))
    assert result.dtype is torch.bfloat16
    assert_close(result, function(*inputs), 0.1)


def test_a_growing_cache_recompiles_only_the_ops_that_see_its_length(phi):
    def step(x, cache, w):
        cache = torch.cat([cache, (x @ w).tanh()])
        return (cache.mean(0, keepdim=True) @ w).sin() @ w, cache

    run, (x, cache, w) = compiled(step), randn((1, 4), (2, 4), (4, 4))
    mine = [t.to(phi("sim")) for t in (x, cache, w)]
    for _ in range(5):
        mine[:2], (x, cache) = run(*mine), step(x, cache, w)
    with phisdk.graph.explain() as explanation, torch.compiler.set_stance("fail_on_recompile"):
        for _ in range(6):
            mine[:2], (x, cache) = run(*mine), step(x, cache, w)
    assert_close(mine[:2], [x, cache])
    for program in explanation.programs:
        assert program.runs == 6 or not any("matmul" in step.op for step in program.steps)


def test_changing_batch_sizes_with_gradients(phi):
    def function(x, w):
        return (x.flatten(0, 1) @ w).softmax(0).view(len(x), -1)[:, 1:].square().sum() / len(x)

    run = compiled(function, dynamic=True)
    for rows in (2, 3, 5, 8, 3):
        inputs = [t.requires_grad_() for t in randn((rows, 3, 4), (4, 6))]
        given = [t.detach().to(phi("sim")).requires_grad_() for t in inputs]
        got = torch.autograd.grad(run(*given), given)
        assert_close(got, torch.autograd.grad(function(*inputs), inputs))


def test_weights_that_change_or_move_are_followed_and_never_held(device):
    model = torch.nn.Linear(3, 3, bias=False).to(device)
    run, x = compiled(lambda x: x @ model.weight.exp()), torch.ones(3, device=device)
    with torch.no_grad():
        run(x)
        model.weight.data.fill_(0)
        assert run(x).tolist() == [3, 3, 3]
        old = weakref.ref(model.weight.untyped_storage())
        model.weight.data = torch.full((3, 3), -torch.inf, device=device)
        gc.collect()
        assert old() is None
        assert run(x).tolist() == [0, 0, 0]


def test_a_bad_index_raises_on_the_path_of_cuda_tensors():
    pytest.importorskip("triton")
    run = compiled(lambda i, w: F.embedding(i, w) + 1, options={"place": "gpu_interp"})
    with pytest.raises(IndexError):
        run(torch.tensor([5]), torch.ones(3, 2))


@pytest.mark.parametrize("options", [{"plase": "cpu"}, {"place": "sim"}])
def test_bad_options_are_named(phi, options):
    with pytest.raises(Exception, match=r"only option is 'place'|cannot use the memory"):
        compiled(lambda x: x + 1, options=options)(torch.ones(1))


def test_a_graph_past_the_limit_is_refused_before_it_is_traced():
    from phisdk.torch.compile import backend

    graph = torch.fx.Graph()
    x = graph.placeholder("x")
    for _ in range(phisdk.graph.MAX_OPS):
        x = graph.create_node("call_function", torch.neg, (x,), name="n")
    module = torch.fx.GraphModule({}, torch.fx.Graph())
    vars(module)["_graph"] = graph
    with pytest.raises(errors.LimitError, match="at most 100,000 ops"):
        backend(module, [])


def test_plain_tensors_need_no_import_no_device_and_no_copy():
    script = """
import torch
x = torch.ones(3, requires_grad=True)
run = torch.compile(lambda x: (x * x).sum(), backend="phisdk")
run(x).backward()
import phisdk
with phisdk.trace() as trace:
    run(x)
assert x.grad.tolist() == [2, 2, 2] and trace.launches and not trace.bytes_moved
assert not hasattr(torch, "phi")
"""
    subprocess.run([sys.executable, "-c", script], check=True)
