"""Any OpenCL device. The kernels come from phisdk's compiler."""

from phisdk.plugin import REALS, Backend, CDialect, CSyntax, hookimpl
from phisdk_opencl.device import TINY, OpenCL

SYNTAX = CSyntax(
    preamble="""\
#pragma OPENCL FP_CONTRACT OFF
#ifdef cl_khr_fp64
#pragma OPENCL EXTENSION cl_khr_fp64 : enable
#endif
#ifdef cl_khr_int64_base_atomics
#pragma OPENCL EXTENSION cl_khr_int64_base_atomics : enable
#endif
#if GROUP == 1 && defined(__clang__)
#define SIMD _Pragma("clang loop vectorize(assume_safety) vectorize_width(LANES)")
#define TUNING __attribute__((min_vector_width(32 * LANES)))
#else
#define SIMD
#define TUNING
#endif
#define SWAP32(p, old, new) atomic_cmpxchg((volatile __global int *)(p), old, new)
#define SWAP64(p, old, new) atom_cmpxchg((volatile __global long *)(p), old, new)""",
    kernel="""\
__kernel TUNING void phi_kernel(Arguments a, {buffers}) {{
  const long item = get_group_id(0);
  const int lane = get_local_id(0);
{body}
}}""",
    memory="__global ",
    int64="long",
    float_suffix="",
    vector="typedef {scalar}{lanes} {name};",
    simd="SIMD",
    shuffle="__builtin_shufflevector({first}, {second}, {lanes})",
    multiply_add="fma(a, b, c)",
    contract="#pragma OPENCL FP_CONTRACT ON",
    tiny=TINY,
    shared="__local ",
    barrier="barrier(CLK_LOCAL_MEM_FENCE | CLK_GLOBAL_MEM_FENCE);",
    compare_and_swap="SWAP{bits}({address}, {expected}, {desired})",
    print_function="printf",
)


def _load(backend: Backend) -> None:
    backend.generate(CDialect(OpenCL.compile, OpenCL.load, OpenCL.target, SYNTAX))


backend = Backend("opencl", OpenCL, api=1, dtypes=REALS, load=_load)


@hookimpl
def phisdk_backends() -> list[Backend]:
    return [backend]
