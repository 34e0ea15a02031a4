"""What a call costs once its plans and kernels exist."""

import gc

import phisdk
from phisdk.dispatch.discovery import get_runtime


def trace_and_peak(run, inputs, place):
    """For a `run` that has been called before. The peak is that of an untraced call."""
    gc.collect()
    get_runtime(place).reset_peak()
    run(**inputs)
    peak = phisdk.memory_stats(place).peak
    with phisdk.trace() as trace:
        run(**inputs)
    return trace, peak
