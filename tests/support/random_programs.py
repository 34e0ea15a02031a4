"""Seeded random programs with views and writes, which run on torch or phisdk tensors alike."""

import math
import random

import torch

import phisdk

SHAPES = [(4, 6), (2, 4, 6), (6,), (4, 1), (6, 4), (2, 2, 6), (), (4, 6), (2, 3, 4, 2)]
_UNARY = ["neg", "abs", "tanh", "sigmoid", "relu", "sin", "clone", "tril"]


def library(x):
    return torch if isinstance(x, torch.Tensor) else phisdk.ops


def _reshaped(x, shape):
    """Always a copy: whether a reshape is a view depends on strides, which may differ."""
    return library(x).clone(x).reshape(shape)


def _write(name, x, y):
    y = y if isinstance(y, float) else library(x).clone(y)
    getattr(torch.Tensor if library(x) is torch else phisdk.ops, name)(x, y)
    return x


def _rotated(x, half):
    return library(x).cat([-x[..., half:], x[..., :half]], -1)


def _through(x, dtype, start):
    """Adds positions that passed through another dtype, which holds them exactly."""
    end = start + x.shape[-1]
    if library(x) is torch:
        return x + (torch.arange(start, end, device=x.device).to(getattr(torch, dtype)) * 2).float()
    return x + (phisdk.ops.arange(start, end, place=x.place).astype(dtype) * 2).astype("float32")


def _step(rng, values, writable):
    """A function, and the positions of its arguments among `values`."""
    at = max(rng.randrange(len(values)), rng.randrange(len(values)), rng.randrange(len(values)))
    other, x = rng.randrange(len(values)), values[at]
    dim = rng.randrange(max(x.ndim, 1))
    number = rng.choice([0.5, -1.5, 2.0])
    kind = rng.choice("uuubbbbnrrsvvvvpcwwwmmkhi")
    if kind == "u":
        name = rng.choice(_UNARY)
        return lambda x: getattr(library(x), name)(x), [at]
    if kind == "b":
        name = rng.choice(["add", "sub", "mul", "maximum"])
        return lambda x, y: getattr(library(x), name)(x, y), rng.sample([at, other], 2)
    if kind == "n":
        return lambda x: x * number + 0.25, [at]
    if kind == "r":
        name, keep = rng.choice(["sum", "mean", "amax"]), rng.random() < 0.7
        return lambda x: getattr(library(x), name)(x, dim, keep), [at]
    if kind == "s":
        name = rng.choice(["softmax", "cumsum"])
        return lambda x: getattr(library(x), name)(x, dim), [at]
    if kind == "v":
        size = x.shape[dim] if x.ndim else 1
        start, step = rng.randrange(size + (rng.random() < 0.3) or 1), rng.choice([1, 1, 2])
        cut = (slice(None),) * dim
        order = rng.sample(range(x.ndim), x.ndim)
        views = [
            lambda x: x[(*cut, slice(start, None, step))],
            lambda x: x[(*cut, start)],
            lambda x: x.permute(order),
            lambda x: x.unsqueeze(dim),
            lambda x: x.unsqueeze(0).expand(2, *x.shape),
        ]
        return rng.choice(views), [at]
    if kind == "p":
        shapes = [s for s in [*SHAPES, (8, 6), (24,), (3, 8)] if math.prod(s) == x.numel()]
        shape = rng.choice([*shapes, (-1,)])
        return lambda x: _reshaped(x, shape), [at]
    if kind == "c":
        return lambda x, y: library(x).cat([x, y], dim), [at, other]
    if kind == "w":
        name, target = rng.choice(["add_", "mul_", "copy_"]), rng.choice([at, other])
        if not writable(values[target]):
            return None
        if rng.random() < 0.3:
            return lambda x: _write(name.replace("copy_", "add_"), x, number), [target]
        return lambda x, y: _write(name, x, y), [target, at + other - target]
    if kind == "m":
        return lambda x, y: library(x).matmul(x, y.transpose(-1, -2)), [at, other]
    if kind == "h" and x.ndim:
        half = x.shape[-1] // 2
        return lambda x: _rotated(x, half), [at]
    if kind == "i":
        name, start = rng.choice(["int32", "float16"]), rng.randrange(3)
        return lambda x: _through(x, name, start), [at]
    return lambda x, y: library(x).where(x > y * 0.731 + 0.0123, x, y), [at, other]


def random_program(seed, length=25):
    """A function of tensors that returns a tuple, and CPU inputs for it. It writes to some."""
    rng = random.Random(seed)
    source = torch.Generator().manual_seed(seed)
    inputs = [torch.randn(rng.choice(SHAPES), generator=source) for _ in range(4)]
    values, steps = [x.clone() for x in inputs], []
    expanded = set()

    def writable(x):
        return x.untyped_storage().data_ptr() not in expanded

    while len(steps) < length:
        if not (step := _step(rng, values, writable)):
            continue
        function, positions = step
        try:
            trial = function(*(values[at].clone() for at in positions))
        except (RuntimeError, IndexError):
            continue
        if trial.numel() <= 400 and trial.ndim <= 5 and (trial.abs() < 50).all():
            values.append(made := function(*(values[at] for at in positions)))
            steps.append(step)
            if 0 in made.stride():
                expanded.add(made.untyped_storage().data_ptr())
    returned = [len(values) - 1, *rng.sample(range(4, len(values)), rng.choice([1, 3, 6]))]

    def program(*arguments):
        known = list(arguments)
        for function, positions in steps:
            known.append(function(*[known[at] for at in positions]))
        return tuple(known[at] for at in returned)

    return program, inputs
