"""Rewrites of a kernel's tile statements, which decide what is held in tiles."""

from __future__ import annotations

from dataclasses import replace

from phisdk.codegen.passes.coalescing import coalesce
from phisdk.codegen.passes.forwarding import forward
from phisdk.codegen.passes.sharing import share
from phisdk.codegen.target import Target
from phisdk.ir.statements import Kernel


def optimize(kernel: Kernel, target: Target) -> Kernel:
    body = kernel.body if kernel.is_tiny else share(kernel.body)
    body = forward(body, kernel.may_alias, rereads=target.is_serial)
    return replace(kernel, body=coalesce(body))
