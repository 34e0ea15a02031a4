"""One kernel call, with placeholders for the arguments that arrive at run time."""

import dataclasses
import math
import types
from collections.abc import Collection
from typing import Any, overload

import torch
import triton.language as tl

from .._triton.compiler import Path, Signature, constexpr_positions, is_kernel
from .spec import Ints, Spec

ALIGNMENT = 16  # bytes, for 128-bit loads

TRITON_TYPES = {
    torch.bool: "u1",
    torch.int8: "i8",
    torch.int16: "i16",
    torch.int32: "i32",
    torch.int64: "i64",
    torch.uint8: "u8",
    torch.uint16: "u16",
    torch.uint32: "u32",
    torch.uint64: "u64",
    torch.float8_e4m3fn: "fp8e4nv",
    torch.float8_e5m2: "fp8e5",
    torch.float16: "fp16",
    torch.bfloat16: "bf16",
    torch.float32: "fp32",
    torch.float64: "fp64",
}
_SCALARS = (torch.bool, torch.int32, torch.int64, torch.uint64, torch.float32, torch.float64)
_GRID_LIMITS = (2**31 - 1, 65_535, 65_535)
# Triton's default for fusing a multiply and an add changes between versions.
# Without `maxnreg`, NVIDIA's assembler may spill a few registers to fit in one more program.
_OPTIONS = {"num_warps": 4, "num_stages": 1, "enable_fp_fusion": True, "maxnreg": None}


@dataclasses.dataclass(frozen=True, eq=False)
class Buffer:
    """A pointer that the caller supplies, as a torch tensor or an address."""

    dtype: torch.dtype

    def __post_init__(self) -> None:
        if self.dtype not in TRITON_TYPES:
            raise TypeError(f"Triton has no type for {self.dtype}")

    @overload
    @staticmethod
    def of(spec: None) -> None: ...
    @overload
    @staticmethod
    def of(spec: Spec) -> "Buffer": ...
    @staticmethod
    def of(spec: Spec | None) -> "Buffer | None":
        return None if spec is None else Buffer(spec.dtype)


@dataclasses.dataclass(frozen=True, eq=False)
class Scratch(Buffer):
    """Uninitialised memory from torch's allocator, shared by the calls of one run."""

    numel: int


@dataclasses.dataclass(frozen=True, eq=False)
class Scalar:
    """A number that the caller supplies. Its value never causes a compilation."""

    dtype: torch.dtype

    def __post_init__(self) -> None:
        if self.dtype not in _SCALARS:
            raise TypeError(f"a scalar must be one of {_SCALARS}, not {self.dtype}")


@dataclasses.dataclass(frozen=True, eq=False)
class Tiles:
    """A tensor descriptor over a buffer, for Hopper's bulk copy engine."""

    buffer: Buffer
    shape: Ints
    strides: Ints
    block_shape: Ints

    def at(self, address: int) -> Any:
        """What Triton's launcher reads of a TensorDescriptor, which itself demands a tensor."""
        return types.SimpleNamespace(
            base=types.SimpleNamespace(data_ptr=lambda: address, dtype=self.buffer.dtype),
            shape=list(self.shape),
            strides=list(self.strides),
            block_shape=list(self.block_shape),
            padding="zero",
            round_f32_to_tf32=False,
        )


class Varying(int):
    """An integer, such as a sequence length, whose value should not select another binary."""


class Call:
    """`Call(kernel, grid, *args, **kwargs)` describes `kernel[grid](*args, **kwargs)`.

    Arguments are numbers, None, jitted functions, placeholders and tuples of those. The compiler
    is told which integers are 1 or multiples of 4, 8 or 16. `wide` passes all integers as int64.
    """

    def __init__(
        self, kernel: Any, grid: int | Ints, /, *args: Any, wide: bool = False, **kwargs: Any
    ) -> None:
        if not is_kernel(kernel):
            raise TypeError(f"{kernel!r} is not a compilable kernel; is TRITON_INTERPRET set?")
        self.kernel = kernel
        self.wide = wide
        self.options = {name: kwargs.pop(name, default) for name, default in _OPTIONS.items()}
        sizes = grid if isinstance(grid, tuple) else (grid,)
        self.grid = (*sizes, 1, 1)[:3]
        if len(sizes) > 3 or not all(
            type(n) is int and 0 <= n <= most
            for n, most in zip(self.grid, _GRID_LIMITS, strict=True)
        ):
            raise ValueError(f"a grid is up to three integers within {_GRID_LIMITS}, not {grid}")
        bound = kernel.signature.bind(*args, **kwargs)
        bound.apply_defaults()
        self.arguments = tuple(bound.arguments.values())

    def signature(self, unaligned: Collection[Buffer] = ()) -> Signature:
        constants: list[tuple[Path, Any]] = []
        divisors: list[tuple[Path, int]] = []
        declared = {(position,) for position in constexpr_positions(self.kernel)}

        def classify(path: Path, value: Any) -> Any:
            if path in declared or _is_constant(value):
                constants.append((path, value))
                return "constexpr"
            if isinstance(value, tuple):
                return tuple(classify((*path, i), item) for i, item in enumerate(value))
            if isinstance(value, Buffer) and value not in unaligned:
                divisors.append((path, ALIGNMENT))
            elif type(value) is int and value % 4 == 0:
                divisors.append((path, math.gcd(value, 16)))
            return self._type_of(value)

        kinds = tuple(classify((i,), value) for i, value in enumerate(self.arguments))
        options = tuple(self.options.items())
        return Signature(self.kernel, kinds, tuple(divisors), options, tuple(constants))

    def _type_of(self, value: Any) -> str:
        match value:
            case Buffer():
                return "*" + TRITON_TYPES[value.dtype]
            case Scalar():
                return TRITON_TYPES[value.dtype]
            case Tiles():
                return f"tensordesc<{TRITON_TYPES[value.buffer.dtype]}{list(value.block_shape)}>"
            case bool():
                return "u1"
            case int() if -(2**63) <= value < 2**63:
                return "i64" if self.wide or not -(2**31) <= value < 2**31 else "i32"
            case float():
                return "fp32"
        raise TypeError(f"{self.kernel.__name__} cannot take {value!r} as an argument")


def _is_constant(value: Any) -> bool:
    if type(value) is int:
        return value == 1
    return value is None or isinstance(value, str | tl.dtype) or is_kernel(value)
