"""The functions that users call. A warm call is one dictionary look-up, then the plan."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, Protocol, cast

from phisdk.core.errors import DTypeError, InvalidArgumentError
from phisdk.core.tensor import Tensor
from phisdk.core.variables import LoDTensor, SelectedRows, Variable
from phisdk.dispatch.config import MODE
from phisdk.dispatch.infer import flatten, infer
from phisdk.dispatch.op import OPS, Op
from phisdk.dispatch.params import REQUIRED, Param, Role
from phisdk.dispatch.plan_cache import remember
from phisdk.dispatch.planner import plan


class OpFunction(Protocol):
    op: Op
    __name__: str

    def __call__(self, *args: Any, **kwargs: Any) -> Any: ...


def op(name: str | None = None, **options: Any) -> Callable[[Callable[..., Any]], OpFunction]:
    """Declare an op by its inference function. `options` are the fields of `Op`."""

    def declare(declaration: Callable[..., Any]) -> OpFunction:
        declared = Op(name or declaration.__name__, declaration, **options)
        OPS[declared.name] = declared
        return make_function(declared)

    return declare


def composite(**options: Any) -> Callable[[Callable[..., Any]], OpFunction]:
    """Declare an op by its decomposition alone. Kernels can still be registered for it."""
    return lambda function: op(composite=True, decomposition=function, **options)(function)


def _key_of(param: Param) -> str:
    name = "item" if param.is_list else param.name
    if param.role is Role.ATTRIBUTE:
        listed = param.type in ("Ints", "Dims")
        return f"tuple({name}) if {name}.__class__ is list else {name}" if listed else name
    if param.role is Role.SCALAR:
        return f"{name}.__class__"
    key = f"{name}.meta"
    if param.optional or param.role is Role.OPERAND:
        key += f" if {name}.__class__ is Tensor else {name}.__class__"
    return f"tuple([{key} for item in {param.name}])" if param.is_list else key


def _source(op: Op) -> str:
    """The op's function, and `key_of`, which spells the same key for the cold path."""
    key = ", ".join(["mode()", *(f"({_key_of(param)})" for param in op.params)])
    names = "".join(f"{param.name}, " for param in op.params)
    flat = "".join(f"{'*' * param.is_list}{param.name}, " for param in op.inputs)
    single = op.output_count == 1
    out_key = "out.meta" if single else "tuple([item.meta for item in out])"
    signature = [p.name if p.default is REQUIRED else f"{p.name}=None" for p in op.params]
    signature.insert(sum(not param.keyword_only for param in op.params), "*")
    return f"""
def function({", ".join(signature)}, out=None):
    try:
        run = plans[{key}] if out is None else plans[{key}, {out_key}]
    except (KeyError, AttributeError, TypeError):
        pass
    else:
        return run({flat}) if out is None else run({flat}{"" if single else "*"}out)
    return cold(({names}), out)

def key_of({names}out):
    return ({key}) if out is None else ({key}, {out_key})
"""


_COMPILED: dict[str, Any] = {}


def make_function(op: Op) -> OpFunction:
    """The function that calls `op`."""
    source = _source(op)
    if source not in _COMPILED:
        _COMPILED[source] = compile(source, "<phisdk op>", "exec")
    namespace: dict[str, Any] = {"plans": op.plans, "mode": MODE.get, "Tensor": Tensor}
    exec(_COMPILED[source], namespace)
    namespace["cold"] = partial(_cold_call, op, namespace["key_of"])
    function = namespace["function"]
    optional = [param for param in op.params if param.default is not REQUIRED]
    function.__defaults__ = tuple(p.default for p in optional if not p.keyword_only)
    function.__kwdefaults__ = {p.name: p.default for p in optional if p.keyword_only} | {
        "out": None
    }
    function.__code__ = function.__code__.replace(co_name=op.name)
    function.__name__ = function.__qualname__ = op.name
    function.__module__, function.__doc__, function.op = "phisdk.ops", op.doc, op
    op.function = function
    return cast(OpFunction, function)


def clean_arguments(op: Op, given: Sequence[Any]) -> dict[str, Any]:
    """Every argument by name, in normal form, with the dense tensor of any variable."""

    def unwrap(value: Any) -> Any:
        if isinstance(value, SelectedRows) and op.name != "copy":
            raise DTypeError(f"{op} takes dense tensors; use to_dense on a SelectedRows first")
        return value.tensor if isinstance(value, Variable) else value

    return {p.name: p.clean(unwrap(v), op.name) for p, v in zip(op.params, given, strict=True)}


def clean_outs(op: Op, out: Any) -> list[Tensor]:
    if out is None:
        return []
    outs = list(out) if isinstance(out, (tuple, list)) and op.output_count > 1 else [out]
    outs = [item.tensor if isinstance(item, LoDTensor) else item for item in outs]
    if len(outs) != op.output_count or not all(isinstance(item, Tensor) for item in outs):
        raise DTypeError(f"{op}: `out` must be {op.output_count} tensor(s)")
    return outs


def _cold_call(op: Op, key_of: Callable[..., Any], given: Sequence[Any], out: Any) -> Any:
    arguments, outs = clean_arguments(op, given), clean_outs(op, out)
    key = key_of(*arguments.values(), None if not outs else outs if len(outs) > 1 else outs[0])
    run = op.plans.get(key)
    if run is None:
        run = plan(infer(op, arguments, outs), MODE.get())
        remember(op.plans, key, run)
    raw = dict(zip(arguments, given, strict=True))
    if all(raw[param.name] is arguments[param.name] for param in op.inputs):
        # Attributes as this caller spells them ("sim", "float32") reach the same plan next time.
        with contextlib.suppress(TypeError, AttributeError):
            remember(op.plans, key_of(*given, out), run)
    result = run(*flatten(op, arguments)[0], *outs)
    variables = [value for value in given if isinstance(value, Variable)]
    if out is not None or not variables:
        return out if isinstance(out, LoDTensor) else result
    return _rewrap(op, variables, result)


def _rewrap(op: Op, variables: list[Variable], result: Any) -> Any:
    """A result with the rows of a ragged input keeps its LoD."""
    first = variables[0]
    if not op.pointwise or not isinstance(result, Tensor):
        return result
    lods = {variable.lod for variable in variables if isinstance(variable, LoDTensor)}
    if len(lods) > 1:
        raise InvalidArgumentError(f"{op}: the inputs have different LoDs: {sorted(lods)}")
    same_rows = result.ndim == first.tensor.ndim and len(result) == len(first.tensor)
    return first.with_tensor(result) if same_rows else result
