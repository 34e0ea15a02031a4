"""Every op's own samples against PyTorch on the CPU, by each route that can run them."""

import numpy as np
import pytest

torch = pytest.importorskip("torch")

import phisdk
from phisdk import DataType
from phisdk.dispatch.op import OPS
from support.interop import assert_matches, to_phisdk, to_torch

F = torch.nn.functional


def _copy(x, dtype=None, layout=None, shape=None):
    x = torch.as_tensor(x)
    return x.expand(shape or x.shape).to(dtype or x.dtype)


def _along(function):
    def reduce(x, dim=None, keepdim=False):
        dims = range(x.ndim) if dim is None else np.atleast_1d(dim).tolist()
        rows = x.movedim(list(dims), list(range(len(dims)))).flatten(0, max(len(dims) - 1, 0))
        return function(rows, 0).reshape(x.sum(dim, keepdim).shape)

    return reduce


def _scatter(x, dim, index, source, accumulate=False):
    return (x.scatter_add_ if accumulate else x.scatter_)(dim, index, source)


def _batch_norm(x, running_mean=None, running_var=None, weight=None, bias=None):
    return torch.native_batch_norm(x, weight, bias, running_mean, running_var, True, 0.1, 1e-5)


def _shape(value):
    return (value,) if isinstance(value, int) else value


def _with_tensors(function):
    return lambda x, y: function(torch.as_tensor(x), torch.as_tensor(y))


REFERENCES = {
    "copy": _copy,
    "full": lambda shape, value, dtype: torch.full(shape, value, dtype=dtype),
    "iota": torch.arange,
    "progression": lambda n, start, step, dtype: (start + step * torch.arange(n)).to(dtype),
    "trunc_divide": lambda x, y: torch.div(x, y, rounding_mode="trunc"),
    "fmod": _with_tensors(torch.fmod),
    "maximum": _with_tensors(torch.maximum),
    "minimum": _with_tensors(torch.minimum),
    "atan2": _with_tensors(torch.atan2),
    "logical_and": _with_tensors(torch.logical_and),
    "logical_or": _with_tensors(torch.logical_or),
    "logical_xor": _with_tensors(torch.logical_xor),
    "gelu": lambda x, approximate="none": F.gelu(x, approximate=approximate),
    "amax": lambda x, dim, keepdim=False: x.amax(() if dim is None else dim, keepdim),
    "amin": lambda x, dim, keepdim=False: x.amin(() if dim is None else dim, keepdim),
    "any": _along(lambda x, dim: x.any(dim).bool()),
    "all": _along(lambda x, dim: x.all(dim).bool()),
    "prod": _along(torch.prod),
    "argmax": _along(torch.argmax),
    "argmin": _along(torch.argmin),
    "logsumexp": _along(torch.logsumexp),
    "var": lambda x, dim, keepdim=False: x.var(dim, keepdim=keepdim),
    "std": lambda x, dim, keepdim=False: x.std(dim, keepdim=keepdim),
    "var_mean": lambda x, dim, keepdim=False: torch.var_mean(x, dim, keepdim=keepdim),
    "vector_norm": torch.linalg.vector_norm,
    "layer_norm": lambda x, shape, *rest, **options: F.layer_norm(
        x, _shape(shape), *rest, **options
    ),
    "native_layer_norm": lambda x, shape, weight=None, bias=None, eps=1e-5: torch.native_layer_norm(
        x, _shape(shape), weight, bias, eps
    ),
    "rms_norm": lambda x, shape, weight=None, eps=1e-6: F.rms_norm(x, _shape(shape), weight, eps),
    "batch_norm_training": _batch_norm,
    "batch_norm_inference": F.batch_norm,
    "matmul": lambda a, b, bias=None: a @ b if bias is None else a @ b + bias,
    "scatter_": _scatter,
    "embedding": F.embedding,
    "argsort": lambda x, dim, descending=False: x.argsort(
        dim=dim, descending=descending, stable=True
    ),
    "sort": lambda x, dim, descending=False: tuple(
        x.sort(dim=dim, descending=descending, stable=True)
    ),
    "topk": lambda x, k, dim=-1, largest=True: tuple(
        t.narrow(dim, 0, k) for t in x.sort(dim=dim, descending=largest, stable=True)
    ),
    "pad": lambda x, widths, value=0: F.pad(x, widths, value=value),
    "flip": lambda x, dims: x.flip(_shape(dims)),
    "max_pool2d_with_indices": F.max_pool2d_with_indices,
}
DTYPES = [DataType(name) for name in ("bool", "int8", "int64", "bfloat16", "float32", "float64")]


def reference(name):
    """The function of this name in PyTorch. The other ops are checked through the ATen table."""
    if name.startswith("empty"):
        return None
    return REFERENCES.get(name) or getattr(torch, name, None) or getattr(F, name, None)


def widened(value):
    if isinstance(value, list):
        return [widened(item) for item in value]
    narrow = isinstance(value, torch.Tensor) and value.dtype is torch.bfloat16
    return value.float() if narrow else value


@pytest.mark.filterwarnings("ignore:.*degrees of freedom")
@pytest.mark.parametrize("place", ["cpu", "sim", "primitives"])
@pytest.mark.parametrize("name", [name for name in OPS if reference(name)])
def test_samples_match_torch(name, place, primitives):
    op, rng, compared = OPS[name], np.random.default_rng(0), 0
    for sample in op.samples:
        for dtype in DTYPES:
            drawn = sample.draw(op, dtype, rng)
            ours = {key: to_phisdk(value, place) for key, value in drawn.items()}
            if any(param.name == "place" for param in op.attrs):
                ours["place"] = place
            try:
                with phisdk.config(fallback="error"):
                    actual = op.function(**ours)
            except phisdk.errors.DTypeError:
                continue
            theirs = [widened(to_torch(value)) for value in drawn.values()]
            count = len(sample.args)
            options = dict(zip(list(drawn)[count:], theirs[count:], strict=True))
            try:
                expected = reference(name)(*theirs[:count], **options)
            except (RuntimeError, NotImplementedError):
                assert not dtype.is_float
                continue
            actual = actual if type(actual) is tuple else (actual,)
            expected = expected if isinstance(expected, tuple) else (expected,)
            for got, want in zip(actual, expected, strict=True):
                narrow = got.dtype is DataType.bfloat16
                tolerance = {"rtol": 1e-4, "atol": 1e-4} if got.dtype is DataType.float32 else {}
                tolerance = {"rtol": 2e-2, "atol": 5e-2} if narrow else tolerance
                assert_matches(got, want.bfloat16() if narrow else want, **tolerance)
            compared += 1
    assert compared
