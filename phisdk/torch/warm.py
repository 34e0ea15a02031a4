"""The warm path from PyTorch's dispatcher to a lowering and back, as straight-line code.

It takes calls whose tensors are all ordinary and on one device. Anything else goes to `general`.
"""

from __future__ import annotations

from collections.abc import Callable
from functools import lru_cache
from typing import Any

import torch

from phisdk.core.errors import PhiError
from phisdk.torch import _private
from phisdk.torch.arguments import wrap_all
from phisdk.torch.aten import Decline
from phisdk.torch.devices import place_of
from phisdk.torch.generators import stream
from phisdk.torch.schemas import Signature
from phisdk.torch.tensors import recipe, view_of, wrap

Kernel = Callable[..., Any]

_SPECIAL = ("Tensor", "Generator", "Device")
_KINDS = {
    "Tensor": "tensor", "Optional[Tensor]": "tensor",
    "List[Tensor]": "list", "List[Optional[Tensor]]": "list",
}  # fmt: skip
_KEYWORDS = frozenset(["device", "generator", "out"])

# `unwrap` and `wrap`, inlined. A storage that is not ours has no `held`.
_UNWRAP = """\
if {a}.__class__ in PLAIN:
    {x} = {a}
else:
    signature, {x} = {a}.untyped_storage().held
    if signature != ({a}.shape, {a}.stride(), {a}.dtype, {a}.storage_offset()):
        {x} = view_of({a}, {x})
    if place is not {x}.meta.place:
        if place is not None:
            raise Decline
        place = {x}.meta.place"""
_WRAP = """\
if result.offset:
    return wrap(result)
make, signature = recipe(result.meta)
made = make()
made.untyped_storage().held = signature, result
return made"""
_KEYWORD_STEPS = {
    "device": """\
if lowered.get("layout") not in DENSE:
    raise Decline
if "device" in lowered:
    place = lowered["device"] = place_of(lowered["device"])""",
    "generator": 'lowered["generator"] = stream(lowered.get("generator"), place)',
    "out": 'out = lowered["out"]\n' + _UNWRAP.format(a="out", x="x") + '\nlowered["out"] = x',
}
_KERNEL = """\
def factory(lowering, general, recover):
    def kernel({names}*rest, **options):
        place = None
        try:
{lowering_arguments}
        except (AttributeError, NotImplementedError, Decline, PhiError):
            pass
        else:
            try:
                result = lowering({operands})
            except (Decline, PhiError) as error:
                return recover(error, ({names}*rest,), options)
{returning}
        return general({names}*rest, **options)
    return kernel
"""


def warm_kernel(
    form: Signature,
    lowering: Kernel,
    general: Kernel,
    recover: Kernel,
    *,
    draws: bool = False,
    into_first: bool = False,
) -> Kernel:
    """`recover(error, args, kwargs)` gets a call that the lowering did not finish."""
    special = [a for a in form.arguments if any(word in a.type for word in _SPECIAL)]
    keywords = {a.name for a in special if a.keyword_only} | ({"generator"} if draws else set())
    positional = [a for a in special if not a.keyword_only]
    returning = _returning(form)
    if not returning or keywords - _KEYWORDS or any(a.type not in _KINDS for a in positional):
        return general
    leading = form.arguments[: form.arguments.index(positional[-1]) + 1 if positional else 0]
    kinds = tuple(_KINDS.get(argument.type, "") for argument in leading)
    factory = _factory(kinds, tuple(sorted(keywords)), into_first, returning)
    kernel = factory(lowering, general, recover)
    kernel.__defaults__ = tuple(argument.default for argument in leading if argument.optional)
    return _private.hidden_from_dynamo(kernel)


def _returning(form: Signature) -> str | None:
    if not any(form.returned):
        if form.return_types == ["Tensor"]:
            return _WRAP
        return "return wrap_all(result)" if form.returned else "return None"
    if form.returned == [form.arguments[0].name]:
        return "return a0"
    return "return out" if form.returned == form.outs == ["out"] else None


@lru_cache(512)
def _factory(
    kinds: tuple[str, ...], keywords: tuple[str, ...], into_first: bool, returning: str
) -> Callable[..., Kernel]:
    lines = []
    for i, kind in enumerate(kinds):
        if kind == "tensor":
            lines.append(_UNWRAP.format(a=f"a{i}", x=f"x{i}"))
        elif kind == "list":
            lines += [f"x{i} = []", f"for item in a{i}:"]
            lines += [_indent(_UNWRAP.format(a="item", x="x"), 1), f"    x{i}.append(x)"]
    if keywords:
        lines += ["lowered = options.copy()", *map(_KEYWORD_STEPS.__getitem__, keywords)]
    operands = [f"{'x' if kind else 'a'}{i}" for i, kind in enumerate(kinds)]
    operands += ["*rest", *["out=x0"] * into_first, "**lowered" if keywords else "**options"]
    source = _KERNEL.format(
        names="".join(f"a{i}, " for i in range(len(kinds))),
        lowering_arguments=_indent("\n".join(lines) or "pass", 3),
        operands=", ".join(operands),
        returning=_indent(returning, 3),
    )
    namespace: dict[str, Any] = {
        "PLAIN": frozenset([bool, int, float, complex, type(None)]), "DENSE": (None, torch.strided),
        "Decline": Decline, "PhiError": PhiError,
        "place_of": place_of, "recipe": recipe, "stream": stream,
        "view_of": view_of, "wrap": wrap, "wrap_all": wrap_all,
    }  # fmt: skip
    exec(compile(source, "<phisdk torch kernel>", "exec"), namespace)
    return namespace["factory"]


def _indent(text: str, levels: int) -> str:
    return "\n".join("    " * levels + line for line in text.splitlines())
