"""The warm path from PyTorch's dispatcher to a lowering and back, as straight-line code.

It takes calls whose tensors are all ordinary and on one device. Anything else goes to `general`.
"""

from __future__ import annotations

from collections.abc import Callable
from functools import lru_cache
from typing import Any

from phisdk.core.errors import PhiError
from phisdk.torch import _private
from phisdk.torch.arguments import wrap_all
from phisdk.torch.aten import Decline
from phisdk.torch.generators import stream
from phisdk.torch.schemas import Signature
from phisdk.torch.tensors import recipe, view_of, wrap

Kernel = Callable[..., Any]

_SPECIAL = ("Tensor", "Generator", "Device")
_KINDS = {"Tensor": "tensor", "Optional[Tensor]": "tensor", "List[Tensor]": "list"}

# `unwrap` and `wrap`, inlined. A storage that is not ours has no `held`.
_UNWRAP = """\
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
_KERNEL = """\
def factory(lowering, general, recover):
    def kernel({parameters}, *rest, **options):
        place = None
        try:
{unwrapping}
        except (AttributeError, Decline, PhiError):
            pass
        else:
            try:
                result = lowering({operands}, *rest, {extra}**options)
            except (Decline, PhiError) as error:
                return recover(error, ({names}, *rest), options)
{returning}
        return general({names}, *rest, **options)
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
    special = [a for a in form.arguments if any(w in a.type for w in _SPECIAL)]
    if not special or any(a.keyword_only or a.type not in _KINDS for a in special):
        return general
    if any(form.returned) and form.returned != [form.arguments[0].name]:
        return general
    leading = form.arguments[: form.arguments.index(special[-1]) + 1]
    if any(form.returned):
        returning = "return a0"
    elif form.return_types == ["Tensor"]:
        returning = _WRAP
    else:
        returning = "return wrap_all(result)" if form.returned else "return None"
    kinds = tuple(_KINDS.get(argument.type, "") for argument in leading)
    extra = "out=x0, " * into_first + "generator=stream(None, place), " * draws
    kernel = _factory(kinds, extra, returning)(lowering, general, recover)
    kernel.__defaults__ = tuple(argument.default for argument in leading if argument.optional)
    return _private.hidden_from_dynamo(kernel)


@lru_cache(512)
def _factory(kinds: tuple[str, ...], extra: str, returning: str) -> Callable[..., Kernel]:
    lines = []
    for i, kind in enumerate(kinds):
        if kind == "tensor":
            lines += [f"if a{i}.__class__ in PLAIN:", f"    x{i} = a{i}", "else:"]
            lines += [_indent(_UNWRAP.format(a=f"a{i}", x=f"x{i}"), 1)]
        elif kind == "list":
            lines += [f"x{i} = []", f"for item in a{i}:"]
            lines += [_indent(_UNWRAP.format(a="item", x="x"), 1), f"    x{i}.append(x)"]
    names = ", ".join(f"a{i}" for i in range(len(kinds)))
    source = _KERNEL.format(
        parameters=names,
        names=names,
        unwrapping=_indent("\n".join(lines), 3),
        operands=", ".join(f"{'x' if kind else 'a'}{i}" for i, kind in enumerate(kinds)),
        extra=extra,
        returning=_indent(returning, 3),
    )
    namespace: dict[str, Any] = {
        "PLAIN": frozenset([bool, int, float, complex, type(None)]),
        "Decline": Decline, "PhiError": PhiError,
        "recipe": recipe, "stream": stream,
        "view_of": view_of, "wrap": wrap, "wrap_all": wrap_all,
    }  # fmt: skip
    exec(compile(source, "<phisdk torch kernel>", "exec"), namespace)
    return namespace["factory"]


def _indent(text: str, levels: int) -> str:
    return "\n".join("    " * levels + line for line in text.splitlines())
