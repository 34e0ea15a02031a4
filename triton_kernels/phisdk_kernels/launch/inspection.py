"""Compile a plan without running it, and read the machine code."""

import dataclasses
import re
import subprocess
import tempfile
from typing import Any

from .._triton.compiler import compile_kernel, cuobjdump_path
from .plan import Plan


@dataclasses.dataclass(frozen=True)
class Report:
    name: str
    shared_bytes: int
    fits: bool  # the machine's shared memory
    registers: int
    spilled_bytes: int
    wide_loads: bool  # 128 bits a thread, or the bulk copy engine
    wide_stores: bool
    wgmma: bool
    tma: bool
    assembly: str = dataclasses.field(repr=False)  # SASS or AMDGCN


def inspect_plan(plan: Plan) -> list[Report]:
    """One report a call, for aligned buffers. The machine may be a description, such as H100."""
    machine = plan.machine
    if machine.backend == "interpreter":
        raise ValueError("the interpreter has no machine code; plan for A100, H100 or MI300X")
    read = _read_cuda if machine.backend == "cuda" else _read_hip
    reports = []
    for call in plan.calls:
        compiled = compile_kernel(call.signature(), machine.target)
        shared = compiled.metadata.shared
        reports.append(
            Report(compiled.name, shared, shared <= machine.shared_bytes, **read(compiled))
        )
    return reports


def _number(pattern: str, text: str) -> int:
    return int(re.findall(pattern, text)[0])


def _read_cuda(compiled: Any) -> dict[str, Any]:
    with tempfile.NamedTemporaryFile(suffix=".cubin") as file:
        file.write(compiled.asm["cubin"])
        file.flush()
        command = [cuobjdump_path(), "-res-usage", "-sass", file.name]
        sass = subprocess.run(command, check=True, capture_output=True, text=True).stdout
    # The assembler may reserve a frame that no instruction reads or writes.
    uses_stack = bool(re.search(r"\b(STL|LDL)\b", sass))
    return {
        "registers": _number(r"REG:(\d+)", sass),
        "spilled_bytes": _number(r"STACK:(\d+)", sass) if uses_stack else 0,
        "wide_loads": bool(re.search(r"\bLDG(STS)?\.[\w.]*128|\bUTMALDG", sass)),
        "wide_stores": bool(re.search(r"\bSTG\.[\w.]*128|\bUTMASTG", sass)),
        "wgmma": bool(re.search(r"\b[HQI]GMMA", sass)),
        "tma": "UTMALDG" in sass,
        "assembly": sass,
    }


def _read_hip(compiled: Any) -> dict[str, Any]:
    assembly = compiled.asm["amdgcn"]
    return {
        "registers": _number(r"\.vgpr_count:\s+(\d+)", assembly),
        "spilled_bytes": _number(r"\.private_segment_fixed_size:\s+(\d+)", assembly),
        "wide_loads": "load_dwordx4" in assembly,
        "wide_stores": "store_dwordx4" in assembly,
        "wgmma": False,
        "tma": False,
        "assembly": assembly,
    }
