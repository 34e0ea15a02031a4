"""Show the kernel that a call would run, those passed over and why, and each transform.

Give the op's arguments in order, or as NAME=VALUE; with none, its first sample is used.
A tensor is [DTYPE:]SHAPE[:LAYOUT][@PLACE], such as 8x3x32x32, float16:64x or 2x3x4x5:nhwc@cpu.
Tensors in a list are joined by +. Anything else is a number, a word, or numbers such as 2,2.

    phisdk explain conv2d 1x3x32x32 16x3x3x3 stride=2 --place sim_xpu
"""

from __future__ import annotations

import argparse
import ast
import json
import re
from typing import Any

from phisdk.core.dtype import DataType
from phisdk.core.errors import InvalidArgumentError
from phisdk.core.layout import DataLayout
from phisdk.core.meta import TensorMeta
from phisdk.core.place import Place
from phisdk.dispatch.explain import explain
from phisdk.dispatch.op import find_op
from phisdk.dispatch.params import Param, Role
from phisdk.dispatch.support import explain_sample
from phisdk.dispatch.tracing import placeholder

_TENSOR = re.compile(r"(?:([a-z]\w+):)?((?:\d+x)*\d+x?|x)(?::([a-z]+))?(?:@(.+))?")


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("op")
    parser.add_argument("arguments", nargs="*", metavar="ARGUMENT")
    parser.add_argument("--place", default="sim", help="where tensors are; default: sim")
    parser.add_argument("--dtype", default="float32", help="their dtype; default: float32")


def _tensor(text: str, args: argparse.Namespace) -> Any:
    match = _TENSOR.fullmatch(text)
    if not match:
        raise InvalidArgumentError(f"{text!r} is not a tensor, such as 2x3 or int64:5x@cpu")
    dtype, sizes, layout, place = match.groups()
    shape = tuple(int(size) for size in sizes.split("x") if size)
    strides = DataLayout(layout or "NCHW").strides(shape)
    where = Place(place or args.place)
    return placeholder(TensorMeta(where, DataType(dtype or args.dtype), shape, strides))


def _value(param: Param, text: str, args: argparse.Namespace) -> Any:
    if param.is_list:
        return [_tensor(part, args) for part in text.split("+")]
    try:
        literal = ast.literal_eval(text.capitalize())
    except (ValueError, SyntaxError):
        literal = text
    is_tensor = param.role is Role.TENSOR or (param.role is Role.OPERAND and "x" in text)
    if is_tensor and literal is not None:
        return _tensor(text, args)
    return text if param.type == "str" and not param.optional else literal


def run(args: argparse.Namespace) -> int:
    op = find_op(args.op)
    params, given = {param.name: param for param in op.params}, {}
    for position, argument in enumerate(args.arguments):
        name, _, text = "".join(argument.lower().split()).rpartition("=")
        name = name or next(iter(list(params)[position:]), f"number {position + 1}")
        if name not in params:
            raise InvalidArgumentError(f"{op} has no argument {name}; it has {', '.join(params)}")
        given[name] = _value(params[name], text, args)
    if given or not op.samples:
        explanation = explain(op, **({"place": args.place} if "place" in params else {}) | given)
    else:
        explanation = explain_sample(op, op.samples[0], DataType(args.dtype), Place(args.place))
    print(json.dumps(explanation.as_dict(), indent=2) if args.json else explanation)
    return 0
