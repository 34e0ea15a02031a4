"""Writes support.md from the op declarations. Needs triton and a C compiler."""

from pathlib import Path

import phisdk
from phisdk.dispatch.kernel import kernel_parameters
from phisdk.dispatch.op import OPS, Op

PAGE = Path(__file__).with_name("support.md")
BACKENDS = {"cpu, sim": "sim", "gpu": "gpu_interp", "cc, opencl": "cc", "sim_xpu": "sim_xpu"}
INTRODUCTION = """\
# Support table

How each backend runs each op's plainest call, in float32 where the op takes that.
`phisdk kernels BACKEND` shows every dtype, and `python docs/support_table.py` writes this page.

The {count} ops in bold are the primitives: a backend with kernels for those alone never falls back.
`phisdk.ops` also has plain functions made of these ops, which no kernel implements.
"""


def _row(op: Op, levels: list[dict[str, str]]) -> list[str]:
    name = f"**{op}**" if op.primitive else op.name
    cells = [by_dtype.get("float32") or next(iter(by_dtype.values()), "") for by_dtype in levels]
    return [name, f"`{kernel_parameters(op)}`", *cells]


def page() -> str:
    tables = [phisdk.kernels(place) for place in BACKENDS.values()]
    rows = [["Op", "A dense kernel takes", *BACKENDS], ["---"] * (len(BACKENDS) + 2)]
    rows += [_row(OPS[name], [table.get(name, {}) for table in tables]) for name in tables[0]]
    introduction = INTRODUCTION.format(count=sum(op.primitive for op in OPS.values()))
    return "\n".join([introduction, *(f"| {' | '.join(row)} |" for row in rows), ""])


if __name__ == "__main__":
    PAGE.write_text(page(), encoding="utf-8")
