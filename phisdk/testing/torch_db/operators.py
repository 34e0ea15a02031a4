"""One entry of PyTorch's op database on a device, against the same entry on the CPU."""

from __future__ import annotations

import itertools
import warnings
from collections.abc import Callable
from typing import Any

import torch
from torch.testing._internal.common_methods_invocations import op_db
from torch.testing._internal.common_utils import noncontiguous_like
from torch.utils._pytree import tree_leaves, tree_map

ENTRIES = op_db
TOLERANCES = {
    torch.float16: (4e-3, 1e-3),
    torch.bfloat16: (3e-2, 1e-2),
    torch.float32: (1e-4, 2e-5),
    torch.complex64: (1e-4, 2e-5),
    torch.float64: (1e-7, 1e-7),
    torch.complex128: (1e-7, 1e-7),
}
# Only the shape, dtype and strides of these can agree with the CPU's.
UNDEFINED = {
    "empty", "empty_like", "empty_permuted", "empty_strided", "new_empty", "new_empty_strided",
    "bernoulli", "cauchy", "exponential", "geometric", "log_normal", "multinomial", "normal",
    "rand_like", "randint", "randint_like", "randn", "randn_like", "uniform", "pca_lowrank",
    "svd_lowrank", "nn.functional.alpha_dropout", "nn.functional.dropout",
    "nn.functional.dropout2d", "nn.functional.dropout3d", "nn.functional.feature_alpha_dropout",
    "nn.functional.fractional_max_pool2d", "nn.functional.fractional_max_pool3d",
    "nn.functional.rrelu",
}  # fmt: skip
# Which of several equal values these name is not defined.
TIES = {"sort", "topk", "kthvalue", "median", "nanmedian", "mode", "argsort"}


class Mismatch(Exception):
    """The device gave an answer, and it is not the CPU's."""

    kind = "wrong"


class StrideMismatch(Mismatch):
    kind = "strides"


class WiderResult(Mismatch):
    """The right values, in float32 where the CPU rounds them to a narrow float."""

    kind = "wider"


class Incomparable(Exception):
    """The CPU itself cannot run this sample."""


def is_plain(tensor: torch.Tensor) -> bool:
    return tensor.layout is torch.strided and tensor.is_cpu


def replica(value: Any, device: torch.device) -> Any:
    """A copy on `device`, with the same strides in the same surrounding storage."""
    if isinstance(value, torch.device) or (isinstance(value, str) and value == "cpu"):
        return device
    if not isinstance(value, torch.Tensor):
        return value
    if not is_plain(value):
        raise Incomparable("the input is sparse or has no data")
    plain = value.detach().resolve_conj().resolve_neg()
    whole = plain.as_strided((plain.untyped_storage().nbytes() // plain.itemsize,), (1,), 0)
    made = whole.to(device, copy=True).as_strided(
        plain.shape, plain.stride(), plain.storage_offset()
    )
    return made.detach().requires_grad_(value.requires_grad)


def arguments_on(entry: Any, sample: Any, device: torch.device) -> tuple[list[Any], dict[str, Any]]:
    args, kwargs = tree_map(
        lambda x: replica(x, device), ([sample.input, *sample.args], sample.kwargs)
    )
    # As on any accelerator, these stay on the CPU.
    if entry.name == "tensor_split":
        args[1:] = sample.args
    if "device" in kwargs or entry.is_factory_function:
        kwargs["device"] = device
    return args, kwargs


def tensors(tree: Any) -> list[torch.Tensor]:
    return [leaf for leaf in tree_leaves(tree) if isinstance(leaf, torch.Tensor)]


def call_function(entry: Any, args: list[Any], kwargs: dict[str, Any]) -> Any:
    return entry.op(*args, **kwargs)


def call_in_place(entry: Any, args: list[Any], kwargs: dict[str, Any]) -> Any:
    return entry.inplace_variant(*args, **kwargs)


def call_with_out(entry: Any, args: list[Any], kwargs: dict[str, Any]) -> list[torch.Tensor]:
    """Into outputs that have gaps between their elements."""
    made = entry.op(*args, **kwargs)
    if not all(isinstance(leaf, torch.Tensor) for leaf in tree_leaves(made)):
        raise Incomparable("a result is not a tensor")
    outs = [t.new_zeros((*t.shape, 2))[..., 1] for t in tensors(made)]
    entry.op(*args, **kwargs, out=outs[0] if isinstance(made, torch.Tensor) else tuple(outs))
    return outs


def gradients_of(results: Any, arguments: Any, **options: Any) -> list[torch.Tensor]:
    inputs, outputs = ([t for t in tensors(x) if t.requires_grad] for x in (arguments, results))
    if not inputs or not outputs:
        raise Incomparable("nothing is differentiable")
    seeded = torch.Generator().manual_seed(0)
    upstream = [
        torch.rand(t.shape, generator=seeded).add(0.5).to(t.device, t.dtype) for t in outputs
    ]
    found = torch.autograd.grad(outputs, inputs, upstream, allow_unused=True, **options)
    return [torch.zeros_like(x) if g is None else g for x, g in zip(inputs, found, strict=True)]


def call_backward(
    entry: Any, args: list[Any], kwargs: dict[str, Any], **options: Any
) -> list[torch.Tensor]:
    return gradients_of(entry.op(*args, **kwargs), (args, kwargs), **options)


def call_backward_twice(entry: Any, args: list[Any], kwargs: dict[str, Any]) -> list[torch.Tensor]:
    """As a gradient penalty does."""
    return gradients_of(call_backward(entry, args, kwargs, create_graph=True), (args, kwargs))


CALLS = {
    "values": call_function,
    "noncontiguous": call_function,
    "permuted": call_function,
    "extremes": call_function,
    "gradients": call_backward,
    "permuted-gradients": call_backward,
    "second-gradients": call_backward_twice,
    "in-place": call_in_place,
    "out": call_with_out,
}


def channels_last(x: torch.Tensor) -> torch.Tensor:
    """The second dimension innermost, or for a matrix the first."""
    if x.ndim < 2:
        return x
    dim = min(1, x.ndim - 2)
    return x.movedim(dim, -1).contiguous().movedim(-1, dim)


CHANGES = {
    "noncontiguous": noncontiguous_like,
    "permuted": channels_last,
    "permuted-gradients": channels_last,
}


def changed(sample: Any, change: Callable[[torch.Tensor], torch.Tensor]) -> Any:
    def apply(x: Any) -> Any:
        if not isinstance(x, torch.Tensor) or not is_plain(x):
            return x
        return change(x.detach()).requires_grad_(x.requires_grad)

    return sample.transform(apply)


def is_small(sample: Any) -> bool:
    return all(t.numel() <= 2**16 for t in tensors((sample.input, sample.args)))


def samples_of(entry: Any, dtype: torch.dtype, mode: str, limit: int) -> list[Any]:
    differentiable = entry.supports_autograd and dtype in entry.supported_backward_dtypes("cpu")
    offered = {
        "gradients": differentiable,
        "permuted-gradients": differentiable,
        "second-gradients": differentiable and entry.supports_gradgrad,
        "extremes": entry.reference_inputs_func,
        "in-place": entry.inplace_variant,
        "out": entry.supports_out,
        "errors": entry.error_inputs_func,
    }
    if dtype not in entry.supported_dtypes("cpu") or not offered.get(mode, True):
        return []
    torch.manual_seed(0)
    if mode == "errors":
        return [case.sample_input for case in entry.error_inputs("cpu")]
    inputs = entry.reference_inputs if mode == "extremes" else entry.sample_inputs
    samples = list(inputs("cpu", dtype, requires_grad=mode.endswith("gradients")))
    samples = [s for s in samples if mode != "extremes" or is_small(s)]
    samples = samples[:: -(-len(samples) // limit) or 1] if limit else samples
    # Strides that an argument spells out mean something else in another layout.
    if mode not in CHANGES or entry.name.startswith("as_strided"):
        return samples
    return [changed(sample, CHANGES[mode]) for sample in samples]


def is_random(entry: Any, sample: Any) -> bool:
    if entry.name == "nn.functional.multi_head_attention_forward":
        return sample.args[9] > 0
    return entry.name in UNDEFINED or sample.kwargs.get("dropout_p", 0) > 0


def in_float64(value: Any) -> Any:
    narrow = (torch.float16, torch.bfloat16, torch.float32)
    if isinstance(value, torch.Tensor) and value.dtype in narrow:
        return value.detach().double().requires_grad_(value.requires_grad)
    return torch.float64 if isinstance(value, torch.dtype) and value in narrow else value


def compare_values(
    got: torch.Tensor, want: torch.Tensor, exact: Callable[..., torch.Tensor | None]
) -> None:
    """Close to the CPU, or else no further from the float64 result than the CPU is."""
    rtol, atol = TOLERANCES.get(want.dtype, (0, 0))
    try:
        torch.testing.assert_close(got, want, rtol=rtol, atol=atol, equal_nan=True)
    except AssertionError as error:
        truth = exact() if want.is_floating_point() else None
        if truth is not None and truth.shape == want.shape:
            slack = 2 * (want.double() - truth).abs().nan_to_num(0, 0).max().item()
            near = torch.isclose(got.double(), truth.double(), rtol, atol + slack, equal_nan=True)
            if (near | torch.isclose(got, want, rtol, atol, equal_nan=True)).all():
                return
        raise Mismatch(" ".join(str(error).split())) from None


def significant_strides(tensor: torch.Tensor) -> list[int]:
    pairs = zip(tensor.shape, tensor.stride(), strict=True)
    return [step for size, step in pairs if size > 1 and tensor.numel()]


def resolve_ties(entry: Any, sample: Any, results: Any) -> list[torch.Tensor]:
    """Replace positions by the values at them, and an undefined order by a sorted one."""
    x, found = sample.input.detach(), list(results)
    if not x.numel() or not x.ndim or found[-1].dtype is not torch.int64:
        return found
    if len(found) == 1 and entry.name != "argsort":
        return found
    rest = sample.args[entry.name in ("topk", "kthvalue") :]
    dim = sample.kwargs.get("dim", rest[0] if rest else -1)
    positions = found[-1].cpu()
    found[-1] = x.gather(dim, positions if positions.ndim == x.ndim else positions.unsqueeze(dim))
    unsorted = entry.name == "topk" and len(rest) == 3 and not rest[2]
    return [t.cpu().sort(dim).values for t in found] if unsorted else found


def narrowed(got: torch.Tensor, want: torch.Tensor) -> torch.dtype:
    is_wider = got.dtype is torch.float32 and want.dtype in (torch.float16, torch.bfloat16)
    return want.dtype if is_wider else got.dtype


def compare(
    entry: Any,
    sample: Any,
    mode: str,
    actual: Any,
    expected: Any,
    exact: Callable[..., torch.Tensor | None],
) -> None:
    """`actual` and `expected` are each (results, arguments after the call)."""
    ours, theirs = tree_leaves(actual[0]), tree_leaves(expected[0])
    if len(ours) != len(theirs):
        raise Mismatch(f"{len(ours)} results, not {len(theirs)}")
    for got, want in zip(ours, theirs, strict=True):
        if not isinstance(want, torch.Tensor):
            if got != want and repr(got) != repr(want):
                raise Mismatch(f"{got!r}, not {want!r}")
        elif (got.shape, narrowed(got, want), got.layout) != (want.shape, want.dtype, want.layout):
            raise Mismatch(f"{got.dtype} {list(got.shape)}, not {want.dtype} {list(want.shape)}")
        elif got.is_cpu and tensors(actual[1]) and entry.name not in ("to", "cpu"):
            raise Mismatch("a result is on the CPU")
    forward = not mode.endswith("gradients")
    pairs = list(zip(tensors(actual[0]), tensors(expected[0]), strict=True))
    if not is_random(entry, sample):
        values = [tensors(actual[0]), tensors(expected[0])]
        if entry.name in TIES and forward and not sample.kwargs.get("stable"):
            values = [resolve_ties(entry, sample, side) for side in values]
        values = [
            side + tensors(run[1]) for side, run in zip(values, (actual, expected), strict=True)
        ]
        for i, (got, want) in enumerate(zip(*values, strict=True)):
            got = got.detach().cpu().to(narrowed(got, want))
            compare_values(got, want.detach(), lambda i=i: exact(i))
    if any(got.dtype != want.dtype for got, want in pairs):
        raise WiderResult(f"dtypes {[got.dtype for got, _ in pairs]}")
    for got, want in pairs if forward else ():
        if want.layout is torch.strided and significant_strides(got) != significant_strides(want):
            raise StrideMismatch(f"strides {got.stride()}, not {want.stride()}")


def check_error(entry: Any, sample: Any, device: torch.device) -> None:
    """The device must raise what the CPU raises."""
    try:
        entry.op(sample.input, *sample.args, **sample.kwargs)
    except Exception as error:
        expected = error
    else:
        raise Incomparable("the CPU raises nothing")
    given = tensors((sample.input, sample.args, sample.kwargs))
    storages = [t.untyped_storage().data_ptr() for t in given if t.numel()]
    if len(set(storages)) < len(storages):
        raise Incomparable("the arguments overlap")
    args, kwargs = arguments_on(entry, sample, device)
    try:
        [t.cpu() for t in tensors((entry.op(*args, **kwargs), args))]
    except type(expected):
        return
    except Exception as error:
        raise Mismatch(f"{type(error).__name__} ({error}), not {expected!r}") from None
    raise Mismatch(f"no error, where the CPU raises {expected!r}")


def check(entry: Any, sample: Any, mode: str, device: torch.device) -> None:
    """Raises `Mismatch`, `Incomparable` or the device's own error unless the sample is right."""
    warnings.simplefilter("ignore")
    if mode == "errors":
        return check_error(entry, sample, device)
    call, reference = CALLS[mode], arguments_on(entry, sample, torch.device("cpu"))
    try:
        expected = call(entry, *reference), reference
    except Exception as error:
        raise Incomparable(f"the CPU raises {error}") from None

    def exact(position: int) -> torch.Tensor | None:
        given = tree_map(in_float64, arguments_on(entry, sample, torch.device("cpu")))
        try:
            found = itertools.chain(tensors(call(entry, *given)), tensors(given))
        except Exception:
            return None
        return list(found)[position].detach()

    arguments = arguments_on(entry, sample, device)
    return compare(entry, sample, mode, (call(entry, *arguments), arguments), expected, exact)
