"""The order in which an ATen call looks for a way to run.

Its lowering; PyTorch's decomposition in Python, fused where it can be traced; PyTorch's own
composite kernel; the CPU.
"""

from __future__ import annotations

import inspect
from collections.abc import Mapping, Sequence
from functools import cached_property, partial
from typing import Any

import torch

from phisdk.core import errors
from phisdk.dispatch.config import unobserved
from phisdk.torch import _private
from phisdk.torch._private import Overload
from phisdk.torch.arguments import call_place, lower_arguments, map_tensors, tensors_in, wrap_all
from phisdk.torch.aten import FUSED, Decline, Refusal
from phisdk.torch.attention import WITH_GRADIENT
from phisdk.torch.composites import traced_lowering
from phisdk.torch.devices import device_of
from phisdk.torch.errors import OutOfMemoryError, entry_point
from phisdk.torch.fallback import NO_LOWERING, as_operand, compute_on_cpu, run_fallback
from phisdk.torch.schemas import signature
from phisdk.torch.storages import restride
from phisdk.torch.warm import Kernel, warm_kernel

Args = Sequence[Any]
Kwargs = Mapping[str, Any]

CONVOLUTIONS = ("convolution", "_convolution", "convolution_backward")
"""Their composite kernels only choose between vendors' libraries."""


def declines(error: Exception) -> bool:
    """Whether another way may run the call. PyTorch has the last word on dtypes."""
    declining = (Decline, errors.DTypeError, errors.NoKernelError, errors.LimitError)
    return isinstance(error, declining) and not isinstance(error, errors.FallbackError)


class Route:
    """How one overload runs."""

    def __init__(
        self, op: Overload, lowering: Kernel | None = None, decomposition: Kernel | None = None
    ) -> None:
        self.op, self.form = op, signature(op)
        self.lowering, self.decomposition = lowering, decomposition
        if op in FUSED and not lowering:
            self.lowering = traced_lowering(op, self.decompose)
        seeded = torch.Tag.nondeterministic_seeded in op.tags
        self.draws = "generator" in self.form.by_name or (seeded and self._takes_generator())

    @cached_property
    def parameters(self) -> Mapping[str, inspect.Parameter]:
        """Those of the lowering."""
        return inspect.signature(self.lowering).parameters if self.lowering else {}

    def _takes_generator(self) -> bool:
        return any(
            p.name == "generator" or p.kind is p.VAR_KEYWORD for p in self.parameters.values()
        )

    def kernel(self) -> Kernel:
        general = entry_point(self.run)
        if not self.lowering:
            return general
        return warm_kernel(self.form, self.lowering, general, self.recover, draws=self.draws)

    def run(self, *args: Any, **kwargs: Any) -> Any:
        try:
            return self.first_choice(args, kwargs)
        except (Decline, errors.PhiError) as error:
            if not declines(error):
                raise
            return self.last_resort(error, args, kwargs)

    def first_choice(self, args: Args, kwargs: Kwargs) -> Any:
        """The results by way of the table, or an error that `declines`."""
        declined: Exception = Decline(NO_LOWERING)
        if self.lowering:
            try:
                values, options = lower_arguments(self.form, self.draws, args, kwargs)
                made = self.lowering(*values, **options)
                return self.form.results(wrap_all(made), args, kwargs)
            except Decline as error:
                declined = error.with_traceback(None)
        if not self.decomposition:
            raise type(declined)(*declined.args)
        return self.decompose(*args, **kwargs)

    def decompose(self, *args: Any, **kwargs: Any) -> Any:
        assert self.decomposition
        device = device_of(call_place(self.form, args, kwargs))
        tensors = list(tensors_in([*args, *kwargs.values()]))

        def operand(argument: Any, value: Any) -> Any:
            made = as_operand(self.form, argument, value, tensors)
            return value if made is value else made.to(device)

        values = [operand(*pair) for pair in zip(self.form.arguments, args, strict=False)]
        with _private.without_autocast():
            made = self.decomposition(*values, **kwargs)
        if made is NotImplemented:
            raise Decline("PyTorch's decomposition does not take these arguments")
        if any(self.form.returned):
            return self.form.results(made, args, kwargs)
        return map_tensors(partial(_fresh, {id(t.untyped_storage()) for t in tensors}), made)

    def recover(self, error: Exception, args: Args, kwargs: Kwargs) -> Any:
        """Go on from where the warm path's lowering raised `error`."""
        try:
            if isinstance(error, Decline) and self.decomposition:
                return self.run(*args, **kwargs)
            if not declines(error):
                raise error
            return self.last_resort(error, args, kwargs)
        except errors.OutOfMemoryError as failure:
            raise OutOfMemoryError(*failure.args) from failure.__cause__
        finally:
            del error  # Its traceback holds this frame, and so the call's tensors.

    def last_resort(self, declined: Exception, args: Args, kwargs: Kwargs) -> Any:
        op = self.op
        if _private.has_kernel(op, _private.IMPLICIT):
            return _private.kernel_for(op, _private.IMPLICIT)(*args, **kwargs)
        composite = _private.has_kernel(op, _private.EXPLICIT) and not _private.has_kernel(
            op, "CPU"
        )
        if composite and self.form.base_name not in CONVOLUTIONS:
            pairs = zip(self.form.arguments, args, strict=False)
            tensors = list(tensors_in(args))
            values = [as_operand(self.form, argument, value, tensors) for argument, value in pairs]
            return _private.kernel_for(op, _private.EXPLICIT)(*values, **kwargs)
        if type(declined) in (errors.DTypeError, Refusal):
            # Most likely the caller's mistake: let PyTorch say so before a fallback is announced.
            with unobserved():
                compute_on_cpu(op, call_place(self.form, args, kwargs), args, kwargs)
        return run_fallback(op, str(declined) or "its lowering declined", args, kwargs)


def _fresh(taken: set[int], tensor: torch.Tensor) -> torch.Tensor:
    """A decomposition may return its input, or one tensor twice, where the op may not."""
    if tensor.is_sparse:
        return tensor
    if id(tensor.untyped_storage()) in taken or _repeats_elements(tensor):
        tensor = tensor.clone()
    taken.add(id(tensor.untyped_storage()))
    return tensor


def _repeats_elements(tensor: torch.Tensor) -> bool:
    return any(n > 1 and not step for n, step in zip(tensor.shape, tensor.stride(), strict=True))


class _OtherForm(Route):
    """An overload that writes what its functional form would return."""

    def __init__(self, op: Overload, functional: Route) -> None:
        super().__init__(op)
        self.functional = functional

    def kernel(self) -> Kernel:
        functional, general = self.functional, entry_point(self.run)
        into_first = not self.form.outs
        casts = into_first or torch.Tag.pointwise in functional.op.tags
        direct = casts and "out" in functional.parameters
        if not functional.lowering or functional.draws or not direct:
            return general
        return warm_kernel(
            self.form, functional.lowering, general, self._retry, into_first=into_first
        )

    def _retry(self, error: Exception, args: Args, kwargs: Kwargs) -> Any:
        try:
            # An output of another shape is resized, which the lowering does not do.
            if declines(error) or (self.form.outs and type(error) is errors.InvalidArgumentError):
                return entry_point(self.run)(*args, **kwargs)
            return self.recover(error, args, kwargs)
        finally:
            del error


class InPlace(_OtherForm):
    """Such as `add_`."""

    def first_choice(self, args: Args, kwargs: Kwargs) -> Any:
        call_place(self.form, args, kwargs)
        target, result = args[0], self.functional.first_choice(args, kwargs)
        if result.shape != target.shape:
            raise errors.InvalidArgumentError(
                f"output with shape {list(target.shape)} doesn't match the broadcast shape "
                f"{list(result.shape)}"
            )
        _check_cast(self.functional.op, result, target)
        return target.copy_(result)


class Out(_OtherForm):
    """Such as `add.out`."""

    def first_choice(self, args: Args, kwargs: Kwargs) -> Any:
        call_place(self.form, args, kwargs)
        options = dict(kwargs)
        outs = [options.pop(name) for name in self.form.outs]
        if "pin_memory" in self.functional.form.by_name:
            options |= {"dtype": outs[0].dtype, "device": outs[0].device}
        made = self.functional.first_choice(args, options)
        results = made if isinstance(made, tuple) else (made,)
        for out, result in zip(outs, results, strict=True):
            # Ops differ in when they warn of a resize or refuse it, which the CPU knows. But a
            # random op has drawn its numbers by now, and any other route would draw again.
            resized = result is not None and out.shape != result.shape and out.numel()
            if result is None or (resized and not self.functional.draws):
                raise Decline("an output must be resized")
            if not (self.functional.draws and _holds_samples(self.form.base_name, result, out)):
                _check_cast(self.functional.op, result, out)
        for out, result in zip(outs, results, strict=True):
            if out.shape != result.shape:
                restride(out, result.shape, result.stride())
            out.copy_(result)
        return self.form.results(None, args, kwargs)


def _holds_samples(name: str, result: torch.Tensor, out: torch.Tensor) -> bool:
    """Whether a random op casts what it drew to the dtype of `out`."""
    if name == "bernoulli":
        return not out.is_complex()
    return result.is_floating_point() and out.is_floating_point()


def _check_cast(op: Overload, result: torch.Tensor, target: torch.Tensor) -> None:
    """Pointwise ops cast their result. Each other op has its own rule, which the CPU knows."""
    casts = torch.Tag.pointwise in op.tags and torch.can_cast(result.dtype, target.dtype)
    if result.dtype != target.dtype and not casts:
        raise errors.DTypeError(f"its {result.dtype} result goes to a {target.dtype} tensor")


def keep_whole(route: Route) -> Kernel:
    """The autograd kernel of a composite op that is worth one launch when it needs no gradient."""
    whole, composite = route.kernel(), _private.kernel_for(route.op, _private.IMPLICIT)
    differentiable = WITH_GRADIENT.get(route.op, composite)
    plain = frozenset(_private.plain_autograd_keys())
    recording, requires_grad = torch.is_grad_enabled, _private.any_requires_grad

    @_private.hidden_from_dynamo
    def kernel(keys: Any, *args: Any, **kwargs: Any) -> Any:
        if keys.raw_repr() not in plain or _private.in_forward_mode():
            return composite(*args, **kwargs)
        if recording() and requires_grad(*args):
            return differentiable(*args, **kwargs)
        return whole(*args, **kwargs)

    return kernel
