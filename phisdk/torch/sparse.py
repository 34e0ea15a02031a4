"""Sparse COO tensors, as the gradients of embeddings are.

One is a pair of dense phi tensors, its indices and its values. What optimizers do with it stays on
the device and costs in proportion to its rows. Any other op is a counted fallback.
"""

from __future__ import annotations

import functools
import math
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from phisdk.core.errors import DTypeError, InvalidArgumentError, NoKernelError
from phisdk.core.variables import SelectedRows
from phisdk.dispatch.fallback import fall_back
from phisdk.ops import sparse
from phisdk.torch import _private, module
from phisdk.torch._private import Overload
from phisdk.torch.arguments import call_place, map_tensors, tensors_in
from phisdk.torch.aten import Decline
from phisdk.torch.aten._table import decline_unless, overloads
from phisdk.torch.devices import TYPE, device_of
from phisdk.torch.errors import mixed_devices
from phisdk.torch.schemas import signature
from phisdk.torch.tensors import unwrap, wrap

aten = torch.ops.aten

_WITHOUT_ARITHMETIC = """
    _sparse_coo_tensor_with_dims _sparse_coo_tensor_with_dims_and_tensors empty.memory_format
    empty_like _indices _values indices values _nnz sparse_dim dense_dim _dimI _dimV is_coalesced
    _coalesced_ sparse_resize_ sparse_resize_and_clear_ resize_as_sparse_ zero_ clone copy_
    copy_sparse_to_sparse_ neg neg_ neg.out abs abs_ sqrt sqrt_ isnan isinf permute unsqueeze
"""
"""PyTorch's kernels for these reach the indices and values only through other ops."""


def _parts(x: Tensor) -> tuple[Tensor, Tensor]:
    return aten._indices(x), aten._values(x)


def _assemble(indices: Tensor, values: Tensor, shape: Any, coalesced: bool) -> Tensor:
    return torch.sparse_coo_tensor(
        indices, values, shape, check_invariants=False, is_coalesced=coalesced
    )


def _selected_rows(x: Tensor) -> SelectedRows:
    """With the sparse dimensions flattened into one."""
    indices, values = _parts(x)
    sizes = x.shape[: x.sparse_dim()]
    decline_unless(sizes, "it has no sparse dimension")
    rows = indices[0]
    for size, index in zip(sizes[1:], indices[1:], strict=True):
        rows = rows * size + index
    return SelectedRows(unwrap(rows), unwrap(values), math.prod(sizes))


def _check_operands(name: str, x: Tensor, y: Tensor) -> None:
    if x.device != y.device:
        raise mixed_devices(name, x.device, y.device)
    decline_unless(x.shape == y.shape and x.dtype == y.dtype, "its operands differ")


def _coalesce(x: Tensor) -> Tensor:
    merged = sparse.merge_rows(_selected_rows(x))
    rows = wrap(merged.rows)
    indices: list[Tensor] = []
    for size in reversed(x.shape[1 : x.sparse_dim()]):
        indices.insert(0, rows % size)
        rows = rows // size
    return _assemble(torch.stack([rows, *indices]), wrap(merged.tensor), x.shape, True)


def _add_to_dense(dense: Tensor, x: Tensor, alpha: Any) -> Tensor:
    if x.sparse_dim() == 1 and x.is_floating_point():
        sparse.sgd_(unwrap(dense), _selected_rows(x), -alpha)
        return dense
    decline_unless(x.sparse_dim(), "it has no sparse dimension")
    indices, values = _parts(x)
    return dense.index_put_(tuple(indices), _times(values, alpha), accumulate=True)


def _times(values: Tensor, alpha: Any) -> Tensor:
    decline_unless(torch.result_type(values, alpha) == values.dtype, "alpha has a wider type")
    return values if alpha == 1 else values * alpha


def _add(x: Tensor, y: Any, *, alpha: Any = 1) -> Tensor:
    decline_unless(isinstance(y, Tensor) and y.is_sparse, "its second operand is dense")
    _check_operands("add", x, y)
    if not x.is_sparse:
        return _add_to_dense(x.clone(), y, alpha)
    decline_unless(x.sparse_dim() == y.sparse_dim(), "the sparse dimensions differ")
    (x_indices, x_values), (y_indices, y_values) = _parts(x), _parts(y)
    indices = torch.cat([x_indices, y_indices], 1)
    # Merged at once, or a momentum buffer would grow with every step.
    return _coalesce(
        _assemble(indices, torch.cat([x_values, _times(y_values, alpha)]), x.shape, False)
    )


def _add_(x: Tensor, y: Any, *, alpha: Any = 1) -> Tensor:
    if x.is_sparse:
        return x.copy_(_add(x, y, alpha=alpha))
    _check_operands("add_", x, y)
    return _add_to_dense(x, y, alpha)


def _subtracting(add: Callable[..., Tensor]) -> Callable[..., Tensor]:
    return lambda x, y, *, alpha=1: add(x, y, alpha=-alpha)


def _scale(op: Callable[..., Tensor], x: Any, factor: Any) -> Tensor:
    is_scalar = not isinstance(factor, Tensor) or not (factor.is_sparse or factor.dim())
    decline_unless(is_scalar, "its other operand is not a scalar")
    indices, values = _parts(x)
    scaled = op(values, factor)
    if scaled is values:
        return x
    return _assemble(indices.clone(), scaled, x.shape, x.is_coalesced())


def _multiply(x: Any, y: Any, *, out: Tensor | None = None) -> Tensor:
    """PyTorch spells `x.mul_(2)` as `mul(2, x, out=x)`."""
    if not (isinstance(x, Tensor) and x.is_sparse):
        x, y = y, x
    decline_unless(out is None or out is x, "it has an `out`")
    return _scale(Tensor.mul_ if out is x else Tensor.mul, x, y)


def _power(x: Tensor, exponent: Any) -> Tensor:
    decline_unless(exponent != 0, "its result is dense")
    indices, values = _parts(x.coalesce())
    return _assemble(indices.clone(), values**exponent, x.shape, True)


def _mask(dense: Tensor, mask: Tensor) -> Tensor:
    decline_unless(not dense.is_sparse and mask.sparse_dim(), "its input is sparse")
    _check_operands("sparse_mask", dense, mask)
    indices = _parts(mask)[0]
    if len(indices) == 1:
        values = wrap(sparse.take_rows(unwrap(dense), unwrap(indices[0])))
    else:
        values = dense[tuple(indices)]
    return _assemble(indices.clone(), values, mask.shape, mask.is_coalesced())


def _to_dense(x: Tensor, dtype: Any = None, masked_grad: Any = None) -> Tensor:
    if dtype is not None:
        raise InvalidArgumentError("to_dense takes no dtype for a sparse tensor")
    return _add_to_dense(torch.zeros(x.shape, dtype=x.dtype, device=x.device), x, 1)


_ON_DEVICE: dict[str, Callable[..., Any]] = {
    "_coalesce": _coalesce,
    "_to_dense": _to_dense,
    "add.Tensor": _add,
    "add_.Tensor": _add_,
    "sub.Tensor": _subtracting(_add),
    "sub_.Tensor": _subtracting(_add_),
    "mul.Tensor": _multiply,
    "mul.out": _multiply,
    "mul_.Tensor": functools.partial(_scale, Tensor.mul_),
    "div.Tensor": functools.partial(_scale, Tensor.div),
    "div_.Tensor": functools.partial(_scale, Tensor.div_),
    "pow.Tensor_Scalar": _power,
    "sparse_mask": _mask,
}


def _pytorchs_own(op: Overload) -> Callable[..., Any]:
    kernel = _private.sparse_cpu_kernel(op)

    def run(*args: Any, **kwargs: Any) -> Any:
        # A new sparse tensor starts with empty parts on the current device, and stays there.
        named = [kwargs.get("device"), *(tensor.device for tensor in tensors_in(args))]
        device = next((each for each in named if each and each.type == TYPE), None)
        with module.device(device):
            return kernel(*args, **kwargs)

    return run


def _on_cpu(op: Overload, args: Any, kwargs: dict[str, Any]) -> Any:
    form = signature(op)
    device = device_of(call_place(form, args, kwargs))
    pairs = list(form.pairs(args, kwargs))
    values = [map_tensors(Tensor.cpu, value) for _, value in pairs]
    options = dict(zip(kwargs, values[len(args) :], strict=True))
    if "device" in options:
        options["device"] = torch.device("cpu")
    made = op(*values[: len(args)], **options)
    for (argument, given), value in zip(pairs, values, strict=True):
        if argument.written:
            for target, result in zip(tensors_in(given), tensors_in(value), strict=True):
                (target if target.is_sparse else target.resize_(result.shape)).copy_(result)
    if not any(form.returned):
        made = map_tensors(lambda tensor: tensor.to(device), made)
    return form.results(made, args, kwargs)


def _run(op: Overload, on_device: Any, *args: Any, **kwargs: Any) -> Any:
    reason = "phisdk has no lowering for it on sparse tensors"
    if on_device:
        try:
            return on_device(*args, **kwargs)
        except (Decline, DTypeError) as declined:
            reason = str(declined)
    form = signature(op)
    if form.is_view:
        raise NoKernelError(f"{op} makes a sparse view that a {TYPE} device cannot represent")
    return fall_back(form.name, call_place(form, args, kwargs), reason, _on_cpu, op, args, kwargs)


def kernels() -> dict[Overload, Callable[..., Any]]:
    """One for each op that the CPU has for sparse tensors."""
    names = sorted(_private.registered_for("SparseCPU"))
    on_device = {overloads(name)[0]: kernel for name, kernel in _ON_DEVICE.items()}
    everything = [_private.overload_named(name) for name in names if name.startswith("aten::")]
    found: dict[Overload, Callable[..., Any]] = {
        op: functools.partial(_run, op, on_device.get(op)) for op in everything
    }
    return found | {op: _pytorchs_own(op) for op in overloads(_WITHOUT_ARITHMETIC)}
