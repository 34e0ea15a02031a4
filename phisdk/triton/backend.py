"""Triton's compiler backend for phisdk's devices.

Its binary is the text of TTIR. The rest of the compilation waits for the first launch, whose
tensors say which device it is for.
"""

from __future__ import annotations

import dataclasses
from types import ModuleType
from typing import Any

from triton._C.libtriton import ir, passes
from triton.backends import Backend, backends
from triton.backends.compiler import BaseBackend, GPUTarget
from triton.language.extra.cuda import libdevice

NAME = "phi"
TARGET = GPUTarget(NAME, 0, 32)
_REVISION = "1"
"""Raise this when the passes change, since Triton keeps their result on disk."""


@dataclasses.dataclass(frozen=True)
class Options:
    """Every option of a GPU's launch is taken, so that its kernels run unchanged."""

    enable_fp_fusion: bool = True
    debug: bool = False
    sanitize_overflow: bool = True
    launch_cooperative_grid: bool = False

    # What Triton's front end asks.
    backend_name: str = NAME
    arch: str = NAME
    warp_size: int = TARGET.warp_size
    supported_fp8_dtypes: tuple[str, ...] = ("fp8e4nv", "fp8e5")
    deprecated_fp8_dot_operand_dtypes: tuple[str, ...] = ()
    default_dot_input_precision: str = "ieee"
    allowed_dot_input_precisions: tuple[str, ...] = ("ieee", "tf32", "tf32x3", "bf16x3", "bf16x6")
    max_num_imprecise_acc_default: int = 0
    instrumentation_mode: str = ""
    fpsan_homomorphic_casts: bool = False

    # Hints that mean nothing here.
    num_warps: int = 4
    num_ctas: int = 1
    num_stages: int = 3
    maxnreg: int | None = None
    launch_pdl: bool = False
    enable_reflect_ftz: bool = False
    extern_libs: Any = None
    ir_override: str | None = None
    waves_per_eu: int = 0
    matrix_instr_nonkdim: int = 0
    kpack: int = 1

    def __post_init__(self) -> None:
        if self.num_warps < 1 or self.num_warps & self.num_warps - 1:
            raise ValueError(f"num_warps must be a power of 2, not {self.num_warps}")
        if self.launch_cooperative_grid:
            raise ValueError("a cooperative launch needs all programs to run at once, as on a GPU")

    def hash(self) -> str:
        return repr(self)


class PhiBackend(BaseBackend):
    binary_ext = NAME

    @staticmethod
    def supports_target(target: Any) -> bool:
        return target.backend == NAME

    def hash(self) -> str:
        return _REVISION

    def parse_options(self, options: dict[str, Any]) -> Options:
        names = {field.name for field in dataclasses.fields(Options)}
        given = {name: x for name, x in options.items() if name in names and x is not None}
        given["sanitize_overflow"] = given.get("sanitize_overflow", True) and given.get(
            "debug", False
        )
        return Options(**given)

    def pack_metadata(self, metadata: Any) -> None:
        return None

    def get_codegen_implementation(self, options: Options) -> dict[str, Any]:
        return {"min_dot_size": lambda left, right: (1, 1, 1)}

    def get_module_map(self) -> dict[str, ModuleType]:
        return {"triton.language.extra.libdevice": libdevice}

    def load_dialects(self, context: Any) -> None:
        """TTIR needs no others."""

    def add_stages(self, stages: dict[str, Any], options: Options, language: Any) -> None:
        stages["ttir"] = _simplify
        stages[NAME] = _as_text


def register_backend() -> None:
    """This alone changes nothing for a kernel that is not compiled for our target."""
    backends.setdefault(NAME, Backend(PhiBackend, _Inactive))


class _Inactive:
    """Triton refuses to choose between two active drivers, so ours is set when it is wanted."""

    @staticmethod
    def is_active() -> bool:
        return False


def _simplify(module: Any, metadata: dict[str, Any]) -> Any:
    manager = ir.pass_manager(module.context)
    passes.common.add_inliner(manager)
    if hasattr(passes.ttir, "add_rewrite_tensor_pointer"):  # Later versions have no block pointers.
        passes.ttir.add_rewrite_tensor_pointer(manager)
    passes.ttir.add_rewrite_tensor_descriptor_to_pointer(manager)
    passes.common.add_canonicalizer(manager)
    passes.ttir.add_combine(manager)
    passes.common.add_cse(manager)
    passes.common.add_symbol_dce(manager)
    manager.run(module, "make_ttir")
    return module


def _as_text(module: Any, metadata: dict[str, Any]) -> bytes:
    metadata["name"], metadata["shared"] = module.get_entry_func_name(), 0
    return str(module).encode()
