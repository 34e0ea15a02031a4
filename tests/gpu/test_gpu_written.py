"""Which written or vendor kernel takes a call, and that it gives PyTorch's result."""

import pytest

torch = pytest.importorskip("torch")

import phisdk
from phisdk import ops
from phisdk.ops import scalar as s
from support.interop import assert_matches, to_phisdk

F = torch.nn.functional
NARROW = {"rtol": 2e-2, "atol": 2e-2}
CLOSE = {"rtol": 1e-4, "atol": 1e-4}


def randn(*shape, dtype=torch.float32):
    return torch.randn(shape, generator=torch.Generator().manual_seed(sum(shape))).to(dtype)


def check(place, kernel, op, expected, *args, tolerance=CLOSE, **options):
    args = to_phisdk(list(args), place)
    assert phisdk.explain(op, *args, **options).as_dict()["kernel"] == kernel
    assert_matches(op(*args, **options), expected, **tolerance)


def test_small_products_run_our_kernels(place):
    a, b, bias = randn(9, 40), randn(40, 24), randn(24)
    check(place, "triton_matmul", ops.matmul, a @ b + bias, a, b, bias)
    x, weight = randn(2, 6, 7, 5), randn(24, 3, 3, 2)
    expected = F.conv2d(x, weight, bias, (2, 1), (1, 0), groups=2)
    check(place, "triton_conv2d", ops.conv2d, expected, x, weight, bias, (2, 1), (1, 0), groups=2)


def test_a_large_batch_of_tiny_matrices_shares_programs(place):
    a, b, bias = randn(300, 2, 3), randn(300, 3, 4), randn(4)
    check(place, "triton_generated", ops.matmul, a @ b + bias, a, b, bias)


def _ending(product, keep, scale, residual):
    return s.where(keep & (product < 9), -s.tanh(product) * scale, 0.5) + residual


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize(("m", "k"), [(1, 40), (9, 40), (3, 2500)])
def test_a_product_and_its_epilogue_are_one_kernel(place, dtype, m, k):
    a, b, bias = randn(m, k, dtype=dtype) / 8, randn(k, 24, dtype=dtype), randn(24, dtype=dtype)
    keep, scale, residual = operands = [randn(m, 1) < 1, randn(1), randn(m, 24, dtype=dtype)]
    product = a.float() @ b.float() + bias
    expected = (torch.where(keep & (product < 9), -product.tanh() * scale, 0.5) + residual).to(
        dtype
    )
    tolerance = CLOSE if dtype is torch.float32 else NARROW
    arguments = a, b, bias, operands, _ending
    check(place, "triton_matmul", ops.fused_matmul, expected, *arguments, tolerance=tolerance)


def _quotient(product, divisor):
    return product + s.floor_divide(7, divisor)


def test_an_epilogue_that_can_fail_runs_apart(place):
    a, divisor = to_phisdk([randn(4, 4), torch.tensor([1, 2, 0, 3])], place)
    with pytest.raises(ZeroDivisionError):
        ops.fused_matmul(a, a, None, [divisor], _quotient).numpy()


@pytest.mark.parametrize("dtype", [torch.complex64, torch.float8_e5m2])
def test_rare_dtypes_are_copied_on_the_device(place, dtype):
    x = randn(3, 4)
    ours = to_phisdk(x, place).astype(dtype).T.contiguous()
    assert_matches(ours.astype("float32"), torch.real(x.to(dtype).to(torch.complex64)).T)


@pytest.mark.parametrize(
    ("query", "key"),
    [((5, 8), (7, 8)), ((1, 1, 5, 8), (2, 3, 7, 8)), ((2, 3, 5, 8), (7, 8)), ((5, 8), (3, 7, 8))],
)
def test_attention_broadcasts(place, query, key):
    q, k, mask = randn(*query), randn(*key), randn(5, 7)
    expected = (q @ k.mT / 8**0.5 + mask).softmax(-1) @ (k + 1)
    check(place, "triton_attention", ops.scaled_dot_product_attention, expected, q, k, k + 1, mask)


def test_a_head_wider_than_a_tile_decomposes(place):
    q = randn(1, 2, 3, 300) / 4
    ours = to_phisdk(q, place)
    expected = F.scaled_dot_product_attention(q, q, q)
    assert_matches(ops.scaled_dot_product_attention(ours, ours, ours), expected, **CLOSE)


def test_a_norm_takes_mixed_dtypes_without_casting(place):
    x, weight = randn(3, 40, dtype=torch.bfloat16), randn(40)
    expected = F.layer_norm(x.float(), (40,), weight).bfloat16()
    check(place, "triton_norm", ops.layer_norm, expected, x, 40, weight, tolerance=NARROW)
    assert not phisdk.explain(ops.layer_norm, *to_phisdk([x, 40, weight], place)).transforms


def test_what_a_written_kernel_declines_is_generated(place):
    x = randn(5, 4, 6)
    ours = to_phisdk(x, place).mT
    assert "triton_generated" in str(phisdk.explain(ops.rms_norm, ours, (6, 4)))
    assert_matches(ops.rms_norm(ours, (6, 4)), F.rms_norm(x.mT, (6, 4), eps=1e-6), **CLOSE)


@pytest.fixture(params=["as_h100", pytest.param("gpu", marks=pytest.mark.gpu)])
def large(request):
    return request.getfixturevalue(request.param)


def test_large_products_go_to_the_vendor_whatever_autocast_says(large):
    a, b, bias = randn(400, 300) / 8, randn(300, 400), randn(400)
    x, weight = randn(2, 32, 16, 16) / 8, randn(400, 32, 3, 3)
    product, image = a @ b + bias, F.conv2d(x, weight, bias, padding=1)
    batched = a.expand(2, -1, -1), b.expand(2, -1, -1)
    products = torch.bmm(*batched)
    with torch.autocast("cuda" if large == "gpu" else "cpu", torch.bfloat16):
        check(large, "cublas_matmul", ops.matmul, product, a, b, bias)
        check(large, "cublas_matmul", ops.matmul, products, *batched)
        check(large, "cudnn_convolution", ops.conv2d, image, x, weight, bias, (1, 1), (1, 1))


def test_long_attention_goes_to_the_vendor(as_h100):
    q, k = randn(1, 2, 1024, 16, dtype=torch.bfloat16), randn(1, 1, 1024, 16, dtype=torch.bfloat16)
    options = {"is_causal": True, "enable_gqa": True}
    expected = F.scaled_dot_product_attention(q.float(), k.float(), k.float(), **options).bfloat16()
    attention = ops.scaled_dot_product_attention
    check(as_h100, "torch_attention", attention, expected, q, k, k, tolerance=NARROW, **options)


def test_a_measurement_overrules_the_rule(kernels, planned_for, tmp_path, monkeypatch):
    from phisdk_kernels.launch import choice, forget_plans

    monkeypatch.setenv("PHISDK_CACHE_DIR", str(tmp_path))
    machine, a = kernels.H100.interpreting(), randn(24, 24)
    problem, settings, *_ = kernels.plan_matmul(machine, *[kernels.Spec.of(a)] * 3).choice
    choice.save_records(machine, {choice.key_of(problem): choice.Record(settings, 90.0, 30.0)})
    forget_plans()
    with planned_for("measured", machine) as place:
        check(place, "cublas_matmul", ops.matmul, a @ a, a, a)
    forget_plans()
