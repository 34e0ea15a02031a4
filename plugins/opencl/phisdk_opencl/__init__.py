"""Any OpenCL device. The kernels come from phisdk's C generator."""

from phisdk.plugin import REALS, Backend, CDialect, CSyntax, hookimpl
from phisdk_opencl.device import OpenCL

SYNTAX = CSyntax(
    preamble="""\
#ifdef cl_khr_fp64
#pragma OPENCL EXTENSION cl_khr_fp64 : enable
#endif
#if PROCESSOR && defined(__clang__)
#define SIMD _Pragma("clang loop vectorize(assume_safety) vectorize_width(LANES)")
#define WIDE __attribute__((min_vector_width(32 * LANES)))
#else
#define SIMD
#define WIDE
#endif""",
    kernel="""\
__kernel WIDE void phi_kernel(int items, Arguments a, {buffers}) {{
  const long item = get_global_id(0);
  if (item >= items) return;
{body}
}}""",
    memory="__global ",
    int64="long",
    float_suffix="",
    vector="typedef {scalar}{lanes} {name};",
    simd="SIMD",
)


def _load(backend: Backend) -> None:
    backend.generate(CDialect(OpenCL.compile, OpenCL.load, OpenCL.target, SYNTAX))


backend = Backend("opencl", OpenCL, api=1, dtypes=REALS, load=_load)


@hookimpl
def phisdk_backends() -> list[Backend]:
    return [backend]
