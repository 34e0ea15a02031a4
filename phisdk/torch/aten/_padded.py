"""What stands in for the nested tensor inside `nn.TransformerEncoder`, which no device holds."""

from __future__ import annotations

import inspect
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional as F
from torch.utils._pytree import tree_leaves, tree_map_only

from phisdk.torch import _private

_ATTENTION = inspect.signature(F.multi_head_attention_forward)


class Padded(Tensor):
    """A dense batch of sequences that passes its `padding` on to whatever is computed from it.

    Attention is the only part of a layer that mixes positions, and is given the padding as a mask.
    """

    padding: Tensor
    """(batch, length), and true past the end of each sequence."""

    @classmethod
    def of(cls, x: Tensor, padding: Tensor) -> Padded:
        padded = x.as_subclass(cls)
        padded.padding = padding
        return padded

    def dense(self) -> Tensor:
        with torch._C.DisableTorchFunctionSubclass():
            return self.as_subclass(Tensor)

    @classmethod
    @_private.hidden_from_dynamo
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if torch.compiler.is_dynamo_compiling():
            # As with a nested tensor, which Dynamo does not trace either.
            raise NotImplementedError("a padded batch cannot be traced")
        given = args, kwargs or {}
        padding = next(x.padding for x in tree_leaves(given) if isinstance(x, cls))
        if func is Tensor.to_padded_tensor:
            return filled(*args)
        args, kwargs = tree_map_only(cls, cls.dense, given)
        if func is F.multi_head_attention_forward:
            args, kwargs = (), _ATTENTION.bind(*args, **kwargs).arguments
            kwargs["key_padding_mask"] = padding
        return tree_map_only(Tensor, lambda x: cls.of(x, padding), func(*args, **kwargs))


def filled(x: Padded, value: float, shape: Any = None) -> Tensor:
    return x.dense().masked_fill(x.padding[..., None], value)
