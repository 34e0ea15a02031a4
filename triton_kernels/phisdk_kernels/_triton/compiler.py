"""Compile one specialisation of a kernel, and load it onto a device."""

import dataclasses
import functools
from collections.abc import Callable, Iterable
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import triton
import triton.language as tl
from triton.backends.compiler import GPUTarget
from triton.compiler import ASTSource
from triton.compiler.code_generator import ASTFunction
from triton.runtime import driver

from . import LOCK, patched

Path = tuple[int, ...]
Target = tuple[str, int | str, int]  # backend, architecture, lanes in a warp
# Called as run(x, y, z, stream, function, metadata, None, None, None, *arguments).
Loaded = tuple[Callable[..., None], Any, Any]

CACHED_KERNELS = 4096
_PORTABLE_OPTIONS = ("num_warps", "num_ctas", "num_stages", "maxnreg", "enable_fp_fusion", "debug")


@dataclasses.dataclass(frozen=True)
class Signature:
    """All that decides a kernel's machine code. A path indexes nested tuple arguments."""

    kernel: Any
    types: tuple[Any, ...]
    divisors: tuple[tuple[Path, int], ...]
    options: tuple[tuple[str, Any], ...]
    constants: tuple[tuple[Path, Any], ...] = dataclasses.field(compare=False)
    # 1, 1.0 and True are equal in Python, as are 0.0 and -0.0, so constants compare by spelling.
    spelling: tuple[Any, ...] = dataclasses.field(init=False)

    def __post_init__(self) -> None:
        spelling = tuple((path, _spell(value)) for path, value in self.constants)
        object.__setattr__(self, "spelling", spelling)

    @classmethod
    def of(cls, source: Any, metadata: Any) -> "Signature":
        """From the source and the options that Triton's JIT gave to a backend."""
        divisors = tuple((path, hints[0][1]) for path, hints in source.attrs.items() if hints)
        options = tuple((name, getattr(metadata, name)) for name in _PORTABLE_OPTIONS)
        types, constants = tuple(source.signature.values()), tuple(source.constants.items())
        return cls(source.fn, types, divisors, options, constants)

    def without_hints(self) -> "Signature":
        """For a backend that makes no use of alignment."""
        return dataclasses.replace(self, divisors=())


def _spell(value: Any) -> Any:
    if isinstance(value, tuple):
        return tuple(map(_spell, value))
    return value if is_kernel(value) else repr(value)


def is_kernel(value: object) -> bool:
    return isinstance(value, triton.JITFunction)


def constexpr_positions(kernel: Any) -> list[int]:
    return kernel.constexprs


def _retyped(value: Any) -> Any:
    """Triton 3.6 types a nested tuple argument before it fills in the constants, which then read
    as None after any loop."""
    if isinstance(value, tl.tuple):
        value.type = tl.tuple_type([_retyped(item).type for item in value], value.type.fields)
    return value


_stock_arguments = ASTFunction.deserialize
_REPAIRS = [(ASTFunction, "deserialize", lambda *args: _retyped(_stock_arguments(*args)))]


@functools.lru_cache(maxsize=CACHED_KERNELS)
def _compile(signature: Signature, target: Target) -> Any:
    kernel = signature.kernel
    source = ASTSource(
        kernel,
        dict(zip(kernel.arg_names, signature.types, strict=True)),
        dict(signature.constants),
        {path: [["tt.divisibility", divisor]] for path, divisor in signature.divisors},
    )
    # NVIDIA's maths library would otherwise read a subnormal as zero, making its logarithm -inf.
    options = dict(signature.options) | (
        {"enable_reflect_ftz": False} if target[0] == "cuda" else {}
    )
    return triton.compile(source, target=GPUTarget(*target), options=options)


def compile_kernel(signature: Signature, target: Target) -> Any:
    """Needs no GPU. Binaries also persist in Triton's own disk cache."""
    with LOCK, patched(_REPAIRS):
        return _compile(signature, target)


def _prepare(signature: Signature, target: Target, owner: Any) -> None:
    compiled = _compile(signature, target)
    if owner:  # Triton 3.6 runs a C compiler for each kind of launcher, and keeps the result
        owner.launcher_cls(compiled.src, compiled.metadata)


def compile_together(jobs: Iterable[tuple[Signature, Target, Any]]) -> None:
    """Fill the caches from several threads; LLVM and the assembler release the GIL.

    A job ends with the driver that will launch the kernel, or None.
    """
    with LOCK, patched(_REPAIRS), ThreadPoolExecutor() as pool:
        for done in [pool.submit(_prepare, *job) for job in set(jobs)]:
            done.result()


@functools.lru_cache(maxsize=CACHED_KERNELS)
def _instance(signature: Signature, target: Target, owner: Any, index: int) -> Any:
    """A compiled kernel belongs to the device that first runs it, so each gets a copy."""
    compiled = _compile(signature, target)
    return type(compiled)(compiled.src, compiled.metadata_group, compiled.hash)


def load_kernel(signature: Signature, target: Target, index: int) -> tuple[Loaded, Any]:
    """The launcher on the current device, and the object that keeps its code loaded."""
    with LOCK, patched(_REPAIRS):
        compiled = _instance(signature, target, driver.active, index)
        run = compiled.run
    return (run, compiled.function, compiled.packed_metadata), compiled


@functools.lru_cache(maxsize=CACHED_KERNELS)
def _own_instance(signature: Signature, target: Target, index: int) -> Any:
    return _compile.__wrapped__(signature, target)


def load_publicly(signature: Signature, index: int) -> Loaded:
    """The same on any backend, with nothing but `triton.compile` and `compiled[grid]`."""
    target = driver.active.get_current_target()
    with LOCK, patched(_REPAIRS):
        compiled = _own_instance(signature, (target.backend, target.arch, target.warp_size), index)

    def run(*arguments: Any) -> None:
        compiled[arguments[:3]](*arguments[9:])

    return run, None, None


def active_driver() -> Any:
    """Offers get_current_device and get_current_stream."""
    return driver.active


def describe_current_device() -> tuple[Target, int]:
    """The target of the current device, and the shared memory that one program may use."""
    active = driver.active
    target = active.get_current_target()
    shared = active.utils.get_device_properties(active.get_current_device())["max_shared_mem"]
    return (target.backend, target.arch, target.warp_size), shared


def cuobjdump_path() -> str:
    return triton.knobs.nvidia.cuobjdump.path
