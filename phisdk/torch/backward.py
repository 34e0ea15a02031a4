"""The autograd engine."""

from __future__ import annotations

from contextlib import nullcontext
from typing import Any

import torch

from phisdk.core.errors import PreconditionError
from phisdk.torch import _private
from phisdk.torch.guard import THREAD


class Engine(_private.Engine):
    """Runs backward in the thread that asked for it.

    PyTorch would start one thread, for `phi:0` alone, outside the caller's `config` and `trace`.
    """

    def run_backward(self, *args: Any, **kwargs: Any) -> Any:
        outer, errors = THREAD.set_aside, list[BaseException]()
        try:
            THREAD.set_aside = errors
            # DistributedDataParallel allocates pinned memory to find unused parameters.
            pinning = (
                _private.pinning_key(True) if torch.distributed.is_initialized() else nullcontext()
            )
            with torch.autograd.set_multithreading_enabled(False), pinning:
                result = super().run_backward(*args, **kwargs)
        except BaseException as error:
            if outer is None:
                self.run_nothing()  # A failed pass leaves its tensors queued until the next.
            if not errors:
                _explain_cuda_failure(error)
                raise
        finally:
            THREAD.set_aside = outer
        if errors:
            del errors[1:]
            raise errors.pop()
        return result

    def run_nothing(self) -> None:
        with torch.inference_mode(False), torch.autograd.set_multithreading_enabled(False):
            leaf = torch.zeros((), device="cpu", requires_grad=True)
            super().run_backward((leaf,), (leaf.detach(),), False, False, (), True, True)


def _explain_cuda_failure(error: BaseException) -> None:
    message = str(error)
    if "INTERNAL ASSERT" in message and "stream" in message and torch.cuda.is_initialized():
        raise PreconditionError(
            "backward on cuda tensors failed because phisdk.torch.device() made phi this process's "
            "accelerator, and PyTorch has only one. Move the model to phisdk.torch.device('gpu'), "
            "or stay on cuda and use torch.compile(backend='phisdk') without calling device()"
        ) from error
