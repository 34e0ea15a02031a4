"""A backend: a kind of device, the dtypes that it stores and the kernels registered for it."""

from __future__ import annotations

import inspect
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass
from typing import Any, Protocol, TypeVar

from phisdk.core.device import Device
from phisdk.core.dtype import CUSTOM_DTYPES, DataType
from phisdk.core.errors import PluginError, UnavailableError
from phisdk.core.layout import DataLayout
from phisdk.core.locks import fork_safe_lock
from phisdk.core.place import BACKEND_NAME, CPU, Place
from phisdk.core.runtime import HOST, Runtime
from phisdk.dispatch.context import KernelContext
from phisdk.dispatch.kernel import Arg, Builder, Kernel, adapt
from phisdk.dispatch.op import Op, find_op
from phisdk.dispatch.plan_cache import forget_plans

API_VERSION = 1

_F = TypeVar("_F", bound=Callable[..., Any])
DTypes = Iterable[DataType | str]


class Generator(Protocol):
    def register(self, backend: Backend) -> None: ...


@dataclass(frozen=True)
class RegionCompiler:
    """`compile(ctx, program)` turns a region of `ops` (all, if None) into a launch, or None."""

    ops: frozenset[Op] | None
    compile: Callable[..., Any]
    constant_weights: bool = False


class Backend:
    """What a plugin returns from `phisdk_backends`.

    `load(backend)` runs once, before the first device opens: the place for slow imports and the
    kernels that need them. `tolerances` (rtol and atol by dtype, op name or "op/dtype") and
    `expected_failures` (a reason by op name or "op/dtype") are for the conformance kit.
    """

    def __init__(
        self,
        name: str,
        device: type[Device],
        *,
        api: int,
        dtypes: DTypes = CUSTOM_DTYPES,
        load: Callable[[Backend], None] | None = None,
        tolerances: Mapping[str, tuple[float, float]] | None = None,
        expected_failures: Mapping[str, str] | None = None,
    ) -> None:
        if not isinstance(name, str) or not BACKEND_NAME.fullmatch(name):
            raise PluginError(
                f"{name!r} cannot name a backend: use a lower-case letter, then lower-case "
                "letters, digits or underscores"
            )
        self.name, self.device, self.api = name, device, api
        self.dtypes = _dtypes(dtypes)
        self.tolerances = dict(tolerances or {})
        self.expected_failures = dict(expected_failures or {})
        self.distribution = ""
        self.kernel_compiler: Any = None
        """What a dialect left here to compile Triton kernels with."""
        self.region_compiler: RegionCompiler | None = None
        self.make_collectives: Callable[..., Any] | None = None
        self._load, self._generating = load, False
        self._kernels: dict[Op | None, list[Kernel]] = {}
        self._runtimes: dict[int, Runtime] = {0: HOST} if name == CPU.backend else {}
        self._lock = fork_safe_lock()

    # Registration

    def kernel(
        self,
        op: Any,
        *,
        dtypes: DTypes | None = None,
        layout: DataLayout | str = DataLayout.NCHW,
        supports: Callable[[KernelContext], Any] | None = None,
        args: Mapping[str, Arg] | None = None,
        arg_for: Callable[[KernelContext, str], Arg | None] | None = None,
        builds: bool = False,
        name: str | None = None,
    ) -> Callable[[_F], _F]:
        """Register `function(ctx, *outputs, *inputs, **attrs)`, or `function(ctx)`, for `op`.

        Arguments arrive dense in `layout`; `DataLayout.ANY` takes any strides. `args` overrides
        that by argument name ("out" for outputs), and `arg_for(ctx, name)` call by call.
        With `builds`, `function(ctx)` runs once for each signature and returns a
        `launch(*outputs, *flat_inputs)`. Of several kernels, the first that accepts is used.
        """
        declared, demand = find_op(op), DataLayout(layout)
        unknown = set(args or ()) - {"out", *(param.name for param in declared.inputs)}
        if unknown:
            raise PluginError(f"{declared} has no argument named {', '.join(sorted(unknown))}")

        def register(function: _F) -> _F:
            build: Builder = function
            ignores: tuple[str, ...] = ()
            if not builds:
                build, ignores = adapt(function, declared, demand is not DataLayout.ANY)
            label = name or getattr(function, "__name__", declared.name)
            options = (supports, args or {}, arg_for, ignores)
            self.add(
                Kernel(label, self.name, declared, self._stored(dtypes), demand, build, *options)
            )
            return function

        return register

    def formulas(
        self,
        *,
        dtypes: DTypes | None = None,
        supports: Callable[[KernelContext], Any] | None = None,
        name: str = "generated",
    ) -> Callable[[_F], _F]:
        """Register one builder for every op that has a `ctx.formula`.

        Its launch gets inputs as they are: any strides, any of `dtypes`, numbers as numbers.
        """

        def register(build: _F) -> _F:
            stored = self._stored(dtypes)
            self.add(Kernel(name, self.name, None, stored, DataLayout.ANY, build, supports))
            return build

        return register

    def generate(self, generator: Generator) -> None:
        """Register the kernels that a code generator, such as a `CDialect`, can write."""
        self._generating = True
        try:
            generator.register(self)
        finally:
            self._generating = False

    def compiler(
        self, *, ops: Iterable[Any] | None = None, constant_weights: bool = False
    ) -> Callable[[_F], _F]:
        """Register `function(ctx, program)`, which is offered whole regions made of `ops`.

        With `constant_weights`, it is called for each set of weights, and `program.scope` holds
        their values on the host.
        """

        def register(function: _F) -> _F:
            claimed = None if ops is None else frozenset(map(find_op, ops))
            self.region_compiler = RegionCompiler(claimed, function, constant_weights)
            if self._runtimes:
                forget_plans()
            return function

        return register

    def collectives(self, factory: _F) -> _F:
        """Register a factory of the plugin's own collectives, used instead of the host's."""
        self.make_collectives = factory
        return factory

    def add(self, kernel: Kernel) -> None:
        kernel.generated |= self._generating
        siblings = self._kernels.setdefault(kernel.op, [])
        for other in siblings:
            taken = other.generated == kernel.generated and set(other.keys) & set(kernel.keys)
            if taken and not (other.supports or other.ignores):
                raise PluginError(
                    f"kernel {kernel.name} would never run: {other.name} already takes every "
                    f"call of {kernel.op or 'a formula'} with key {min(map(str, taken))}"
                )
        siblings.append(kernel)
        if self._runtimes:
            forget_plans()

    def _stored(self, dtypes: DTypes | None) -> tuple[DataType, ...]:
        chosen = self.dtypes if dtypes is None else _dtypes(dtypes)
        return tuple(dtype for dtype in chosen if dtype in self.dtypes)

    # Use

    def kernels(self, op: Op | None) -> list[Kernel]:
        """The kernels named for `op`, or for None those that run formulas."""
        self._ensure_loaded()
        return self._kernels.get(op, [])

    def all_kernels(self) -> list[Kernel]:
        self._ensure_loaded()
        return [kernel for kernels in self._kernels.values() for kernel in kernels]

    def stores(self, runtime: Runtime) -> list[DataType]:
        return [dtype for dtype in self.dtypes if runtime.device.stores(dtype)]

    def validate(self) -> None:
        if self.api != API_VERSION:
            raise PluginError(
                f"it was built for plugin API {self.api}, and this phisdk has API {API_VERSION}"
            )
        if not (inspect.isclass(self.device) and issubclass(self.device, Device)):
            raise PluginError(f"its device, {self.device!r}, is not a subclass of Device")
        if missing := sorted(self.device.__abstractmethods__):
            raise PluginError(f"{self.device.__name__} lacks the method {' and '.join(missing)}")

    def count(self) -> int:
        """How many devices there are. Raises `UnavailableError`, with the reason, for none."""
        count: int = self._attempt("is unavailable", self.device.count)
        if count < 1:
            raise UnavailableError(f"backend {self.name!r} is unavailable: it found no device")
        return count

    def describe(self) -> list[str]:
        """A line about each device, without opening any."""
        describe = self.device.describe
        return [self._attempt("is unavailable", describe, i) for i in range(self.count())]

    def runtime(self, index: int) -> Runtime:
        """Device `index`, opened on first use."""
        if runtime := self._runtimes.get(index):
            return runtime
        with self._lock:
            if index not in self._runtimes:
                place, count = Place(self.name, index), self.count()
                if index >= count:
                    raise UnavailableError(
                        f"there is no {place}: {self.name} has {count} device(s)"
                    )
                self._ensure_loaded()
                device = self._attempt(f"could not open {place}", self.device, index)
                self._runtimes[index] = Runtime(place, device)
            return self._runtimes[index]

    def _ensure_loaded(self) -> None:
        with self._lock:
            load, self._load = self._load, None
            if load is None:
                return
            before = {op: list(kernels) for op, kernels in self._kernels.items()}
            try:
                self._attempt("failed to load", load, self)
            except BaseException:
                self._load, self._kernels = load, before
                raise

    def _attempt(self, failure: str, call: Callable[..., Any], *args: Any) -> Any:
        try:
            return call(*args)
        except (Exception, SystemExit) as error:
            raise UnavailableError(f"backend {self.name!r} {failure}: {cause(error)}") from error

    def __repr__(self) -> str:
        return f"Backend({self.name!r})"


def cause(error: BaseException) -> str:
    return str(error) if isinstance(error, UnavailableError) else f"{type(error).__name__}: {error}"


def _dtypes(dtypes: DTypes) -> tuple[DataType, ...]:
    return tuple(map(DataType, [dtypes] if isinstance(dtypes, (str, DataType)) else dtypes))
