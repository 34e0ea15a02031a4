"""Bind kernel calls once, so that a launch costs little more than the driver call."""

import contextlib
import functools
from collections.abc import Callable, Iterable, Sequence
from typing import Any, ParamSpec, cast

import torch

from .._triton.compiler import (
    Loaded,
    Signature,
    active_driver,
    compile_together,
    load_kernel,
    load_publicly,
)
from .._triton.interpreter import load_interpreted
from .arguments import ALIGNMENT, Buffer, Call, Scalar, Scratch, Tiles
from .choice import Choice
from .machine import Machine

Parameter = Buffer | Scalar | None
P = ParamSpec("P")

PLANS_PER_FAMILY = 1024
_plan_caches: list[Any] = []


class Plan:
    """Calls to run in order. `plan.run(...)` takes one value for each of `parameters`.

    A buffer is a torch tensor or an address. A parameter that is None takes any value and ignores
    it. Kernels compile on the first run, and again for each pattern of unaligned pointers.
    `unaligned` then replaces `calls`, which is required if those use `Tiles`.
    """

    run: Callable[..., None]

    def __init__(
        self,
        machine: Machine,
        parameters: Sequence[Parameter],
        calls: Iterable[Call],
        *,
        unaligned: Callable[[], "Plan"] | None = None,
        choice: Choice | None = None,
    ) -> None:
        self.machine = machine
        self.choice = choice
        self.parameters = tuple(parameters)
        self.calls = tuple(call for call in calls if all(call.grid))
        self.run = _Writer(self, unaligned).function()

    @property
    def prefers_vendor(self) -> bool:
        """Whether torch's cuBLAS or cuDNN route should be faster; see `choice` for why."""
        return self.choice is not None and self.choice.prefers_vendor

    def __call__(self, *values: Any) -> None:
        self.run(*values)


class _Variants(dict[tuple[bool, ...], list[Loaded]]):
    """Loaded kernels, by which of a plan's buffers are unaligned. The key is () when none is."""

    def __init__(self, machine: Machine, calls: Sequence[Call], buffers: Sequence[Buffer]) -> None:
        self.machine, self.calls, self.buffers = machine, calls, buffers
        self.owners: list[Any] = []  # Triton unloads a kernel when its owner is collected

    def __missing__(self, pattern: tuple[bool, ...]) -> list[Loaded]:
        unaligned = {buffer for buffer, flag in zip(self.buffers, pattern, strict=False) if flag}
        self[pattern] = [self._load(call, unaligned) for call in self.calls]
        return self[pattern]

    def _load(self, call: Call, unaligned: set[Buffer]) -> Loaded:
        loaded, owner = _load(self.machine, call.signature(unaligned))
        self.owners.append(owner)
        return loaded


def _load(machine: Machine, signature: Signature) -> tuple[Loaded, Any]:
    if machine.interpreted:
        return load_interpreted(signature.kernel, signature.types), None
    if machine.public:
        return load_publicly(signature, machine.index), None
    return load_kernel(signature, machine.target, machine.index)


def load_source(machine: Machine, source: Any, metadata: Any) -> Callable[..., None]:
    """A kernel that Triton specialised for another backend, as `launch(grid, *arguments)`.

    Pointers among the arguments are addresses.
    """
    signature = Signature.of(source, metadata)
    loading = functools.cache(functools.partial(_load, machine, signature))

    def launch(grid: tuple[int, int, int], *arguments: Any) -> None:
        if machine.select:
            machine.select()
        is_cuda = machine.device.type == "cuda"
        with torch.cuda.device(machine.index) if is_cuda else contextlib.nullcontext():
            stream = active_driver().get_current_stream(machine.index) if is_cuda else 0
            (run, function, packed), _ = loading()
            run(*grid, stream, function, packed, None, None, None, *arguments)

    return launch


class _Writer:
    """Writes a plan's `run` as straight-line Python: loops over arguments would cost more than
    the launch. Values go in its globals, so plans of one structure share the compiled code."""

    def __init__(self, plan: Plan, unaligned: Callable[[], Plan] | None) -> None:
        self.machine, self.calls = plan.machine, plan.calls
        self.names = [f"p{i}" for i in range(len(plan.parameters))]
        self.slots: dict[Any, str] = {
            slot: name for slot, name in zip(plan.parameters, self.names, strict=True) if slot
        }
        self.buffers = {slot: name for slot, name in self.slots.items() if isinstance(slot, Buffer)}
        self.unaligned = unaligned
        self.lines: list[str] = []
        self.globals: dict[str, Any] = {
            "address": _address,
            "device": self.machine.device,
            "unaligned": unaligned and functools.cache(unaligned),
            "variants": _Variants(self.machine, self.calls, list(self.buffers)),
        }

    def function(self) -> Callable[..., None]:
        if self.calls:
            self._write_addresses()
            self._write_device()
            self._write_variant()
            for number, call in enumerate(self.calls):
                self._write_call(number, call)
        body = "".join(f"    {line}\n" for line in self.lines or ["pass"])
        exec(_code(f"def run({', '.join(self.names)}):\n{body}"), self.globals)
        return self.globals["run"]

    def _constant(self, value: Any) -> str:
        name = f"c{len(self.globals)}"
        self.globals[name] = value
        return name

    def _write_addresses(self) -> None:
        for buffer, name in self.buffers.items():
            dtype = self._constant(buffer.dtype)
            self.lines.append(
                f"if type({name}) is not int: {name} = address({name}, {dtype}, device)"
            )

    def _write_device(self) -> None:
        machine = self.machine
        if machine.interpreted or machine.public:
            self.lines.append("stream = 0")
            if machine.select:
                self.lines.append(f"{self._constant(machine.select)}()")
        elif not (driver := _driver_of(machine)):
            self.globals["refuse"] = functools.partial(_refuse, machine)
            self.lines.append("refuse()")
        else:
            self.globals["current_device"] = driver.get_current_device
            self.globals["current_stream"] = driver.get_current_stream
            # Unlike Triton's switch, torch's makes no context on the GPU that it returns to.
            switch = machine.driver.on_device if machine.driver else torch.cuda.device
            self.globals["switched"] = functools.partial(_switched, switch, machine.index)
            again = f"switched(run, {', '.join(self.names)})"
            self.lines.append(f"if current_device() != {machine.index}: return {again}")
            self.lines.append(f"stream = current_stream({machine.index})")
            if self.unaligned and not machine.driver:
                # Encoding a descriptor needs a context, which autograd's threads lack until their
                # first call of the CUDA runtime. This call is cheap, and allowed during a capture.
                self.lines.append(f"{self._constant(torch.cuda.is_current_stream_capturing)}()")

    def _write_variant(self) -> None:
        names = self.buffers.values()
        any_unaligned = f"({' | '.join(names) or 0}) & {ALIGNMENT - 1}"
        if self.unaligned:
            self.lines.append(
                f"if {any_unaligned}: return unaligned().run({', '.join(self.names)})"
            )
            self.lines.append("loaded = variants[()]")
        else:
            pattern = "".join(f"{name} & {ALIGNMENT - 1} != 0, " for name in names)
            self.lines.append(f"loaded = variants[({pattern}) if {any_unaligned} else ()]")

    def _write_call(self, number: int, call: Call) -> None:
        grid = ", ".join(map(self._constant, call.grid))
        arguments = ", ".join(map(self._expression, call.arguments))
        self.lines.append(f"launch, function, metadata = loaded[{number}]")
        self.lines.append(
            f"launch({grid}, stream, function, metadata, None, None, None, {arguments})"
        )

    def _expression(self, value: Any) -> str:
        if not _has_placeholder(value):
            return self._constant(value)
        if isinstance(value, tuple):
            return f"({''.join(f'{self._expression(item)}, ' for item in value)})"
        if isinstance(value, Tiles):
            if not self.unaligned:
                raise ValueError("a plan that uses Tiles needs another for unaligned pointers")
            return f"{self._constant(value.at)}({self._expression(value.buffer)})"
        if isinstance(value, Scratch) and value not in self.slots:
            name = f"s{len(self.slots)}"
            self.lines.append(f"{name} = {self._constant(_allocator(self.machine, value))}()")
            self.slots[value] = f"{name}.data_ptr()"
        if value not in self.slots:
            raise ValueError(f"a call uses {value}, which is not among the plan's parameters")
        return self.slots[value]


def _has_placeholder(value: Any) -> bool:
    if isinstance(value, tuple):
        return any(map(_has_placeholder, value))
    return isinstance(value, Buffer | Scalar | Tiles)


@functools.lru_cache(maxsize=PLANS_PER_FAMILY)
def _code(source: str) -> Any:
    return compile(source, "<phisdk_kernels launch>", "exec")


def _address(tensor: Any, dtype: torch.dtype, device: torch.device) -> int:
    if not isinstance(tensor, torch.Tensor):
        raise TypeError(f"a buffer is a torch tensor or an address, not {type(tensor).__name__}")
    if tensor.dtype is not dtype or tensor.device != device:
        raise ValueError(
            f"expected a {dtype} tensor on {device}, not a {tensor.dtype} one on {tensor.device}"
        )
    return tensor.data_ptr()


def _allocator(machine: Machine, scratch: Scratch) -> Callable[[], Any]:
    if machine.allocate:
        return functools.partial(machine.allocate, scratch.numel * scratch.dtype.itemsize)
    empty = _poisoned if machine.interpreted else torch.empty
    return functools.partial(empty, scratch.numel, dtype=scratch.dtype, device=machine.device)


def _poisoned(numel: int, **options: Any) -> torch.Tensor:
    """Fresh host memory is mostly zeros, which would hide a read of unwritten scratch."""
    scratch = torch.empty(numel, **options)
    scratch.view(torch.uint8).fill_(255)
    return scratch


def _driver_of(machine: Machine) -> Any:
    """None for a machine that is only described."""
    return active_driver() if machine.device.type == "cuda" else machine.driver


def _switched(switch: Any, index: int, run: Callable[..., None], *values: Any) -> None:
    with switch(index):
        run(*values)


def _refuse(machine: Machine) -> None:
    raise RuntimeError(
        f"this {machine.name} is only a description; plan for machine_for('cuda'), "
        "stand_in(machine) or machine.interpreting() to run"
    )


def precompile(plans: Iterable[Plan]) -> None:
    """Compile the kernels of many plans in parallel, which shortens a model's first run."""
    compile_together(
        (call.signature(), plan.machine.target, _driver_of(plan.machine))
        for plan in set(plans)
        if not (plan.machine.interpreted or plan.machine.public)
        for call in plan.calls
    )


def cached_plan(planner: Callable[P, Plan]) -> Callable[P, Plan]:
    cached = functools.lru_cache(maxsize=PLANS_PER_FAMILY)(planner)
    _plan_caches.append(cached)
    return cast(Callable[P, Plan], cached)


def forget_plans() -> None:
    """Later calls of the plan functions choose their settings afresh."""
    for cache in _plan_caches:
        cache.cache_clear()
