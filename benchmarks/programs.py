"""What compiling a whole program gains and costs: `python benchmarks/programs.py [PART ...]`."""

import argparse
import gc
import math
import random
import statistics
import sys
import time
import warnings
from pathlib import Path

import numpy as np

import phisdk
import phisdk.graph
from phisdk import ops
from phisdk.plugin import Backend, DataLayout, Device

sys.path.insert(0, str(Path(__file__).parents[1] / "tests"))


def best(*functions, repeats=7, clock=time.perf_counter):
    """The least seconds for each function, run in turn so that all meet the same noise."""
    times = [[] for _ in functions]
    for _ in range(repeats):
        for function, taken in zip(functions, times, strict=True):
            start = clock()
            function()
            taken.append(clock() - start)
    return [min(taken) for taken in times]


def eager_and_compiled(family, place):
    import torch

    import phisdk.torch
    from support.architectures import build, moved
    from support.warm_calls import trace_and_peak

    torch.compiler.reset()
    device = phisdk.torch.device(place)
    model, inputs = build(family)
    inputs = moved({k: v for k, v in inputs.items() if k != "labels"}, device)
    for run in (model.to(device), torch.compile(model, backend="phisdk")):
        with torch.no_grad(), phisdk.config(fallback="allow"):
            run(**inputs)
            measured = trace_and_peak(run, inputs, place)
        yield measured


def traffic():
    """Bytes moved by a warm call on sim_xpu."""
    ratios = []
    for family in ("bert", "gpt2", "llama", "resnet"):
        eager, compiled = (t.bytes_moved for t, _ in eager_and_compiled(family, "sim_xpu"))
        ratios.append(compiled / eager)
        print(f"  {family}: {eager:,} eager, {compiled:,} compiled: {ratios[-1]:.2f}")
    print(f"  geometric mean: {statistics.geometric_mean(ratios):.2f}")


def launches():
    """Launches and peak memory of a warm call on sim."""
    for family in ("gpt2", "llama"):
        (eager, high), (compiled, low) = eager_and_compiled(family, "sim")
        before, after = eager.launches.total(), compiled.launches.total()
        print(f"  {family}: {before} launches to {after}; peak {high:,} bytes to {low:,}")


def decode(name="HuggingFaceTB/SmolLM2-135M", tokens=24):
    """Greedy decoding on opencl, each token at a cache length that is new to both."""
    import torch
    import transformers

    import phisdk.torch

    warnings.simplefilter("ignore", FutureWarning)
    device = phisdk.torch.device("opencl")
    model = transformers.AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32).to(device)

    def steps(forward, length):
        ids, cache = torch.arange(100, 100 + length, device=device)[None], None
        while True:
            start = time.perf_counter()
            with torch.no_grad():
                out = forward(input_ids=ids, past_key_values=cache, use_cache=True)
            ids, cache = out.logits[:, -1:].argmax(-1), out.past_key_values
            yield ids.item(), time.perf_counter() - start

    runs = steps(model, 8), steps(torch.compile(model, backend="phisdk"), 8)
    eager, compiled = zip(*([next(run) for run in runs] for _ in range(tokens + 8)), strict=True)
    same = [token for token, _ in eager] == [token for token, _ in compiled]
    slow, fast = (statistics.median(t for _, t in run[8:]) * 1e3 for run in (eager, compiled))
    print(f"  {slow:.1f} ms a token eager, {fast:.1f} compiled: {slow / fast:.2f}x; same: {same}")
    print(f"  the first 8 tokens, with compiling: {sum(t for _, t in compiled[:8]):.1f} s")


def chain():
    """Bias, gated activation, residual and RMS norm on opencl."""
    import torch

    import phisdk.torch

    def block(x, residual, bias, weight):
        hidden = x + bias
        hidden = hidden * torch.sigmoid(hidden) + residual
        return hidden * torch.rsqrt(hidden.pow(2).mean(-1, keepdim=True) + 1e-6) * weight

    device, compiled = (
        phisdk.torch.device("opencl"),
        torch.compile(block, backend="phisdk", dynamic=False),
    )
    for rows in (64, 1024, 4096):
        inputs = [torch.randn(shape).to(device) for shape in [(rows, 1024)] * 2 + [(1024,)] * 2]

        def timed(function, inputs=inputs):
            return lambda: (function(*inputs), phisdk.synchronize("opencl"))

        slow, fast = best(timed(block), timed(compiled), repeats=25)
        print(f"  {rows} x 1024: {slow * 1e3:.2f} ms eager, {fast * 1e3:.2f}: {slow / fast:.1f}x")


class Idle(Device):
    """With kernels that do nothing, all the time is the SDK's."""

    alloc = free = write = read = lambda *_: 0


def replay(count=2000):
    """Microseconds a launch, beyond the kernel."""

    def kernel(*_):
        pass

    backend = Backend("idle", Idle, api=1)
    for op in (ops.add, ops.tanh, ops.matmul):
        backend.kernel(op, layout=DataLayout.ANY, builds=True)(lambda ctx: kernel)
    phisdk.register_backend(backend)
    x = ops.empty((8, 8), place="idle")
    weights = [
        ops.empty(shape, place="idle") for _ in range(count // 4) for shape in [(32, 8), (8, 32)]
    ]

    def pointwise(x):
        y = x
        for _ in range(count // 2):
            y = ops.tanh(y) + x
        return y

    def layers(x):
        for up, down in zip(weights[::2], weights[1::2], strict=True):
            x = x + ops.linear(ops.tanh(ops.linear(x, up)), down)
        return x

    for function in (pointwise, layers):
        compiled = phisdk.graph.compile(function)
        calls = [(x, x, x)] * count
        bare, eager, run = best(
            lambda calls=calls: [kernel(*call) for call in calls],
            lambda function=function: function(x),
            lambda compiled=compiled: compiled(x),
            repeats=30,
            clock=time.process_time,
        )
        eager, run = ((seconds - bare) / count * 1e6 for seconds in (eager, run))
        print(f"  {function.__name__}: {run:.2f} compiled, {eager:.2f} eager")


def tangle(count):
    """A random network, so that no two parts of it are alike."""

    def function(x, weight):
        rng, live = random.Random(count), [x] * 4
        steps = [ops.add, ops.mul, ops.sub, ops.maximum, lambda a, _: ops.tanh(a)]
        steps += [
            lambda a, _: a * rng.random(),
            lambda a, _: ops.softmax(a),
            lambda a, _: a @ weight,
        ]
        for _ in range(count):
            live.append(rng.choice(steps)(live[-1], rng.choice(live[-8:])))
        return live[-1]

    return function


def passes():
    """Seconds for the passes, and apart from them for recording and for binding the kernels."""
    for place in ("sim", "sim_xpu"):
        x, found = phisdk.tensor(np.zeros((8, 8), np.float32), place), {}
        for count in (100, 5_000, 50_000):
            with phisdk.config(fallback="allow"):
                gc.collect()
                marks = [time.process_time()]
                executable = phisdk.graph.Executable(phisdk.graph.record(tangle(count), x, x))
                marks.append(time.process_time())
                executable.optimized()
                marks.append(time.process_time())
                executable(x, x)
                recording, found[count], first = np.diff([*marks, time.process_time()])
            if count > 100:
                print(
                    f"  {place}, {count:,} ops: passes {found[count]:.2f}, "
                    f"recording {recording:.2f}, first run {first:.2f}"
                )
        print(f"  growth: n ** {math.log10(found[50_000] / found[5_000]):.2f}")


PARTS = {part.__name__: part for part in (traffic, launches, decode, chain, replay, passes)}

if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("parts", nargs="*", metavar="PART", help=", ".join(PARTS))
    chosen = parser.parse_args().parts or PARTS
    if unknown := set(chosen) - set(PARTS):
        parser.error(f"there is no part named {', '.join(unknown)}")
    for name in chosen:
        print(f"{name}: {PARTS[name].__doc__}")
        PARTS[name]()
