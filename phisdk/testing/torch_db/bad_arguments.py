"""Samples of the op database with one argument spoiled, for comparing refusals with the CPU's."""

from __future__ import annotations

import math
import re
import warnings
from collections.abc import Iterator
from typing import Any

import torch
from torch.testing._internal.common_methods_invocations import SampleInput
from torch.utils._pytree import tree_flatten, tree_unflatten

from phisdk.testing.torch_db import operators

ENTRIES = operators.ENTRIES
SEEDS = 3
"""How many of an entry's samples are spoiled."""
DTYPES = (torch.bool, torch.uint8, torch.int32, torch.int64, torch.float64)
INTEGERS = (-100, -1, 0, 300, 0.5, True)
FLOATS = (-1.0, 0.0, 2.5, 300, 1e39, math.nan, 1j)
CRASH_THE_CPU = {
    "lu_unpack": "",
    "_segment_reduce": "",
    "linalg.eigvals": "nan",
    **dict.fromkeys(
        ["native_batch_norm", "_native_batch_norm_legit", "_batch_norm_with_update"],
        "[34] (empty|no rows)",
    ),
    "nn.functional.embedding_bag": "empty|no rows",
}
"""The variations that PyTorch's own kernel does not survive, as regular expressions."""


def with_last(x: torch.Tensor, value: Any) -> torch.Tensor:
    x = x.clone(memory_format=torch.contiguous_format)
    x.view(-1)[-1:] = value
    return x


def spoiled_tensors(x: torch.Tensor) -> Iterator[tuple[str, torch.Tensor]]:
    yield from ((str(dtype), x.to(dtype)) for dtype in DTYPES if dtype is not x.dtype)
    if not x.is_floating_point():
        yield "float", x.float()
    yield "one more dimension", x[None].clone()
    if x.ndim and x.numel():
        yield "one less dimension", x[0].clone()
        yield "empty", x[..., :0].clone()
        yield "no rows", x[:0].clone()
        yield "longer", torch.cat([x, x[..., :1]], -1)
        yield "more rows", torch.cat([x, x[:1]])
    if x.is_floating_point() or x.dtype is torch.int64:
        values = (-2, 255, math.nan) if x.is_floating_point() else (-100, -1, 100)
        yield from ((f"holding {value}", with_last(x, value)) for value in values)


def spoiled(value: Any) -> list[tuple[str, Any]]:
    """Pairs of a description and another value."""
    if isinstance(value, torch.Tensor):
        return list(spoiled_tensors(value)) if operators.is_plain(value) else []
    others = {int: INTEGERS, float: FLOATS, str: ["junk"], torch.dtype: DTYPES}
    return [(repr(other), other) for other in others.get(type(value), ())]


def cast(leaves: list[Any], dtype: torch.dtype) -> list[Any]:
    is_float = [isinstance(x, torch.Tensor) and x.is_floating_point() for x in leaves]
    return [x.to(dtype) if casts else x for x, casts in zip(leaves, is_float, strict=True)]


def variations(leaves: list[Any]) -> Iterator[tuple[str, list[Any]]]:
    yield from ((f"all {dtype}", cast(leaves, dtype)) for dtype in DTYPES)
    narrow = cast(leaves, torch.int8)
    for i, leaf in enumerate(leaves):
        for label, other in spoiled(leaf):
            yield f"argument {i} {label}", [*leaves[:i], other, *leaves[i + 1 :]]
        if type(leaf) in (int, float):
            for other in (300, 0.5):
                yield f"all int8, argument {i} {other}", [*narrow[:i], other, *narrow[i + 1 :]]


def samples_of(entry: Any, dtype: torch.dtype, mode: str, limit: int) -> list[Any]:
    def richness(sample: Any) -> tuple[bool, int, bool]:
        given = tree_flatten((sample.input, sample.args, sample.kwargs))[0]
        tensors = operators.tensors(given)
        return all(x.numel() for x in tensors), len(given), any(x.ndim > 1 for x in tensors)

    if dtype not in entry.supported_dtypes("cpu"):
        dtype = torch.int64
    plain = [s for s in operators.samples_of(entry, dtype, "values", 0) if operators.is_small(s)]
    plain = sorted(plain, key=richness, reverse=True)
    samples = []
    for seed in plain[:: -(-len(plain) // (limit or SEEDS)) or 1]:
        leaves, tree = tree_flatten((seed.input, seed.args, seed.kwargs))
        for label, varied in variations(leaves):
            first, args, kwargs = tree_unflatten(varied, tree)
            samples.append(SampleInput(first, args=tuple(args), kwargs=kwargs, name=label))
    fatal = CRASH_THE_CPU.get(entry.name)
    return [s for s in samples if fatal is None or not re.search(fatal, s.name)]


def check(entry: Any, sample: Any, mode: str, device: torch.device) -> None:
    """The device must refuse what the CPU refuses."""
    warnings.simplefilter("ignore")
    args, kwargs = operators.arguments_on(entry, sample, torch.device("cpu"))
    try:
        entry.op(*args, **kwargs)
    except Exception as error:
        refusal = error
    else:
        raise operators.Incomparable("the CPU raises nothing")
    args, kwargs = operators.arguments_on(entry, sample, device)
    try:
        entry.op(*args, **kwargs)
        torch.phi.synchronize(device)
    except (RuntimeError, type(refusal)):
        return
    raise operators.Mismatch(f"no error for {sample.name}, where the CPU raises {refusal!r}")
