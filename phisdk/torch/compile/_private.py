"""Every private PyTorch API that the compile backend uses."""

from __future__ import annotations

import re
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from torch._decomp import core_aten_decompositions, get_decompositions
from torch._dynamo.backends.common import aot_autograd
from torch._dynamo.guards import GuardBuilder, install_guard
from torch._dynamo.source import AttrSource
from torch._dynamo.symbolic_convert import InstructionTranslator
from torch._functorch.partitioners import min_cut_rematerialization_partition
from torch._guards import TracingContext
from torch._inductor import inductor_prims
from torch._prims import rng_prims
from torch.fx.experimental.symbolic_shapes import free_symbols
from torch.utils._pytree import tree_leaves

Overload = torch._ops.OpOverload
storage_at = torch._C._construct_storage_from_data_pointer
FUSED_MULTIPLY_ADD = inductor_prims.fma
"""Dynamo spells an optimizer's `addcmul_` with it."""
WITHOUT_EFFECT = (torch.ops.aten._assert_tensor_metadata.default,)
RUN_AND_SAVE_RNG_STATE = rng_prims.run_and_save_rng_state
RUN_WITH_RNG_STATE = rng_prims.run_with_rng_state
"""Activation checkpointing wraps a random op in these two, forward and backward."""

__all__ = ["core_aten_decompositions", "get_decompositions"]


def through_autograd(
    module: Any, examples: Sequence[Any], forward: Any, backward: Any, table: Mapping[Any, Any]
) -> Callable[..., Any]:
    """Hands `forward` and `backward` graphs of ATen ops, whose only writes are to their inputs."""
    compile_module = aot_autograd(
        fw_compiler=forward,
        bw_compiler=backward,
        partition_fn=min_cut_rematerialization_partition,
        decompositions=table,
        keep_inference_input_mutations=True,
    )
    return compile_module(module, examples)


def boxed(run: Callable[[list[Any]], Any]) -> Callable[[list[Any]], Any]:
    """`run` gets its arguments in a list that it may empty."""

    def call(arguments: list[Any]) -> Any:
        return run(arguments)

    call._boxed_call = True  # type: ignore[attr-defined]
    return call


def static_inputs() -> Sequence[int]:
    """The positions of parameters and buffers among the inputs of the forward graph."""
    context = TracingContext.try_get()
    return context.fw_metadata.static_input_indices if context and context.fw_metadata else ()


def symbols_of(value: Any) -> frozenset[str]:
    """The sizes that may change between calls, of a traced value."""
    kinds = (torch.Tensor, torch.SymInt, torch.SymFloat, torch.SymBool)
    leaves = [leaf for leaf in tree_leaves(value) if isinstance(leaf, kinds)]
    return frozenset(str(symbol) for leaf in leaves for symbol in free_symbols(leaf))


def hint(size: Any) -> int | None:
    """The value that a size had while it was traced; None if it depends on data."""
    return size if isinstance(size, int) else size.node.hint


def under_transform() -> bool:
    """Whether `vmap`, `grad` or another of torch.func's transforms is active."""
    return torch._C._are_functorch_transforms_active()


def module_of(node: Any) -> str:
    """The path of the user's module that a call comes from, if it is known."""
    stack = node.meta.get("nn_module_stack") or node.meta.get("fwd_nn_module_stack")
    paths = [path for path, _ in (stack or {}).values() if not path.startswith("G[")]
    path = re.sub(r"\._modules\['(.*?)'\]", r".\1", paths[-1] if paths else "")
    return re.sub(r"^L\['\w+'\](\[\d+\])*\.?", "", path)


def recompile_when_changed(module: str, *attributes: str) -> None:
    """Makes the frame that Dynamo is compiling depend on the value at this path."""
    source = InstructionTranslator.current_tx().import_source(module)
    for name in attributes:
        source = AttrSource(source, name)
    install_guard(source.make_guard(GuardBuilder.EQUALS_MATCH))
