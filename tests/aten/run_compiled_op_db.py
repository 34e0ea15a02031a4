"""Run PyTorch's op database through `torch.compile` on a place, and compare with the eager CPU.

It needs a process of its own. The exit status is 0 if every entry is right or
listed, and most entries ran a compiled program. The exceptions of eager calls hold here too, and
compiled_op_db_exceptions.toml adds to them.
"""

import argparse
import copy
import faulthandler
import sys
from collections import Counter
from pathlib import Path

import torch
from torch.testing._internal import common_methods_invocations
from torch.utils._pytree import tree_leaves

import phisdk
import phisdk.graph
import phisdk.torch
from phisdk.testing.torch_db import operators as checks
from phisdk.testing.torch_db.runner import FAULTS, Verdict
from phisdk.testing.torch_db.suites import KNOWN_DIFFERENCES, excuse, matches, read_differences

COMPILED_SHARE = 0.6
WORST_FIRST = [*FAULTS, "compiled", "left to PyTorch", "incomparable"]
LISTED = read_differences(
    KNOWN_DIFFERENCES, Path(__file__).with_name("compiled_op_db_exceptions.toml")
)


def is_on_device(value):
    device = value.device if isinstance(value, torch.Tensor) else value
    return isinstance(device, torch.device) and device.type == "phi"


def compiled_on_device(function, options):
    """The reference calls `function` on the CPU, where it stays eager."""

    def call(*args, **kwargs):
        if not any(map(is_on_device, tree_leaves((args, kwargs)))):
            return function(*args, **kwargs)
        torch.compiler.reset()
        compiled = torch.compile(
            lambda args, kwargs: function(*args, **kwargs),
            backend="phisdk",
            dynamic=options.dynamic,
        )
        return compiled(args, kwargs)

    return call


def judge_sample(entry, sample, mode, device):
    """Nothing traces the call, since that would turn off regions and the reuse of buffers."""
    try:
        with phisdk.config(fallback="allow"), phisdk.graph.explain() as explanation:
            checks.check(entry, sample, mode, device)
    except checks.Incomparable:
        return Verdict("incomparable")
    except checks.Mismatch as mismatch:
        return Verdict(mismatch.kind, f"{mismatch} for {sample.summary()}")
    except Exception as error:
        return Verdict("raises", f"{str(error)[:300]!r} for {sample.summary()}")
    return Verdict("compiled" if explanation.programs else "left to PyTorch")


def judge(entry, suite, options):
    """The verdict on an entry is that on its worst sample."""
    dtype, mode = suite.split(":")
    samples = checks.samples_of(entry, getattr(torch, dtype), mode, options.samples)
    entry = copy.copy(entry)
    entry.op = compiled_on_device(entry.op, options)
    entry.inplace_variant = compiled_on_device(entry.inplace_variant, options)
    device = phisdk.torch.device(options.place)
    verdicts = [judge_sample(entry, sample, mode, device) for sample in samples]
    return min(verdicts or [Verdict("incomparable")], key=lambda v: WORST_FIRST.index(v.kind))


def run_suite(entries, suite, options):
    counts, holds = Counter(), True
    for entry in entries:
        kind, detail = judge(entry, suite, options)
        counts[kind] += 1
        if kind in FAULTS:
            listed = bool(
                excuse(LISTED, entry.full_name, "dynamic-" * options.dynamic + suite, kind)
            )
            holds &= listed
            shown = "listed" if listed else f"NOT LISTED: {' '.join(detail.split())[:700]}"
            print(f"{suite} {entry.full_name} {kind}, {shown}", flush=True)
    print(f"== {suite}: {', '.join(f'{n} {kind}' for kind, n in counts.most_common())}", flush=True)
    comparable = counts.total() - counts["incomparable"]
    return holds and (bool(options.only) or counts["compiled"] >= COMPILED_SHARE * comparable)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("suites", nargs="+", help="DTYPE:MODE, such as float32:gradients")
    parser.add_argument("--place", default="sim")
    parser.add_argument("--only", nargs="+", default=[], help="patterns for the entries' names")
    parser.add_argument("--samples", type=int, default=0, help="at most this many for each entry")
    parser.add_argument("--dynamic", action="store_true", help="compile for dynamic shapes")
    options = parser.parse_args()
    faulthandler.enable()
    # Seeding would break the graph, and the values of random entries are not compared anyway.
    common_methods_invocations.wrapper_set_seed = lambda op, *args, **kwargs: op(*args, **kwargs)
    torch.set_num_threads(1)
    entries = [
        entry for entry in checks.ENTRIES if matches(entry.full_name, " ".join(options.only) or "*")
    ]
    outcomes = [run_suite(entries, suite, options) for suite in options.suites]
    return 0 if all(outcomes) else 1


if __name__ == "__main__":
    sys.exit(main())
