"""`torch.library.opcheck` checks autograd registration only on the device types that it lists."""

from __future__ import annotations

import functools
from typing import Any

import torch

from phisdk.torch import _private
from phisdk.torch.arguments import tensors_in
from phisdk.torch.devices import TYPE


def adapt_checks(checks: Any) -> None:
    check = checks.autograd_registration_check

    @functools.wraps(check)
    def check_registration(op: Any, args: Any, kwargs: Any) -> None:
        tensors = list(tensors_in([*args, *kwargs.values()]))
        if not any(tensor.device.type == TYPE for tensor in tensors):
            return check(op, args, kwargs)
        keys = ("Autograd", _private.AUTOGRAD_KEY, _private.IMPLICIT)
        if any(_private.has_kernel(op, key) for key in keys):
            return None
        # With no kernel of its own for autograd, an op may only give results without gradients.
        with _private.without_autograd_fallback():
            results = op(*args, **kwargs)
        fresh = (x for x in tensors_in(results) if not any(x is given for given in tensors))
        if torch.is_grad_enabled() and any(x.requires_grad for x in fresh):
            raise AssertionError(
                f"{op.name()} gives a result that requires a gradient, but has no autograd kernel. "
                "Register one, or register the op as CompositeImplicitAutograd"
            )

    checks.autograd_registration_check = check_registration
