"""The backend behind `torch.compile(model, backend="phisdk")`. It registers no device."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import Any

import torch

from phisdk.core.errors import InvalidArgumentError
from phisdk.core.place import CPU, Place
from phisdk.graph.recording import check_length
from phisdk.torch import devices
from phisdk.torch.compile import _private, attention
from phisdk.torch.compile.decompositions import decompositions
from phisdk.torch.compile.graph import CompiledGraph
from phisdk.torch.compile.memory import Memory

__all__ = ["backend"]


def backend(
    module: torch.fx.GraphModule,
    examples: Sequence[Any],
    *,
    mode: str | None = None,
    options: Mapping[str, Any] | None = None,
) -> Callable[..., Any]:
    """Compile one of Dynamo's graphs, forward and backward. Every `mode` does the same.

    The option "place" names a device that shares host memory, to run plain CPU tensors on.
    """
    if unknown := set(options or ()) - {"place"}:
        raise InvalidArgumentError(f"the only option is 'place', not {sorted(unknown)}")
    check_length(len(module.graph.nodes))
    if devices.CURRENT.index:  # Dynamo's own guards only tell phi:0 from all the others.
        _private.recompile_when_changed(devices.__name__, "CURRENT", "index")
    memory = Memory(Place((options or {}).get("place", CPU)))
    attention.keep_whole(module, memory)
    forward, backward = (partial(_compile, memory, flag) for flag in (True, False))
    return _private.through_autograd(module, examples, forward, backward, decompositions())


def _compile(memory: Memory, is_forward: bool, module: torch.fx.GraphModule, _: Any) -> Any:
    weights = _private.static_inputs() if is_forward else ()
    return _private.boxed(CompiledGraph(module, weights, memory, spends=not is_forward).run)
