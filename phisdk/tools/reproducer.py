"""One call as a script, with its inputs in a file beside it."""

from __future__ import annotations

from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np

from phisdk.core.dtype import DataType
from phisdk.core.layout import DataLayout
from phisdk.core.meta import TensorMeta
from phisdk.core.place import Place
from phisdk.core.shapes import Shape
from phisdk.core.tensor import Tensor
from phisdk.dispatch.context import KernelContext
from phisdk.dispatch.discovery import get_runtime
from phisdk.ops.scalar import load, walk

_SCRIPT = '''\
"""One call whose result differed from the reference's. It exits with 0 once that is mended."""

from math import inf, nan
from pathlib import Path

import numpy as np

from phisdk import DataType, ops
from phisdk.ops.scalar import Expr
from phisdk.tools import check_numerics, load_tensor

saved = np.load(Path(__file__).with_suffix(".npz"))
{setup}

with check_numerics({options}) as numerics:
    {call}
print(numerics)
raise SystemExit(0 if numerics.ok else 1)
'''


class _Code(str):
    """Source text, which stays unquoted inside a list."""

    __repr__ = str.__str__


def load_tensor(
    data: Any, place: str, dtype: str, shape: Shape, strides: Shape, offset: int
) -> Tensor:
    """A tensor with exactly these strides and offset. `data` is its span of memory, as bytes."""
    meta, runtime = TensorMeta(Place(place), DataType(dtype), shape, strides), get_runtime(place)
    size = meta.dtype.itemsize
    storage = runtime.allocate((offset + meta.span) * size)
    if len(data):
        runtime.write(storage.handle, offset * size, data)
    return Tensor(meta, storage, offset)


def save_reproducer(
    path: Path, ctx: KernelContext, values: Sequence[Any], copies: Sequence[Any], options: str
) -> None:
    """`values` are the inputs and any supplied outputs, and `copies` the inputs as they were."""
    saved: dict[str, Any] = {}
    setup, flat = [], []
    for slot, value in enumerate(values):
        if not isinstance(value, Tensor):
            flat.append(value)
            continue
        name = next(_Code(f"x{i}") for i, other in enumerate(values) if other is value)
        flat.append(name)
        if name not in saved:
            has_data = slot in ctx.tensors
            saved[name] = copies[slot].handle[: copies[slot].storage.nbytes] if has_data else []
            where = str(value.place), value.dtype.name, value.shape, value.strides, value.offset
            setup.append(f"{name} = load_tensor(saved[{str(name)!r}], {repr(where)[1:-1]})")
    arguments = {name: _plain(value) for name, value in ctx.arguments(flat).items()}
    words = []
    if "body" in arguments:
        setup += ["", "", *_body(ctx), ""]
        arguments["body"] = _Code("body")
    if ctx.op.name == "fused":
        words = ["body", *map(repr, flat[: len(ctx.inputs)])]
        arguments = {"axes": ctx.formula.axes, "outputs": len(ctx.outputs)}
    if outs := flat[len(ctx.inputs) :]:
        arguments["out"] = outs[0] if len(outs) == 1 else outs
    words += [f"{name}={value!r}" for name, value in arguments.items()]
    call = f"ops.{ctx.op}({', '.join(words)})"
    np.savez(path.with_suffix(".npz"), **saved)
    path.write_text(_SCRIPT.format(setup="\n".join(setup), options=options, call=call), "utf-8")


def _plain(value: Any) -> Any:
    return str(value) if isinstance(value, (DataType, DataLayout, Place)) else value


def _body(ctx: KernelContext) -> list[str]:
    """The body of a `fused` or `fused_matmul` call, written out node by node."""
    metas = ctx.input("operands")
    if ctx.op.name == "fused_matmul":
        metas = [TensorMeta(ctx.place, ctx.dtype.compute, ctx.outputs[0].shape), *metas]
    operands = [load(slot, meta) for slot, meta in enumerate(metas)]
    made = ctx.attrs["body"](*operands)
    names = {node: _Code(f"operands[{slot}]") for slot, node in enumerate(operands)}
    lines = ["def body(*operands):"]
    for node in walk(made if type(made) is tuple else [made]):
        if node not in names:
            args, names[node] = tuple(names[arg] for arg in node.args), _Code(f"n{len(lines)}")
            parts = f"{node.kind!r}, DataType.{node.dtype}, {args}, {node.value!r}"
            lines.append(f"    {names[node]} = Expr({parts})")
    returned = tuple(names[node] for node in made) if type(made) is tuple else names[made]
    return [*lines, f"    return {returned}"]
