"""Plain `torch.compile`. Inductor has no code for a phi device, so those graphs go to phisdk."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import torch

from phisdk.torch import _private
from phisdk.torch.arguments import tensors_in
from phisdk.torch.devices import TYPE


def install() -> None:
    inductor = _private.DefaultCompiler.__call__

    def compile_graph(
        self: Any, module: torch.fx.GraphModule, examples: Sequence[Any], **options: Any
    ) -> Callable[..., Any]:
        if not _uses_device(module, examples):
            return inductor(self, module, examples, **options)
        from phisdk.torch.compile import backend  # It imports Dynamo, which takes seconds.

        return backend(module, examples)

    _private.DefaultCompiler.__call__ = compile_graph


def _uses_device(module: torch.fx.GraphModule, examples: Sequence[Any]) -> bool:
    graphs = [part.graph for part in module.modules() if isinstance(part, torch.fx.GraphModule)]
    traced = [node.meta.get("example_value") for graph in graphs for node in graph.nodes]
    return any(tensor.device.type == TYPE for tensor in tensors_in([*examples, *traced]))
