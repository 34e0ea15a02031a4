"""What the gpu backend's launch path costs the host, against a driver that only records.

Kernels are really compiled, loaded and bound, but nothing runs, so no figure here is a GPU's.
"""

import argparse
import json
import sys
import timeit

import torch
import triton
import triton.language as tl

import phisdk
from phisdk import ops
from phisdk_gpu import InterpretedDevice, make_backend
from phisdk_kernels import H100, stand_in

LIMIT_US = 5.0
CALLS = {
    "add": lambda x, row, index: (ops.add, x, x),
    "add a number": lambda x, row, index: (ops.add, x, 1.5),
    "sum": lambda x, row, index: (ops.sum, x, 1),
    "embedding": lambda x, row, index: (ops.embedding, index, x),
    "softmax": lambda x, row, index: (ops.softmax, x),
    "layer_norm": lambda x, row, index: (ops.layer_norm, x, (4,), row, row),
    "matmul": lambda x, row, index: (ops.matmul, x, x, row),
}


@triton.jit
def add_kernel(out, x, y, n, BLOCK: tl.constexpr):
    i = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    tl.store(out + i, tl.load(x + i, i < n) + tl.load(y + i, i < n), i < n)


def plain_triton_add(x):
    out = torch.empty_like(x)
    add_kernel[(1,)](out, x, x, 16, 1024, enable_fp_fusion=True)
    return out


def do_nothing(ctx):
    return lambda *values: None


def register(machine):
    """The plugin on the stand-in, and a twin whose kernels are bound to do nothing."""

    def device(name):
        members = {"backend": name, "find_machine": lambda self: machine}
        return type("StandIn", (InterpretedDevice,), members)

    real = phisdk.register_backend(make_backend("stand_in", device("stand_in")))
    idle = phisdk.Backend("idle", device("idle"), api=1)
    idle.formulas()(do_nothing)
    for op in (ops.embedding, ops.matmul):
        idle.kernel(op, layout="ANY", builds=True)(do_nothing)
    return real.name, phisdk.register_backend(idle).name


def microseconds(calls, machine, repeats):
    """The least time of each call, taking turns so that all meet the same noise."""
    best = [float("inf")] * len(calls)
    timers = [timeit.Timer("f(*a)", globals={"f": f, "a": a}) for f, *a in calls]
    for _ in range(repeats + 1):
        for i, timer in enumerate(timers):
            best[i] = min(best[i], timer.timeit(100) * 1e4)
            machine.driver.launches.clear()
    return best


def operands(place):
    return ops.empty((4, 4), place=place), ops.empty(4, place=place), ops.empty(4, "int64", place)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--repeats", type=int, default=200)
    parser.add_argument("--json", action="store_true")
    args = parser.parse_args()
    rows = {}
    with stand_in(H100) as machine:
        places = register(machine)
        for name, call in CALLS.items():
            calls = [call(*operands(place)) for place in places]
            whole, bare = microseconds(calls, machine, args.repeats)
            rows[name] = {"whole": whole, "without launch": bare, "added": whole - bare}
        (peer,) = microseconds([(plain_triton_add, torch.ones(4, 4))], machine, args.repeats)
    met = max(row["added"] for row in rows.values()) <= LIMIT_US
    if args.json:
        print(json.dumps({"microseconds": rows, "plain_triton_add": peer, "met": met}))
    else:
        print(f"{'host microseconds':18}{'whole op':>10}{'without launch':>16}{'added':>8}")
        for name, (whole, bare, added) in ((name, row.values()) for name, row in rows.items()):
            print(f"{name:18}{whole:10.2f}{bare:16.2f}{added:8.2f}")
        print(f"{'plain Triton add':18}{peer:10.2f}")
        print(f"Adds at most {LIMIT_US} microseconds: {'yes' if met else 'no'}")
    return 0 if met else 1


if __name__ == "__main__":
    sys.exit(main())
